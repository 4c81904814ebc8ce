"""Gives each argument one name and one type, however it was spelt and stored."""

import ast
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jax_attn._tools import BadInput
from torch_ref.pool import FP8, LAYOUTS

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

SYNONYMS = {
    "query": "q",
    "key": "k",
    "value": "v",
    "output": "out",
    "softmax_lse": "lse",
    "block_table": "page_table",
    "cu_seqlens_q": "cu_q_lens",
    "qo_indptr": "cu_q_lens",
    "seqused_k": "kv_lens",
    "paged_kv_cache": "kv_cache",
    "paged_kv_indptr": "kv_indptr",
    "indptr": "kv_indptr",
    "paged_kv_indices": "kv_indices",
    "indices": "kv_indices",
    "paged_kv_last_page_len": "kv_last_page_len",
    "last_page_len": "kv_last_page_len",
    "softmax_scale": "scale",
    "sm_scale": "scale",
    "logits_soft_cap": "softcap",
    "learnable_sink": "sinks",
    "kv_layout": "layout",
}
# These do not change the answer.
WITHOUT_EFFECT = {
    *("implementation", "num_splits", "batch_invariant", "return_lse", "return_softmax_lse", "enable_gqa"),
    *("return_attn_probs", "deterministic", "max_seqlen_q", "max_seqlen_k", "rotary_interleaved", "format"),
}
# These do, in ways that the reference does not follow.
REFUSED = (
    *("rotary_cos", "rotary_sin", "dropout_p", "attn_bias", "bias", "mask", "custom_mask", "attention_chunk"),
    *("qv", "seqused_q", "q_descale", "k_descale", "v_descale", "scales", "score_mod", "mask_mod"),
    *("gather_kv_indices", "block_sparse_tensors", "pos_encoding_mode"),
)


