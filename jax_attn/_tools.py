"""All that `parity` and `bench` may use beyond the public names. It is not public, and may change."""

import contextlib
from typing import Any, Unpack

import jax

from jax_attn._src import api, cli
from jax_attn._src.cli import BadInput
from jax_attn._src.core import validation
from jax_attn._src.core.kv_format import PackedLatent
from jax_attn._src.core.metadata import Unpaged
from jax_attn._src.core.pool import LAYOUTS
from jax_attn._src.dispatch import Candidate, Implementation, Pallas, _target, choose, parse
from jax_attn._src.first_use import trial
from jax_attn._src.kernels import select, tuning
from jax_attn._src.kernels.cards import CARDS, Target
from jax_attn._src.models import checkpoint
from jax_attn._src.models.command import DEFAULT_MODEL, DTYPES
from jax_attn._src.models.config import Config
from jax_attn._src.models.decoder import Decoder
from jax_attn._src.models.engine import Request, pages_needed
from jax_attn._src.models.text import Text
from jax_attn._src.observers import observing
from jax_attn._src.options import Options, with_options

__all__ = [
    "CARDS",
    "DEFAULT_MODEL",
    "DTYPES",
    "LAYOUTS",
    "BadInput",
    "Candidate",
    "Config",
    "Decoder",
    "Implementation",
    "PackedLatent",
    "Request",
    "Target",
    "Text",
    "Unpaged",
    "checkpoint",
    "cli",
    "is_interpreted",
    "kernel_name",
    "observing",
    "pages_needed",
    "select",
    "tuning",
    "untried",
    "validation",
]


def is_interpreted(implementation: Implementation) -> bool:
    request = parse(implementation)
    return isinstance(request, Pallas) and request.interpret


def untried(implementation: Any, head_dim: int) -> Any:
    """The same kernels without the check of their first use, for a tool that judges the output itself.

    That check refuses a wrong kernel, which the tool would then report as merely unsupported.
    """
    if type(request := parse(implementation)) is Pallas:
        with contextlib.suppress(NotImplementedError):  # There is no GPU.
            if trial.device_for(target := _target(request)):
                return Candidate(**vars(request), tuning=target.tuning(head_dim))
    return implementation


def kernel_name(arguments: tuple[Any, ...], arrays: dict[str, Any], **static: Any) -> str:
    """The kernel that serves a call under `jit`, or "xla". Raises NotImplementedError if it is refused.

    `arguments` are q, the pools, the new tokens or nothing, and the metadata, each group as a tuple.
    `arrays` holds the options that are arrays. Only their shapes and dtypes matter.
    """
    names = []
    jax.eval_shape(lambda own, more: names.append(_serving(*own, **more, **static)), arguments, arrays)
    return names[0]


@with_options
def _serving(
    q: Any, caches: Any, new: Any, metadata: Any, /, *, return_lse: bool = False, **options: Unpack[Options]
) -> str:
    table, kv_lens, cu_q_lens = [*metadata, None][:3]
    call = api._checked_call(q, caches, new or None, (table, kv_lens, cu_q_lens), return_lse, options)
    target = choose(options["implementation"], call)
    return select.name_of(select.kernel_for(call, target)) if target and call.q.size else "xla"
