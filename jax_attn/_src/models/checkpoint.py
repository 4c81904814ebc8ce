"""Reads a checkpoint into a `Decoder`, and shards it over the devices."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_attn._src.cache.counts import count
from jax_attn._src.models import files
from jax_attn._src.models.config import Config, Shapes
from jax_attn._src.models.decoder import AXIS, Decoder

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_DTYPES = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}
_STORED = (*_DTYPES, "F64")


class _Stored(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]


def load(model: str | Path, *, dtype: DTypeLike = jnp.bfloat16, tensor_parallel: int = 1) -> Decoder:
    """Reads a Llama, Mistral, Qwen2 or Qwen3 checkpoint from a folder, or by name from the Hugging Face hub.

    The weights are safetensors of 16, 32 or 64-bit floats, in one file or with an index. Tied embeddings may
    have either name. The context is `max_position_embeddings`, or with YaRN the original length times the
    factor if that is more; dynamic RoPE scaling would start only past it.

    The decoder is a pytree of its weights. `decoder.groups` is its `LayerGroups` or None,
    `decoder.new_cache(num_pages, page_size=64, groups=None, dtype=None)` makes its cache, and
    `decoder(cache, step, **options)` returns `(logits, cache)`.

    With `tensor_parallel`, the heads and the MLP are sharded over that many devices. Raises ValueError for
    a checkpoint that is damaged or that needs something the decoder lacks.
    """
    if jnp.dtype(dtype) not in _DTYPES.values():
        raise ValueError(f"dtype is {jnp.dtype(dtype)}; it must be bfloat16, float16 or float32")
    config = read_config(model)
    mesh = _mesh(config, count("tensor_parallel", tensor_parallel))
    tensors = dict(_tensors(model))
    if config.tied and _EMBEDDING not in tensors and _HEAD in tensors:  # Either name may be the one saved.
        tensors[_EMBEDDING] = tensors.pop(_HEAD)
    outer = {
        name: shape
        for name, shape in config.outer_shapes.items()
        if name in tensors or not (config.tied and name == _HEAD)
    }
    if config.layers > len(tensors):
        raise ValueError(
            f"{model} has {len(tensors)} tensors, and its config.json has {config.layers} layers"
        )
    stacks = {
        name: [f"model.layers.{i}.{name}" for i in range(config.layers)] for name in config.layer_shapes
    }
    _check(
        model, tensors, outer | {each: config.layer_shapes[name] for name in stacks for each in stacks[name]}
    )

    def placed(name: str, array: np.ndarray) -> jax.Array:
        sharding = mesh and jax.NamedSharding(mesh, _spec(name, array.shape, mesh.size))
        return jax.device_put(array.astype(dtype, copy=False), sharding)

    return Decoder(
        {name: placed(name, tensors[name].read()) for name in outer},
        {
            name: placed(
                name, np.stack([tensors[each].read() for each in stacks[name]], dtype=dtype, casting="unsafe")
            )
            for name in stacks
        },
        config,
        mesh,
    )


def read_config(model: str | Path) -> Config:
    from jax_attn._src.models import schema  # It imports pydantic.

    folder = files.folder(model)
    given = files.read_json(files.needed(folder / "config.json"))
    try:
        config = Config.parse(schema.Model.checked(given))
    except (ValueError, TypeError) as error:
        raise ValueError(f"the config.json of {model}: {error}") from error
    given = files.read_json(folder / "generation_config.json")
    try:
        stop = schema.Generation.checked(given).get("eos_token_id")
    except ValueError as error:
        raise ValueError(f"the generation_config.json of {model}: {error}") from error
    return config if stop is None else dataclasses.replace(config, stop_tokens=tuple(stop))


def default_dtype(implementation: str | None) -> str:
    """The kernels need 16 bits, and a CPU is faster without them."""
    return "float32" if jax.default_backend() == "cpu" and implementation in (None, "xla") else "bfloat16"


def _tensors(model: str | Path) -> Iterator[tuple[str, _Stored]]:
    import safetensors

    folder = files.folder(model)  # Saving one file over shards leaves their index behind.
    index = None if (folder / _WHOLE).exists() else files.read_json(folder / _INDEX).get("weight_map")
    names = sorted(set(map(str, index.values()))) if isinstance(index, dict) else [_WHOLE]
    for path in (files.weights(model, name) for name in names):
        try:
            file = safetensors.safe_open(path, "numpy")
        except (OSError, safetensors.SafetensorError) as error:
            raise ValueError(f"{path} cannot be read as safetensors: {error}") from error
        # Old checkpoints store the rotary frequencies, which the config gives too.
        for key in (key for key in file.offset_keys() if not key.endswith("rotary_emb.inv_freq")):
            view, read = file.get_slice(key), functools.partial(file.get_tensor, key)
            name = key if key.startswith(("model.", "lm_head.")) else f"model.{key}"  # A base model's.
            yield name, _Stored(tuple(view.get_shape()), view.get_dtype(), read)


def _check(model: str | Path, tensors: dict[str, _Stored], shapes: Shapes) -> None:
    for name in sorted(shapes.keys() - tensors.keys()):
        raise ValueError(f"{model} lacks the tensor {name}, which its config.json implies")
    for name, (shape, dtype, _) in tensors.items():
        if name not in shapes:
            raise ValueError(f"{model} has the tensor {name}, for which the decoder has no place")
        if shape != shapes[name] or dtype not in _STORED:
            raise ValueError(
                f"{name} in {model} is {dtype} {shape}; it must be {shapes[name]}, in {', '.join(_STORED)}"
            )


def _mesh(config: Config, size: int) -> Mesh | None:
    if size == 1:
        return None
    if config.kv_heads % size:
        raise ValueError(f"tensor_parallel is {size}; it must divide the model's {config.kv_heads} KV heads")
    if size > len(devices := jax.local_devices()):
        hint = f"; JAX_NUM_CPU_DEVICES={size} makes more" if devices[0].platform == "cpu" else ""
        raise ValueError(f"tensor_parallel is {size}, and JAX has {len(devices)} device(s){hint}")
    return jax.make_mesh((size,), (AXIS,), axis_types=(jax.sharding.AxisType.Auto,), devices=devices[:size])


def _spec(name: str, shape: tuple[int, ...], devices: int) -> jax.P:
    """Projections into the heads and the MLP are cut by output, and those out of them by input."""
    back = "o_proj" in name or "down_proj" in name
    axis = 2 if back else 1
    cut = "_proj" in name and axis < len(shape) and shape[axis] % devices == 0
    return jax.P(*[None] * axis, AXIS) if cut else jax.P()
