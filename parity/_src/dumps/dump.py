"""A call, with what some implementation made of it."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor

from torch_ref.backward import Cotangents, Gradients
from torch_ref.reference import Call


@dataclasses.dataclass(frozen=True)
class Dump:
    call: Call
    out: Tensor | None = None  # [total_q, q_heads, head_dim]
    lse: Tensor | None = None  # [total_q, q_heads], natural log
    step: int | None = None  # Where in a program's run the call was made.
    layer: int | None = None
    notes: tuple[str, ...] = ()  # What was assumed in reading it.
    unknown: Mapping[str, object] = dataclasses.field(default_factory=dict)  # What was ignored, by name.
    cotangents: Cotangents | None = None
    gradients: Gradients | None = None  # In the shapes of the call's arrays.
