"""Writes docs/reference.md from the docstrings. Usage: python scripts/reference.py"""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs/reference.md"
MODULES = (
    "jax_attn",
    *(f"jax_attn.{name}" for name in ("cache", "sharding", "compat", "models")),
    "parity",
    "torch_ref",
)


def page() -> str:
    contents = ", ".join(f"[`{name}`](#{name.replace('.', '')})" for name in MODULES)
    parts = ["# Reference", "`python scripts/reference.py` writes this page from the docstrings.", contents]
    for module in map(importlib.import_module, MODULES):
        parts += [f"## `{module.__name__}`", markdown(module.__doc__ or "")]
        for name in module.__all__:
            parts += entry(f"{module.__name__}.{name}", getattr(module, name))
    return "\n\n".join(filter(None, parts)) + "\n"


def entry(name: str, value: Any, level: int = 3) -> Iterator[str]:
    yield f"{'#' * level} `{name}`"
    if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
        yield f"```text\n{signature(name.rpartition('.')[2], value)}\n```"
    if not value.__doc__:
        raise ValueError(f"{name} has no docstring")
    yield markdown(value.__doc__)
    if inspect.isclass(value):
        attributes = {*inspect.get_annotations(value), *inspect.signature(value.__init__).parameters}
        for member in vars(value):
            if not member.startswith(("_", "tree_")) and member not in attributes:  # `tree_` is JAX's.
                yield from entry(f"{value.__name__}.{member}", getattr(value, member), level + 1)


def signature(name: str, function: Any) -> str:
    """Without annotations, which name private types."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self" and not each.name.startswith("_")
    ]
    text = re.sub(r"<class 'jax\.numpy\.(\w+)'>", r"jnp.\1", str(inspect.Signature(parameters)))
    return "\n    ".join(re.findall(r"(\S.{0,95}(?:,|\)$))(?: |$)", name + text))


def markdown(docstring: str) -> str:
    """Google's sections become lists, and the path of a page becomes a link."""
    lines, section = [], ""
    for line in inspect.cleandoc(docstring).splitlines():
        if heading := re.fullmatch(r"(Args|Attributes|Returns|Raises):", line):
            section = heading[1]
            lines += [f"**{section}**", ""]
        elif section and section != "Returns" and (item := re.match(r" {4}(\w[\w, ]*): (.*)", line)):
            lines.append(f"- `{item[1]}`: {item[2]}")
        else:
            lines.append("  " * line.startswith(" " * 8) + line.lstrip())
    return re.sub(r"docs/(\w+\.md)", r"[\1](\1)", "\n".join(lines))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
