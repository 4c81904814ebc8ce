"""Renders a checkpoint's chat template, with what transformers offers to templates.

A template is code from a download, so it runs in Jinja's sandbox, which had escapes before 3.1.6.
"""

import datetime
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from jax_attn._src.models import files


def render(folder: Path, prompt: str, special_tokens: Mapping[str, str]) -> str:
    """The prompt as one user message, and the start of the reply."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": _now}
    template = _template(folder)
    try:
        return environment.from_string(template).render(
            special_tokens,
            messages=[{"role": "user", "content": prompt}],
            add_generation_prompt=True,
            tools=None,
            documents=None,
        )
    except Exception as error:  # A template can raise whatever Python's operators do.
        raise ValueError(f"the chat template of {folder} failed: {error}") from error


def _template(folder: Path) -> str:
    for name in ("additional_chat_templates/default.jinja", "chat_template.jinja"):
        if (folder / name).exists():
            return files.read_text(folder / name)
    template = files.read_json(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        template = {each.get("name"): each.get("template") for each in template if isinstance(each, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str):
        raise ValueError(f"{folder} has no chat template, or none named default; leave out --chat")
    return template


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only a block."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so.)

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line
        )


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _now(format: str) -> str:
    return datetime.datetime.now().strftime(format)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
