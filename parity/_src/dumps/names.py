"""What other libraries call the arguments of attention."""

import re


def _by_spelling(table: dict[str, str]) -> dict[str, str]:
    return {spelling: name for name, spellings in table.items() for spelling in spellings.split()}


# These have one meaning everywhere, so to give two of them different values is an error.
SYNONYMS = _by_spelling(
    {
        "q": "query",
        "k": "key",
        "v": "value",
        "lse": "softmax_lse",
        "page_table": "block_table",
        "cu_q_lens": "cu_seqlens_q qo_indptr",
        "kv_lens": "seqused_k",
        "kv_cache": "paged_kv_cache",
        "kv_indptr": "paged_kv_indptr indptr",
        "kv_indices": "paged_kv_indices indices",
        "kv_last_page_len": "paged_kv_last_page_len last_page_len",
        "scale": "softmax_scale sm_scale",
        "softcap": "logits_soft_cap",
        "sinks": "learnable_sink",
        "layout": "kv_layout",
        "k_cache": "k_cache.values",
        "v_cache": "v_cache.values",
        "k_cache_scales": "k_cache.scales k_scales",
        "v_cache_scales": "v_cache.scales v_scales",
    }
)
# These mean other things in some programs, so each counts only if nothing before it gives the argument.
FALLBACKS = _by_spelling(
    {
        "q": "query_states query_layer queries",
        "k": "key_states key_layer keys",
        "v": "value_states value_layer values",
        "k_cache": "key_cache k_buffer k_pages",
        "v_cache": "value_cache v_buffer v_pages",
        "lse": "logsumexp log_sum_exp",
        "page_table": "block_tables block_table_tensor page_indices",
        "cu_q_lens": "query_start_loc cu_seq_lens_q",
        "cu_seqlens_k": "cu_seq_lens_k",
        "kv_lens": "key_value_seq_lengths seq_lens context_lens",
        "scale": "scaling",
        "softcap": "attn_logit_softcapping attn_logits_soft_cap soft_cap logit_cap",
        "sinks": "s_aux attention_sink",
        "window_left": "sliding_window_size",
        "v_head_dim": "head_dim_v kv_lora_rank",
        "d_out": "dout do d_o grad_out grad_output out_grad cotangent",
        "d_lse": "dlse grad_lse lse_grad",
        "dq": "d_q grad_q q_grad q.grad grad_query",
        "dk": "d_k grad_k k_grad k.grad grad_key dk_cache",
        "dv": "d_v grad_v v_grad v.grad grad_value dv_cache",
        "dsinks": "d_sinks dsink grad_sinks sinks_grad sinks.grad",
    }
)
# A file with one of these follows that library wherever the libraries differ.
CONVENTIONS = _by_spelling(
    {
        "transformers": "query_states scaling attention_mask sliding_window s_aux",
        "jax.nn": "local_window_size query_seq_lengths key_value_seq_lengths",
    }
)
# These do not change the answer.
WITHOUT_EFFECT = {
    *(
        "implementation",
        "num_splits",
        "batch_invariant",
        "share_prefixes",
        "return_lse",
        "return_softmax_lse",
        "enable_gqa",
    ),
    *("return_attn_probs", "deterministic", "max_seqlen_q", "max_seqlen_k", "rotary_interleaved", "format"),
    *("return_residual", "output_attentions", "use_cache", "num_key_value_groups", "layer_idx"),
    *("max_query_len", "max_seq_len", "max_length_q", "max_length_k", "slot_mapping", "block_size"),
    *("scheduler_metadata", "tile_scheduler_metadata", "pack_gqa", "sm_margin", "is_fp8_kvcache"),
}
# These do, in ways that the reference does not follow.
REFUSED = {
    *("rotary_cos", "rotary_sin", "dropout_p", "dropout", "attn_bias", "custom_mask"),
    *("qv", "seqused_q", "q_descale", "k_descale", "v_descale", "scales", "score_mod", "mask_mod"),
    *("gather_kv_indices", "block_sparse_tensors", "pos_encoding_mode", "position_bias", "head_mask"),
    *("topk_length", "extra_k_cache"),
}

_OUTPUT_WORDS = {
    *("out", "output", "outputs", "o", "y", "res", "result", "results", "context", "ctx"),
    *("ref", "reference", "expected", "actual", "got", "golden"),
}
_OTHER_WORDS = {"grad", "lse", "weights", "mask", "lens", "q", "k", "v", "proj", "mlp", "norm", "layer"}


def suggests_output(name: str) -> bool:
    """As `attn_output`, `refOut` and `out.0` do, and `grad_out` and `o_proj` do not."""
    words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
    return bool(words & _OUTPUT_WORDS) and not words & _OTHER_WORDS