def typed(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The arguments that are known and not None, and the names of those that are unknown."""
    known: dict[str, Any] = {}
    unknown = []
    for spelling, raw in values.items():
        name = SYNONYMS.get(spelling, spelling)
        if name not in _TYPES and name not in REFUSED:
            unknown += [] if name in WITHOUT_EFFECT or raw is None else [spelling]
        elif (value := _decoded(raw)) is None:
            continue
        elif name in REFUSED:
            if not (isinstance(value, int | float) and value == 0):
                raise BadInput(f"{spelling} is not supported: the reference cannot apply it")
        elif name in known:
            raise BadInput(f"{name} is given twice, once under another of its names")
        else:
            try:
                known[name] = _TYPES[name][0](value)
            except (TypeError, ValueError, RuntimeError, OverflowError) as error:
                raise BadInput(f"{spelling} is {_described(value)}; it must be {_TYPES[name][1]}") from error
    if isinstance(known.get("kv_cache"), tuple):
        known["k_cache"], known["v_cache"] = known.pop("kv_cache")
    if "window_left" in known:
        known.setdefault("window_size", (known.pop("window_left"), -1))
    return known, unknown


def tensor(value: Any) -> Tensor:
    """A torch, JAX or NumPy array, or nested lists, on the CPU with the same bits."""
    if isinstance(value, Tensor):
        return value.detach().cpu()
    array = np.asarray(value)
    if not (array.dtype.isnative and array.flags.writeable and array.flags.c_contiguous):
        array = array.astype(array.dtype.newbyteorder("=") if array.dtype.kind != "V" else array.dtype, "C")
    name = "bfloat16" if array.dtype.name == "void16" else array.dtype.name  # As .npz stores bfloat16.
    if name in ("bfloat16", "float8_e4m3fn", "float8_e5m2"):
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, name))
    return torch.from_numpy(array)


def _decoded(value: Any) -> Any:
    """Text in JSON's or Python's spelling becomes what it spells, and a bare word stays a word."""
    if isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind in "Ubif":
        value = value.item()
    if not isinstance(value, str):
        return value
    text = value.strip()
    words = {"true": True, "false": False, "null": None, "none": None}
    try:
        return (
            words[text.lower()] if text.lower() in words else ast.literal_eval(text.replace("null", "None"))
        )
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return text


def _described(value: Any) -> str:
    if hasattr(value, "shape") and math.prod(value.shape) > 2:
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return repr(value)[:60]


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _floats(*dtypes: torch.dtype) -> Callable[[Any], Tensor]:
    def convert(value: Any) -> Tensor:
        array = tensor(value)
        _require(array.dtype in dtypes and array.layout == torch.strided and not array.is_nested)
        return array

    return convert


def _pools(value: Any) -> Tensor | tuple[Tensor, Tensor]:
    """FlashInfer takes one array, or K and V as a pair."""
    convert = _floats(*FLOATS, *FP8)
    if isinstance(value, tuple | list):
        k, v = value
        return convert(k), convert(v)
    return convert(value)


def _integers(value: Any) -> Tensor:
    array = tensor(value)
    _require(not array.is_floating_point() and not array.is_complex() and array.dtype != torch.bool)
    return array.long().clamp(-(2**31), 2**31 - 1).int()


def _reals(value: Any) -> Tensor:
    array = tensor(value).float()
    _require(not (array.isnan() | array.isposinf()).any())
    return array


def _scales(value: Any) -> Tensor:
    array = _reals(value)
    return array.reshape(()) if array.numel() == 1 else array


def _number(value: Any) -> float:
    number = float(tensor(value).item())
    _require(math.isfinite(number))
    return number


def _softcap(value: Any) -> float | None:
    _require(_number(value) >= 0)
    return _number(value) or None


def _integer(value: Any) -> int:
    return int(_integers(value).item())


def _flag(value: Any) -> bool:
    _require(_number(value) in (0, 1))
    return bool(_number(value))


def _side(value: Any) -> int:
    side = -1 if value is None else _integer(value)
    _require(side >= -1)
    return side


def _window(value: Any) -> tuple[int, int]:
    left, right = value
    return _side(left), _side(right)


def _layout(value: Any) -> str:
    return LAYOUTS[LAYOUTS.index(str(value).upper())]


def _dtype(value: Any) -> torch.dtype:
    name = str(value).removeprefix("torch.") if isinstance(value, str | torch.dtype) else np.dtype(value).name
    dtype = getattr(torch, name, None)
    return FLOATS[FLOATS.index(dtype)]


_TYPES: dict[str, tuple[Callable[[Any], Any], str]] = {
    name: (convert, needs)
    for names, convert, needs in (
        ("q out lse k_new v_new", _floats(*FLOATS), "an array of 16, 32 or 64-bit floats"),
        ("k v k_cache v_cache", _floats(*FLOATS, *FP8), "an array of floats (.npz cannot hold FP8)"),
        ("kv_cache", _pools, "an array of floats, or a pair of them"),
        ("attn_mask", _floats(*FLOATS, torch.bool), "an array of booleans or floats"),
        ("page_table kv_lens cu_q_lens page_starts q_offsets", _integers, "an array of integers"),
        ("cache_seqlens cache_batch_idx cache_leftpad cu_seqlens_k", _integers, "an array of integers"),
        ("kv_indptr kv_indices kv_last_page_len", _integers, "an array of integers"),
        ("alibi_slopes sinks", lambda value: torch.atleast_1d(_reals(value)), "an array of numbers"),
        ("k_scale v_scale", _scales, "a number, or one for each KV head"),
        ("scale", _number, "a finite number"),
        ("softcap", _softcap, "a positive number, or 0 for none"),
        ("layer step", _integer, "an integer"),
        ("causal is_causal", _flag, "true or false"),
        ("window_size", _window, "two integers of -1 or more, such as 15,0"),
        ("window_left", _side, "an integer of -1 or more"),
        ("layout", _layout, f"one of {', '.join(LAYOUTS)}"),
        ("dtype out_dtype", _dtype, "bfloat16, float16, float32 or float64"),
    )
    for name in names.split()
}
