"""Runs cases against a user's own kernel, which takes `paged_attention`'s arguments."""

import dataclasses
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from jax_attn._tools import cli
from parity._src import bridge, calls, rule, runner
from parity._src.calls import Arguments
from parity._src.cases.case import Case
from parity._src.dumps import validity, values
from parity._src.dumps.dump import Dump
from torch_ref import scaled
from torch_ref.backward import Cotangents, Gradients
from torch_ref.reference import Call

POSITIONAL = ("q", "k_cache", "v_cache", "page_table", "kv_lens", "cu_q_lens")


class Crash(Exception):
    """The kernel raised, or returned something that is not an output."""


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    function: Callable[..., object]
    framework: str  # Whose arrays it takes: "jax" or "torch".

    @classmethod
    def load(cls, name: str, framework: str | None) -> "Kernel":
        module, _, attribute = name.partition(":")
        if not module or not attribute:
            raise cli.BadInput(f"--kernel is {name!r}; it must be module:function")
        sys.path.insert(0, "")  # As `python -m` does.
        try:
            function = getattr(importlib.import_module(module), attribute)
            inspect.signature(function)
        except Exception as error:  # Importing runs the user's code.
            raise cli.BadInput(
                f"--kernel={name} cannot be loaded: {type(error).__name__}: {error}"
            ) from error
        modules = filter(inspect.ismodule, vars(sys.modules[module]).values())
        imported = {each.__name__.partition(".")[0] for each in modules} & {"jax", "jax_attn", "torch"}
        return cls(name, function, framework or ("torch" if imported == {"torch"} else "jax"))

    def __call__(self, call: Call, cotangents: Cotangents | None = None, **hints: object) -> Dump:
        """Raises NotImplementedError if it refuses the call or lacks a parameter that the call needs."""
        args, kwargs = self._arguments(call, hints)
        try:
            q, k, v, *metadata = map(self._converted, args)
            kwargs = {name: self._converted(x) for name, x in kwargs.items()}

            def attend(*arrays: Any, **changes: Any) -> tuple[Any, Any]:
                result = self.function(*arrays, *metadata, **kwargs | changes)
                return (*result,) if isinstance(result, tuple | list) else (result, None)

            gradients = None
            if cotangents is None:
                out, lse = attend(q, k, v)
            else:
                differentiated = runner.differentiated if self.framework == "jax" else _by_autograd
                d_out, d_lse = map(self._converted, cotangents)
                out, lse, found = differentiated(attend, q, (k, v), kwargs.get("sinks"), (d_out, d_lse))
                gradients = Gradients(*(None if x is None else values.tensor(x) for x in found))
                cotangents = Cotangents(cotangents.d_out) if lse is None else cotangents
            out, lse = values.tensor(out), None if lse is None else values.tensor(lse)
        except NotImplementedError:
            raise
        except (Exception, SystemExit) as error:
            raise Crash(f"{type(error).__name__}: {str(error).partition('\n')[0]}") from error
        for name, array, shape in (("output", out, call.out_shape), ("LSE", lse, call.q.shape[:2])):
            if array is not None and (array.shape != shape or array.dtype not in values.FLOATS):
                raise Crash(
                    f"its {name} is {array.dtype} {list(array.shape)}, and must be floats of {list(shape)}"
                )
        return Dump(call, out, lse, cotangents=cotangents, gradients=gradients)

    def _arguments(self, call: Call, hints: Arguments) -> tuple[list[object], Arguments]:
        signature = inspect.signature(self.function)
        parameters = signature.parameters
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        needed = calls.arguments(call)
        args = [needed.pop(name, None) for name in POSITIONAL]
        if scaled.is_packed(args[1]):
            raise NotImplementedError("paged_attention's documented arguments have no packed pool")
        if needed.get("out_dtype") == call.dtype:
            del needed["out_dtype"]
        offered = {"causal": call.causal, "window_size": call.window_size, "return_lse": True, **hints}
        if "scale" in parameters and parameters["scale"].default is inspect.Parameter.empty:
            offered["scale"] = call.softmax_scale
        kwargs = {name: value for name, value in offered.items() if takes_any or name in parameters} | needed
        reasons = []
        for count in (6, 5) if call.cu_q_lens is None else (6,):
            try:
                signature.bind(*args[:count], **kwargs)
            except TypeError as error:
                reasons.append(str(error))
            else:
                return args[:count], kwargs
        raise NotImplementedError(f"its signature does not fit: {reasons[0]}")

    def _converted(self, value: object) -> Any:
        if isinstance(value, scaled.Quantized):
            if self.framework == "jax":
                return bridge.pool_to_jax(value, self._converted)
            return scaled.Quantized(*map(self._converted, value))
        if not isinstance(value, Tensor):
            is_dtype = value in values.FLOATS and self.framework == "jax"
            return str(value).removeprefix("torch.") if is_dtype else value
        on_device = value.to(bridge.default_device(), copy=self.framework == "torch")
        return bridge.to_jax(on_device) if self.framework == "jax" else on_device


def _by_autograd(
    attend: Callable[..., tuple[Any, Any]], q: Any, caches: Any, sinks: Any, cotangents: tuple[Any, Any]
) -> tuple[Any, Any, Gradients]:
    """As `runner.differentiated`, for torch."""
    leaves = [
        x.requires_grad_() if isinstance(x, Tensor) and x.itemsize > 1 else None for x in (q, *caches, sinks)
    ]
    out, lse = attend(q, *caches)
    if not out.requires_grad:
        raise NotImplementedError("its output has no gradient")
    pairs = zip((out, lse), cotangents, strict=True)
    torch.autograd.backward([(x.double() * d).sum() for x, d in pairs if x is not None and d is not None])
    found = (x if x is None else torch.zeros_like(x) if x.grad is None else x.grad for x in leaves)
    return out, lse, Gradients(*found)


def calls_of(case: Case) -> Iterator[Call]:
    """The reference appends, and the kernel attends. Of many steps, it gets those around powers of two."""
    for step, inputs in enumerate(case.each_step(), 1):
        call = rule.call_of(case, inputs)
        if step == case.steps or any(near.bit_count() == 1 for near in (step - 1, step, step + 1)):
            try:
                validity.check(call)
            except cli.BadInput as error:
                raise NotImplementedError(
                    f"only jax_attn promises an answer to invalid metadata ({error})"
                ) from error
            yield call
