"""What the checks found, as a file for each in the user's cache folder. Losing one costs only a check."""

import contextlib
import dataclasses
import json
import os
import uuid
from pathlib import Path

_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Verdict:
    fault: str | None  # None if the kernel passed


def path_of(key: str) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("JAX_ATTN_CACHE_DIR") or f"{caches}/jax-attn"
    return Path(os.path.expanduser(folder), "checks", f"{key}.json")  # noqa: PTH111 (Path's needs a home.)


def load(key: str) -> Verdict | None:
    with contextlib.suppress(OSError, ValueError):
        match json.loads(path_of(key).read_bytes()):
            case {"version": version, "key": own, "fault": str() | None as fault}:
                return Verdict(fault) if (version, own) == (_VERSION, key) else None
    return None


def save(key: str, verdict: Verdict) -> None:
    """Whole or not at all, because other processes may read it meanwhile."""
    path = path_of(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
        unfinished.write_text(json.dumps({"version": _VERSION, "key": key, "fault": verdict.fault}))
        unfinished.replace(path)
