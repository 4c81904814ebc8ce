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
from parity._src.recording.torch_calls import Watcher

SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
FLASH_MODULES = ("flash_attn", "flash_attn_interface", "flash_attn.cute")  # Versions 2, 3 and 4.
FLASH_FUNCTIONS = ("flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache")


@contextlib.contextmanager
def installed(watcher: Watcher) -> Iterator[None]:
    modules = (vars(sys.modules[name]) for name in FLASH_MODULES if name in sys.modules)
    functions = {module[name] for module in modules for name in FLASH_FUNCTIONS if name in module}
    with rebinding.rebound({x: _recording_flash(x, watcher) for x in functions}), _RecordingSdpa(watcher):
        yield


class _RecordingSdpa(torch.overrides.TorchFunctionMode):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self.watcher = watcher

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Arguments | None = None,
    ) -> Tensor:
        kwargs = kwargs or {}
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **kwargs)
        named = {"is_causal": False, **dict(zip(SDPA_ARGUMENTS, args, strict=False)), **kwargs}
        qkv = {name: position for position, name in enumerate(SDPA_ARGUMENTS[:3])}
        return self.watcher.run(func, args, kwargs, qkv, lambda out: _sdpa_arguments(dict(named), out))


def _sdpa_arguments(named: Arguments, out: Tensor) -> Arguments:
    if variant := getattr(named.get("attn_mask"), "variant", None):  # torch.nn.attention.bias
        named |= {"attn_mask": None, "is_causal" if variant.name == "UPPER_LEFT" else "causal": True}
    for name, x in (named | {"out": out}).items():
        if name in (*SDPA_ARGUMENTS[:3], "out"):  # Autocast narrows the inputs after this hook sees them.
            named[name] = x.to(out.dtype)[(None,) * (4 - x.ndim)]
    return named | {"layout": "HND"}


def _recording_flash(function: rebinding.Function, watcher: Watcher) -> rebinding.Function:
    signature = inspect.signature(function)
    qkv = {name: position for position, name in enumerate(list(signature.parameters)[:3])}

    @functools.wraps(function)
    def recording(*args: object, **kwargs: object) -> object:
        def describe(result: object) -> Arguments:
            named = {"causal": False, "layout": "NHD", **signature.bind(*args, **kwargs).arguments}
            out, lse = (*result, None)[:2] if isinstance(result, tuple) else (result, None)
            return named | {"out": out, "softmax_lse": lse}

        return watcher.run(function, args, kwargs, qkv, describe)

    return recording
