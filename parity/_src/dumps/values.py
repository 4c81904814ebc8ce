"""Gives each argument one name and one type, however it was spelt and stored."""

import ast
import contextlib
import json
import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

import jax_attn
from jax_attn._tools import BadInput, PackedLatent
from parity._src.calls import Arguments
from parity._src.dumps import names, pickles
from torch_ref import scaled
from torch_ref.backward import Cotangents, Gradients
from torch_ref.pool import FP8, LAYOUTS

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
NOT_CONVERTIBLE = (TypeError, ValueError, RuntimeError, OverflowError)
GRADIENTS_NEED = "gradients need d_out and one of dq, dk, dv and dsinks"


def typed(named: Mapping[str, object]) -> tuple[Arguments, dict[str, object]]:
    """The arguments that are known and not None, and those that are unknown.

    The first may have `convention`, which names a library.
    """
    known: Arguments = {}
    named, unknown = _with_scales_apart(named), {}
    for spelling in _unusable_in_a_backward(named):
        unknown[spelling] = named.pop(spelling)
    ranks = {spelling: rank for rank, spelling in enumerate(names.FALLBACKS, 1)}
    for spelling in sorted(named, key=lambda x: ranks.get(x, 0) if x == _folded(x) else len(ranks) + 1):
        folded, value = _folded(spelling), decoded(named[spelling])
        name = _name(folded)
        if folded in names.CONVENTIONS:
            known.setdefault("convention", names.CONVENTIONS[folded])
        if value is None or (name in names.WITHOUT_EFFECT and getattr(value, "ndim", 0) < 2):
            continue
        certain = spelling == folded and spelling not in ranks
        if name in names.REFUSED:
            if not (isinstance(value, int | float) and value == 0):
                raise BadInput(f"{spelling} is not supported: the reference cannot apply it")
        elif name in known and _same(known[name], name, value):
            continue
        elif name not in _TYPES or (name in known and not certain):
            unknown[spelling] = value
        elif name in known:
            raise BadInput(f"{name} is given twice, once under another of its names")
        else:
            known[name] = converted(name, spelling, value)
    if ("k" in known) != ("v" in known) and known.keys() & {"k_cache", "kv_cache", "kv_pages"}:
        lone = "k" if "k" in known else "v"  # Beside a cache, one without the other is no input.
        unknown[next(x for x in named if _name(_folded(x)) == lone)] = known.pop(lone)
    _settle_scales(known)
    if isinstance(known.get("kv_cache"), tuple):
        known["k_cache"], known["v_cache"] = known.pop("kv_cache")
    if known.keys() & {"v", "v_cache", "kv_pages"}:  # Beside a V, it is only a model's setting.
        known.pop("v_head_dim", None)
    for name in ("local_window_size", "window_left", "sliding_window"):
        if name in known:
            known.setdefault("window_size", known.pop(name))
    return known, unknown


def _with_scales_apart(named: Mapping[str, object]) -> dict[str, object]:
    """A scaled pool may be either library's `Quantized`, a pair, or a dict with that class's two names."""
    apart = dict(named)
    for spelling, pool in named.items():
        if (name := _name(_folded(spelling))) not in ("k_cache", "v_cache"):
            continue
        if isinstance(pool, PackedLatent):
            apart[spelling] = pool.bytes
        pool = vars(pool) if isinstance(pool, jax_attn.Quantized) else pool
        if isinstance(pool, dict) and pool.keys() == {"values", "scales"}:
            pool = pool["values"], pool["scales"]
        if isinstance(pool, tuple | list) and len(pool) == 2 and getattr(pool[0], "itemsize", None) == 1:
            apart[spelling], apart[f"{name}_scales"] = pool
    return apart


def _settle_scales(known: Arguments) -> None:
    """Unpacks DeepSeek's bytes, and refuses values and scales that do not belong together."""
    for name in ("k_cache", "v_cache"):
        pool, has_scales = known.get(name), f"{name}_scales" in known
        if has_scales and (pool is None or pool.dtype not in (torch.int8, *FP8)):
            raise BadInput(f"{name}_scales needs a {name} of int8 or FP8")
        if pool is not None and pool.dtype == torch.int8 and not has_scales:
            raise BadInput(f"{name} is {_described(pool)}, and {name}_scales is missing")
        if pool is not None and pool.dtype == torch.uint8:
            if name == "v_cache" or pool.shape[-1:] != (scaled.PACKED_BYTES,):
                needs = f"only a k_cache of {scaled.PACKED_BYTES} bytes a token may be"
                raise BadInput(f"{name} is {_described(pool)}; {needs}, so save FP8 with its own dtype")
            known[name], known[f"{name}_scales"] = scaled.split(pool)
            known.setdefault("v_head_dim", scaled.PACKED_CHANNELS)


