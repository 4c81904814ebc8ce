"""Greedy tokens from a stack's own engine, patched. Runs in that stack's environment.

python tests/stacks/generate.py STACK CHECKPOINT OUT [--devices N] [--dtype DTYPE] [--unpatched]
"""

import argparse
import functools
import inspect
import json
import os
import pathlib
import sys

import jax
from checkpoint import NEW_TOKENS, PROMPTS  # Levanter installs a package named `tests`.

import jax_attn
from jax_attn._src.compat import stacks


@sys.addaudithook
def _stay_on_this_host(event, args):
    """The stacks' dependencies hold code that asks a cloud for its region."""
    if event == "socket.getaddrinfo" and args[0] not in (None, "127.0.0.1", "localhost"):
        raise OSError(f"a test may not reach {args[0]}")


def _announced(function):
    def call(*args, **options):
        print("jax_attn attends", flush=True)
        return function(*args, **options)

    return call


def _recorded(function):
    """Adds a line to the file $CALLS for each call that runs."""

    def save(shapes, *metadata):
        with pathlib.Path(os.environ["CALLS"]).open("a") as file:
            file.write(json.dumps([shapes, [each.tolist() for each in metadata]]) + "\n")

    def call(*args, **options):
        jax.debug.callback(functools.partial(save, [each.shape for each in args[:4]]), *args[4:9])
        return function(*args, **options)

    call.__signature__ = inspect.signature(function)
    return call


# Not under the guard below, so that this holds in a process that the engine spawns too.
jax_attn.paged_attention = _announced(jax_attn.paged_attention)
jax_attn.append_and_attend = _announced(jax_attn.append_and_attend)
stacks.sglang_jax_ragged_paged_attention = _recorded(jax_attn.compat.sglang_jax_ragged_paged_attention)


def sglang_jax(checkpoint, devices, dtype):
    from sgl_jax.srt.entrypoints.engine import Engine

    engine = Engine(
        model_path=checkpoint,
        device="cpu",
        tp_size=devices,
        dtype=dtype,
        skip_tokenizer_init=True,
        disable_precompile=True,
        max_total_tokens=512,
        max_running_requests=8,
        context_length=64,
    )
    sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    try:
        return [each["output_ids"] for each in engine.generate(input_ids=PROMPTS, sampling_params=sampling)]
    finally:
        engine.shutdown()


def levanter(checkpoint, devices, dtype):
    import dataclasses

    import haliax
    import jax.numpy as jnp
    import transformers
    from haliax.state_dict import from_torch_compatible_state_dict
    from levanter.inference.engine import InferenceEngine, InferenceEngineConfig, Request
    from levanter.inference.jit_scheduler import SeqDecodingParams
    from levanter.models.llama import LlamaConfig, LlamaLMHeadModel
    from safetensors.numpy import load_file

    described = transformers.AutoConfig.from_pretrained(checkpoint)
    vocab, config = haliax.Axis("vocab", described.vocab_size), LlamaConfig.from_hf_config(described)
    weights = jax.tree.map(jnp.asarray, load_file(f"{checkpoint}/model.safetensors"))
    model = LlamaLMHeadModel.init(vocab, config, key=jax.random.key(0))
    model = from_torch_compatible_state_dict(model, weights)
    sizes = InferenceEngineConfig(
        max_seq_len=32,
        page_size=8,
        max_seqs=4,
        max_seqs_in_prefill=4,
        max_pages=16,
        compute_dtype=jnp.dtype(dtype),
    )

    def request(index, prompt):
        limit = jnp.int32(len(prompt) + NEW_TOKENS)
        return Request(
            prompt, index, dataclasses.replace(SeqDecodingParams.default(), max_num_tokens=limit), 1
        )

    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("model",))
    mapping = {"kv_head": "model"}
    with haliax.partitioning.set_mesh(mesh), haliax.axis_mapping(mapping):
        engine = InferenceEngine.from_model_with_config(model, None, sizes, axis_resources=mapping)
        return engine.generate([request(*each) for each in enumerate(PROMPTS)]).tokens


def tunix(checkpoint, devices, dtype):
    """Its paged sampler runs only Gemma 4, so this is a random one, with window layers and shared KV."""
    import jax.numpy as jnp
    import numpy as np
    from flax import nnx
    from tunix.experimental.generate import sampler, testing_utils
    from tunix.models.gemma4 import model

    kinds = model.AttentionType.LOCAL_SLIDING, model.AttentionType.GLOBAL
    config = model.ModelConfig(
        num_layers=4,
        num_embed=128,
        embed_dim=32,
        hidden_dim=32,
        num_heads=4,
        head_dim=64,
        num_kv_heads=2,
        num_global_kv_heads=1,
        global_key_size=128,
        sliding_window_size=8,
        attention_pattern=kinds,
        frac_shared_layers=0.5,
        dtype=jnp.dtype(dtype),
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices])[None], ("fsdp", "tp"))
    rng = np.random.default_rng(0)

    def weight(like):  # With a small embedding, the next token follows from attention and not from the last.
        spread = 0.02 if like.shape == (config.num_embed, config.embed_dim) else 0.3
        return jnp.asarray(rng.normal(0.6 * (like.ndim == 1), spread, like.shape), like.dtype)

    with jax.set_mesh(mesh):
        graph, shapes = nnx.split(nnx.eval_shape(lambda: model.Gemma4(config, rngs=nnx.Rngs(0))))
        gemma = nnx.merge(graph, jax.tree.map(weight, shapes))
        engine = testing_utils.make_engine(
            gemma, max_device_size_gib=2**-10, num_scheduler_steps=2, dp_mesh=mesh
        )
        sample = sampler.Sampler(engine, testing_utils.WhitespaceTokenizer())
        output = sample(prompt_token_ids=PROMPTS, max_generation_steps=NEW_TOKENS)
    return [tokens.tolist() for tokens in output.tokens]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    engines = {"sglang-jax": sglang_jax, "levanter": levanter, "tunix": tunix}
    parser.add_argument("stack", choices=engines)
    parser.add_argument("checkpoint")
    parser.add_argument("out", type=pathlib.Path)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--unpatched", action="store_true")
    given = parser.parse_args()
    # sglang-jax takes every device, in a process that it spawns.
    os.environ["JAX_NUM_CPU_DEVICES"] = str(given.devices)
    jax.config.update("jax_num_cpu_devices", given.devices)
    if not given.unpatched:
        jax_attn.compat.patch(given.stack)
    given.out.write_text(json.dumps(engines[given.stack](given.checkpoint, given.devices, given.dtype)))
