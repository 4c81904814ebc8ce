"""All that `parity` and `bench` may use beyond the public names. It is not public, and may change."""

from jax_attn._src import cli
from jax_attn._src.cli import BadInput
from jax_attn._src.core import validation
from jax_attn._src.core.pool import LAYOUTS
from jax_attn._src.dispatch import Candidate, Implementation, Pallas, parse
from jax_attn._src.kernels import select, tuning
from jax_attn._src.kernels.cards import CARDS, Target
from jax_attn._src.models import checkpoint
from jax_attn._src.models.command import DEFAULT_MODEL, DTYPES
from jax_attn._src.models.config import Config
from jax_attn._src.models.decoder import Decoder
from jax_attn._src.models.engine import Request, pages_needed
from jax_attn._src.models.text import Text
from jax_attn._src.observers import observing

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
    "checkpoint",
    "cli",
    "is_interpreted",
    "observing",
    "pages_needed",
    "select",
    "tuning",
    "validation",
]


def is_interpreted(implementation: Implementation) -> bool:
    request = parse(implementation)
    return isinstance(request, Pallas) and request.interpret