def _unusable_in_a_backward(named: Mapping[str, object]) -> list[str]:
    """Gradients with no cotangent of the output, or cotangents with no gradient of a given output."""
    meanings = {spelling: _name(_folded(spelling)) for spelling in named if named[spelling] is not None}
    arrays = {name for spelling, name in meanings.items() if getattr(named[spelling], "ndim", 0)}
    has, has_output = set(meanings.values()), any(map(names.suggests_output, arrays - {"d_out"}))
    if "d_out" in has and (has & set(Gradients._fields) or not has_output):
        return []
    return list(filter(is_of_a_backward, meanings))


def is_of_a_backward(spelling: str) -> bool:
    return _name(_folded(spelling)) in Cotangents._fields + Gradients._fields


def converted(name: str, spelling: str, value: object) -> object:
    convert, needs = _TYPES[name]
    try:
        return convert(value)
    except NOT_CONVERTIBLE as error:
        raise BadInput(f"{spelling} is {_described(value)}; it must be {needs}") from error


def is_input(spelling: str) -> bool:
    """Whether the name is known, and not the output's."""
    name = _name(_folded(spelling))
    return name != "out" and (name in _TYPES or name in names.REFUSED)


def tensor(value: object) -> Tensor:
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


def decoded(value: object) -> object:
    """Text in JSON's or Python's spelling becomes what it spells, and a bare word stays a word."""
    if isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind in "USbiuf":
        value = value.item()
    if not isinstance(value, str | bytes):
        return value
    text = (value if isinstance(value, str) else value.decode(errors="replace")).strip()
    words = {"true": True, "false": False, "null": None, "none": None}
    if text.lower() in words:
        return words[text.lower()]
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return parse(text)
    return text


def _folded(spelling: str) -> str:
    return spelling.strip().lower()


def _name(spelling: str) -> str:
    return names.SYNONYMS.get(spelling) or names.FALLBACKS.get(spelling, spelling)


def _same(known: object, name: str, value: object) -> bool:
    with contextlib.suppress(*NOT_CONVERTIBLE):
        return torch.equal(tensor(known), tensor(_TYPES[name][0](value)))
    return False


def _described(value: object) -> str:
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) > 2:
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)}"
    return repr(value)[: None if isinstance(value, pickles.Unread) else 60]


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _floats(*dtypes: torch.dtype) -> Callable[[object], Tensor]:
    def convert(value: object) -> Tensor:
        array = tensor(value)
        _require(array.dtype in dtypes and array.layout == torch.strided and not array.is_nested)
        return array

    return convert


def _pools(value: object) -> Tensor | tuple[Tensor, Tensor]:
    """FlashInfer takes one array, or K and V as a pair."""
    convert = _floats(*FLOATS, *FP8)
    if isinstance(value, tuple | list):
        k, v = value
        return convert(k), convert(v)
    return convert(value)


def _integers(value: object) -> Tensor:
    array = tensor(value)
    whole = not array.is_floating_point() and not array.is_complex() and array.dtype != torch.bool
    _require(whole or not array.numel())  # An empty list has no type of its own.
    return array.long().clamp(-(2**31), 2**31 - 1).int()


def _reals(value: object) -> Tensor:
    array = tensor(value).float()
    _require(not (array.isnan() | array.isposinf()).any())
    return array


def _scales(value: object) -> Tensor:
    array = _reals(value)
    return array.reshape(()) if array.numel() == 1 else array


def _number(value: object) -> float:
    number = float(tensor(value).item())
    _require(math.isfinite(number))
    return number


def _softcap(value: object) -> float | None:
    _require(_number(value) >= 0)
    return _number(value) or None


def _integer(value: object) -> int:
    whole = isinstance(value, float) and value.is_integer()  # As some writers of JSON spell it.
    return int(_integers(int(_number(value)) if whole else value).item())


def _flag(value: object) -> bool:
    _require(_number(value) in (0, 1))
    return bool(_number(value))


