"""A checkpoint's config.json, and the weights that it implies. Whatever the decoder lacks is an error."""

import dataclasses
import itertools
from typing import Self

from jax_attn._src.models import rope
from jax_attn._src.models.files import Json

# transformers' defaults, where the architectures differ.
_DEFAULTS: dict[str, dict[str, int]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8},
    "qwen2": {"max_position_embeddings": 32768, "num_key_value_heads": 32},
    "qwen3": {"max_position_embeddings": 32768, "num_key_value_heads": 32, "head_dim": 128},
}
_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

type Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    layers: int
    hidden: int
    intermediate: int
    q_heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_length: int
    norm_eps: float
    frequencies: tuple[float, ...]  # of the rotary embedding, in radians a token
    biased: tuple[str, ...]
    normed_heads: bool
    tied: bool
    stop_tokens: tuple[int, ...]
    rope_gain: float = 1.0
    # Each run of like layers: how many they are, and how many keys they see. Empty if all see every key.
    windows: tuple[tuple[int, int | None], ...] = ()

    @classmethod
    def parse(cls, given: Json) -> Self:
        """Takes keys of the types in `schema.Model`. Raises ValueError if they do not go together."""
        kind = given["model_type"]
        given = _DEFAULTS[kind] | given
        if not given["max_position_embeddings"]:
            raise ValueError("max_position_embeddings is None; it must be a positive integer")
        # A base model has what a tied causal one needs.
        known = [kind.capitalize() + end for end in ("ForCausalLM", "Model")]
        for name in given.get("architectures") or ():
            if name.replace("LLaMA", "Llama") not in known:  # as early Llamas spell it
                raise ValueError(f"architectures is {name!r}; the decoder takes {' or '.join(known)}")
        layers, hidden, q_heads = (
            given["num_hidden_layers"],
            given["hidden_size"],
            given["num_attention_heads"],
        )
        kv_heads = given.get("num_key_value_heads") or q_heads
        head_dim = given.get("head_dim") or hidden // q_heads
        if q_heads % kv_heads or head_dim % 2 or not head_dim:
            raise ValueError(
                f"it has {q_heads}/{kv_heads} heads of size {head_dim}; "
                "the query heads must be a multiple of the KV heads, and the size even"
            )
        attention_biases = (
            (*_QKV, "self_attn.o_proj") if kind != "mistral" and given.get("attention_bias") else ()
        )
        mlp_biases = _MLP if kind == "llama" and given.get("mlp_bias") else ()
        rotary = rope.parse(given, head_dim)
        return cls(
            layers=layers,
            hidden=hidden,
            intermediate=given["intermediate_size"],
            q_heads=q_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            vocabulary=given["vocab_size"],
            max_length=rotary.max_length,
            norm_eps=given.get("rms_norm_eps") or 1e-6,
            frequencies=tuple(rotary.frequencies.tolist()),
            rope_gain=rotary.gain,
            windows=() if kind == "llama" else _windows(given, layers),
            biased=_QKV if kind == "qwen2" else attention_biases + mlp_biases,
            normed_heads=kind == "qwen3",
            tied=bool(given.get("tie_word_embeddings")),
            stop_tokens=tuple(given.get("eos_token_id") or ()),
        )

    @property
    def outer_shapes(self) -> Shapes:
        table = self.vocabulary, self.hidden
        return {
            "model.embed_tokens.weight": table,
            "model.norm.weight": (self.hidden,),
            "lm_head.weight": table,
        }

    @property
    def layer_shapes(self) -> Shapes:
        hidden, q, kv = self.hidden, self.q_heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: Shapes = {
            "input_layernorm": (hidden,),
            **dict(zip(_QKV, [(q, hidden), (kv, hidden), (kv, hidden)], strict=True)),
            **{f"self_attn.{name}_norm": (self.head_dim,) for name in "qk" if self.normed_heads},
            "self_attn.o_proj": (hidden, q),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (self.intermediate, hidden),
            "mlp.up_proj": (self.intermediate, hidden),
            "mlp.down_proj": (hidden, self.intermediate),
        }
        biases = {f"{name}.bias": shapes[name][:1] for name in self.biased}
        return {f"{name}.weight": shape for name, shape in shapes.items()} | biases


def _windows(given: Json, layers: int) -> tuple[tuple[int, int | None], ...]:
    if given["model_type"] == "mistral":  # It has no switch, and every layer slides.
        given = given | {"use_sliding_window": True, "max_window_layers": 0}
    window = given.get("sliding_window", 4096) if given.get("use_sliding_window") else None
    slides = window is not None
    if window is not None and window < 1:
        raise ValueError(f"sliding_window is {window}; it must be positive")
    kinds = given.get("layer_types")
    if not kinds:
        first = min(layers, max(0, given.get("max_window_layers", 28))) if slides else layers
        return tuple(run for run in ((first, None), (layers - first, window)) if run[0])
    if "sliding_attention" not in kinds:
        return ()
    if not slides:
        raise ValueError(
            "layer_types has 'sliding_attention', which needs use_sliding_window and sliding_window"
        )
    if len(kinds) != layers:
        raise ValueError(f"layer_types has {len(kinds)} entries for {layers} layers")
    return tuple(
        (len(list(run)), window if kind == "sliding_attention" else None)
        for kind, run in itertools.groupby(kinds)
    )
