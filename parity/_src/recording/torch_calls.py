"""Runs an attention call in torch and saves it, and later its backward."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from parity._src.calls import Arguments


@dataclasses.dataclass(frozen=True)
class Watcher:
    save: Callable[[Arguments], None]
    gradients: bool

    def run(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Arguments,
        qkv: Mapping[str, int],
        describe: Callable[[Any], Arguments],
    ) -> Any:
        """`qkv` has three parameters' names and positions. `describe` gives what to save, from the result."""
        given, watched = dict(enumerate(args)) | kwargs, {}
        for gradient, (name, position) in zip(("dq", "dk", "dv"), qkv.items(), strict=True):
            key = position if position < len(args) else name
            if self.gradients and torch.is_grad_enabled() and getattr(given.get(key), "requires_grad", False):
                watched[gradient] = given[key] = given[key].view_as(given[key])  # Only this call adds to it.
        result = function(*(given[n] for n in range(len(args))), **{name: given[name] for name in kwargs})
        self.save(named := describe(result))
        results = {
            "d_out": result[0] if isinstance(result, tuple) else result,
            "d_lse": named.get("softmax_lse"),
        }
        results = {name: x for name, x in results.items() if x is not None and x.requires_grad}
        if watched and "d_out" in results:
            forward = {name: x.detach().clone() if isinstance(x, Tensor) else x for name, x in named.items()}
            names, single = [*results, *watched], not isinstance(result, tuple)

            def on_backward(gradients: Sequence[Tensor | None]) -> None:
                found = {name: x for name, x in zip(names, gradients, strict=True) if x is not None}
                if "d_out" in found:
                    d_out = describe(found["d_out"] if single else (found["d_out"],))["out"]
                    self.save(forward | found | {"d_out": d_out})

            torch.autograd.graph.register_multi_grad_hook([*results.values(), *watched.values()], on_backward)
        return result
