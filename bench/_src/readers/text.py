"""A file's text, gzipped or not."""

import gzip
import io
import zlib
from pathlib import Path

from jax_attn._tools import BadInput

MAX_BYTES = 2**25
GZIP_MAGIC = b"\x1f\x8b"


def read(path: Path, max_bytes: int = MAX_BYTES) -> str:
    try:
        with path.open("rb") as file:
            source: io.BufferedIOBase = gzip.open(file) if file.peek().startswith(GZIP_MAGIC) else file  # noqa: SIM115
            data = source.read(max_bytes + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from error
    if len(data) > max_bytes:
        raise BadInput(f"{path} holds more than {max_bytes >> 20} MiB of text, the limit; pass a part of it")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(
            f"{path}, line {line}: this is not UTF-8 text; save it as such (in a spreadsheet, as CSV UTF-8)"
        ) from error
