"""The hashes that tie a run to the kernels' sources and tuning. Any edit changes them."""

import hashlib
import json
from pathlib import Path

from jax_attn._tools import tuning

ROOT = Path(__file__).parents[2]  # The checkout, or site-packages.
_ABOVE_THE_KERNELS = ("cache/", "compat/", "models/", "cli.py", "sharding.py")


def kernel_hash(sources: Path = ROOT / "jax_attn" / "_src") -> str:
    """SHA-256 over the names and the text of the Python files behind the attention calls."""
    digest = hashlib.sha256()
    for name in sorted(path.relative_to(sources).as_posix() for path in sources.rglob("*.py")):
        if not name.startswith(_ABOVE_THE_KERNELS):
            digest.update(f"{name}\0{(sources / name).read_text('utf-8')}\0".encode())
    return digest.hexdigest()


def tuning_hash() -> str:
    """Of the user's tables, or empty without any. Raises BadTable."""
    tables = {card: own for card in tuning.CARDS if (own := tuning.read(tuning.path_of(card))["head_dim"])}
    return hashlib.sha256(json.dumps(tables, sort_keys=True).encode()).hexdigest() if tables else ""
