"""Captures calls of torch's SDPA and of flash-attn."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from parity._src.calls import Arguments
from parity._src.recording import rebinding

type Save = Callable[[Arguments], None]

SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
FLASH_MODULES = ("flash_attn", "flash_attn_interface", "flash_attn.cute")  # Versions 2, 3 and 4.
FLASH_FUNCTIONS = ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")


@contextlib.contextmanager
def installed(save: Save) -> Iterator[None]:
    modules = (vars(sys.modules[name]) for name in FLASH_MODULES if name in sys.modules)
    functions = {module[name] for module in modules for name in FLASH_FUNCTIONS if name in module}
    with rebinding.rebound({x: _recording_flash(x, save) for x in functions}), _RecordingSdpa(save):
        yield


class _RecordingSdpa(torch.overrides.TorchFunctionMode):
    def __init__(self, save: Save) -> None:
        super().__init__()
        self.save = save

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Arguments | None = None,
    ) -> Tensor:
        out = func(*args, **(kwargs or {}))
        if func is torch.nn.functional.scaled_dot_product_attention:
            named = {"is_causal": False, **dict(zip(SDPA_ARGUMENTS, args, strict=False)), **(kwargs or {})}
            self.save(_sdpa_arguments(named, out))
        return out


def _sdpa_arguments(named: Arguments, out: Tensor) -> Arguments:
    if variant := getattr(named.get("attn_mask"), "variant", None):  # torch.nn.attention.bias
        named |= {"attn_mask": None, "is_causal" if variant.name == "UPPER_LEFT" else "causal": True}
    for name, x in (named | {"out": out}).items():
        if name in (*SDPA_ARGUMENTS[:3], "out"):  # Autocast narrows the inputs after this hook sees them.
            named[name] = x.to(out.dtype)[(None,) * (4 - x.ndim)]
    return named | {"layout": "HND"}


def _recording_flash(function: rebinding.Function, save: Save) -> rebinding.Function:
    @functools.wraps(function)
    def recording(*args: object, **kwargs: object) -> object:
        result = function(*args, **kwargs)
        named = {
            "causal": False,
            "layout": "NHD",
            **inspect.signature(function).bind(*args, **kwargs).arguments,
        }
        out, lse = (*result, None)[:2] if isinstance(result, tuple) else (result, None)
        save(named | {"out": out, "softmax_lse": lse})
        return result

    return recording