def _side(value: object) -> int:
    side = -1 if value is None else _integer(value)
    _require(side >= -1)
    return side


def _window(value: object) -> tuple[int, int]:
    left, right = value if isinstance(value, tuple | list) else tensor(value)
    return _side(left), _side(right)


def _local_window(value: object) -> tuple[int, int]:
    """`jax.nn` takes one number for both sides."""
    return _window(value if _is_pair(value) else (value, value))


def _sliding_window(value: object) -> tuple[int, int]:
    """One number counts the query's own key, and 0 or -1 is no window. vLLM's backends hold a pair."""
    return _local_window(value if _is_pair(value) else max(_side(value) - 1, -1))


def _is_pair(value: object) -> bool:
    return (len(value) if isinstance(value, tuple | list) else tensor(value).numel()) == 2


def _mask(value: object) -> Tensor:
    array = tensor(value)
    if array.dtype in FLOATS:
        return array
    _require(((array == 0) | (array == 1)).all())
    return array.bool()


def _tree(value: object) -> Tensor:
    array = _mask(value)
    _require(array.dtype == torch.bool)
    return array


def _size(value: object) -> int | None:
    _require(_integer(value) >= 0)
    return _integer(value) or None


def _count(value: object) -> int:
    _require(_integer(value) > 0)
    return _integer(value)


def _layout(value: object) -> str:
    return LAYOUTS[LAYOUTS.index(str(value).upper())]


def _dtype(value: object) -> torch.dtype:
    name = str(value).removeprefix("torch.") if isinstance(value, str | torch.dtype) else np.dtype(value).name  # type: ignore[call-overload]
    dtype = getattr(torch, name, None)
    return FLOATS[FLOATS.index(dtype)]


_TYPES: dict[str, tuple[Callable[[object], object], str]] = {
    name: (convert, needs)
    for names, convert, needs in (
        ("out lse k_new v_new", _floats(*FLOATS), "an array of 16, 32 or 64-bit floats"),
        ("d_out d_lse dq dk dv dsinks", _floats(*FLOATS), "an array of 16, 32 or 64-bit floats"),
        ("k_cache_scales v_cache_scales", _floats(*FLOATS), "an array of 16, 32 or 64-bit floats"),
        ("q k v kv_pages", _floats(*FLOATS, *FP8), "an array of floats (.npz cannot hold FP8)"),
        (
            "k_cache v_cache",
            _floats(*FLOATS, *FP8, torch.int8, torch.uint8),
            "an array of floats (.npz cannot hold FP8), or of int8 with scales",
        ),
        ("kv_cache", _pools, "an array of floats, or a pair of them"),
        ("attn_mask attention_mask mask bias", _mask, "an array of booleans, of 0 and 1, or of floats"),
        ("page_table kv_lens cu_q_lens page_starts q_offsets", _integers, "an array of integers"),
        ("cache_seqlens cache_batch_idx cache_leftpad cu_seqlens_k", _integers, "an array of integers"),
        ("kv_indptr kv_indices kv_last_page_len query_seq_lengths", _integers, "an array of integers"),
        ("key_range topk_indices cu_kv_lens", _integers, "an array of integers"),
        ("tree_mask", _tree, "an array of booleans, or of the integers 0 and 1"),
        ("attention_chunk v_head_dim", _size, "a positive integer, or 0 for none"),
        ("topk_block_size", _count, "a positive integer"),
        ("alibi_slopes sinks", lambda value: torch.atleast_1d(_reals(value)), "an array of numbers"),
        ("k_scale v_scale q_scale", _scales, "a number, or one for each KV head"),
        ("scale", _number, "a finite number"),
        ("softcap", _softcap, "a positive number, or 0 for none"),
        ("layer step num_seqs", _integer, "an integer"),
        ("causal is_causal", _flag, "true or false"),
        ("window_size", _window, "two integers of -1 or more, such as 15,0"),
        ("window_left", lambda value: (_side(value), -1), "an integer of -1 or more"),
        ("local_window_size", _local_window, "an integer, or two"),
        ("sliding_window", _sliding_window, "a number of keys, or two sides such as 15,0"),
        ("layout", _layout, f"one of {', '.join(LAYOUTS)}"),
        ("dtype out_dtype", _dtype, "bfloat16, float16, float32 or float64"),
    )
    for name in names.split()
}
