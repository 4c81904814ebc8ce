"""All that `parity` and `bench` may use beyond the public names. It is not public, and may change."""

import importlib
from typing import TYPE_CHECKING, Any

from jax_attn._src import cli
from jax_attn._src.cli import BadInput
from jax_attn._src.core.pool import LAYOUTS
from jax_attn._src.dispatch import Candidate, Implementation, Pallas, parse
from jax_attn._src.kernels import tuning
from jax_attn._src.kernels.arch.select import architecture
from jax_attn._src.kernels.target import CARDS, Target
from jax_attn._src.models import checkpoint
from jax_attn._src.models.command import DEFAULT_MODEL, DTYPES
from jax_attn._src.models.config import Config
from jax_attn._src.models.decoder import Decoder
from jax_attn._src.models.engine import Request, pages_needed
from jax_attn._src.observers import observing

if TYPE_CHECKING:
    from jax_attn._src.models.generate import default_dtype
    from jax_attn._src.models.text import Text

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
    "Request",
    "Target",
    "Text",
    "architecture",
    "checkpoint",
    "cli",
    "default_dtype",
    "is_interpreted",
    "observing",
    "pages_needed",
    "tuning",
]

_NEED_EXTRAS = {"default_dtype": "jax_attn._src.models.generate", "Text": "jax_attn._src.models.text"}


def is_interpreted(implementation: Implementation) -> bool:
    request = parse(implementation)
    return isinstance(request, Pallas) and request.interpret


def __getattr__(name: str) -> Any:
    """Imports these on first use, so that a command can start, and name the extra that it lacks."""
    if name not in _NEED_EXTRAS:
        raise AttributeError(f"module 'jax_attn._tools' has no attribute {name!r}")
    return getattr(importlib.import_module(_NEED_EXTRAS[name]), name)
