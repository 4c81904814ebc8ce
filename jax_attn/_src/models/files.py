"""A checkpoint's files, in a folder or on the Hugging Face hub."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

type Json = dict[str, Any]

TOKENIZER = [
    *("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt", "special_tokens_map.json"),
    *("added_tokens.json", "chat_template.jinja", "additional_chat_templates/default.jinja"),
]
_SMALL = ["config.json", "generation_config.json", "model.safetensors.index.json", *TOKENIZER]


def folder(model: str | Path) -> Path:
    """It holds everything but the weights."""
    local = Path(model).expanduser()
    return local if local.is_dir() else _snapshot(str(model))


def weights(model: str | Path, name: str) -> Path:
    path = folder(model) / name
    if not (path.exists() or Path(model).expanduser().is_dir()):
        import huggingface_hub

        with _from_the_hub(f"the hub did not give {name} of {model}"):
            huggingface_hub.hf_hub_download(str(model), name, revision=folder(model).name)
    return needed(path)


@functools.cache
def _snapshot(model: str) -> Path:
    import huggingface_hub.utils

    with (
        _from_the_hub(f"model {model!r} is no folder, and the hub did not give it"),
        huggingface_hub.utils.disable_progress_bars(),
    ):
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=_SMALL))


@contextlib.contextmanager
def _from_the_hub(failure: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"{failure}: {cause}") from error


def needed(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"{path.parent} has no {path.name}")
    return path


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ValueError(f"{path} cannot be read as UTF-8 text: {error}") from error


def read_json(path: Path) -> Json:
    """Empty if there is no such file."""
    try:
        found = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError, RecursionError) as error:
        raise ValueError(f"{path} cannot be read as JSON: {error}") from error
    if not isinstance(found, dict):
        raise ValueError(f"{path} holds a {type(found).__name__}; it must hold a JSON object")
    return found
