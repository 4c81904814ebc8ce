"""The hash that ties a run to the kernels' sources. It is quick, and any edit changes it."""

import hashlib
from pathlib import Path

ROOT = Path(__file__).parents[2]  # The checkout, or site-packages.
_ABOVE_THE_KERNELS = ("cache/", "compat/", "models/", "cli.py", "sharding.py")


def kernel_hash(sources: Path = ROOT / "jax_attn" / "_src") -> str:
    """SHA-256 over the names and the text of the Python files and tables behind the attention calls."""
    digest = hashlib.sha256()
    paths = (path for pattern in ("*.py", "*.json") for path in sources.rglob(pattern))
    for name in sorted(path.relative_to(sources).as_posix() for path in paths):
        if not name.startswith(_ABOVE_THE_KERNELS):
            digest.update(f"{name}\0{(sources / name).read_text('utf-8')}\0".encode())
    return digest.hexdigest()
