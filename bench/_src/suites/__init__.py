"""The suites, and which flags make which."""

import dataclasses
from collections.abc import Callable
from typing import Any

from bench._src.suites import built_in, custom, published, rollouts, trace
from bench._src.suites.suite import Suite
from jax_attn._tools import BadInput

__all__ = ["Suite", "built_in", "choose"]

MODEL_FLAGS = (
    "heads",
    "head_dim",
    "page_size",
    "dtype",
    "kv_dtype",
    "window_size",
    "softcap",
    "sinks",
    "alibi",
)


@dataclasses.dataclass(frozen=True)
class Recipe:
    suites: tuple[str, ...]
    make: Callable[..., Suite]
    needs: str | None = None  # The flag that selects it.
    takes: tuple[str, ...] = ()


RECIPES = (
    Recipe(("decode-grid", "prefill-grid"), published.read, "published"),
    Recipe(("kvcache-steps",), built_in.kvcache_steps, None, ("batch", "length", *MODEL_FLAGS)),
    Recipe(("decode-grid",), built_in.decode_grid, None, MODEL_FLAGS),
    Recipe(("prefill-grid",), built_in.prefill_grid, None, MODEL_FLAGS),
    Recipe(("flashinfer-prefill",), built_in.flashinfer_prefill),
    Recipe(("rollouts",), rollouts.suite, None, MODEL_FLAGS),
    Recipe(("open-models",), built_in.open_models),
    Recipe(("trace",), trace.read, "trace", MODEL_FLAGS),
    Recipe(("custom",), custom.read, "cases"),
    Recipe(("custom",), custom.from_flags, "length", ("batch", "queries", *MODEL_FLAGS)),
)
NAMES = (
    "kvcache-steps",
    "decode-grid",
    "prefill-grid",
    "flashinfer-prefill",
    "rollouts",
    "open-models",
    "trace",
    "custom",
)


def choose(name: str | None, flags: dict[str, Any]) -> Suite:
    """The suite that the flags describe. A flag that only one recipe needs makes the name unnecessary."""
    recipe = _recipe(name, flags)
    if extra := [flag for flag in flags if flag not in (recipe.needs, *recipe.takes)]:
        subject = f"--{recipe.needs}" if recipe.needs in flags else f"--suite={name}"
        raise BadInput(f"--{extra[0]} does not go with {subject}")
    options = dict(flags)
    if "heads" in options:
        options["q_heads"], options["kv_heads"] = options.pop("heads")
    try:
        suite = recipe.make(**options)
    except ValueError as error:
        raise BadInput(str(error)) from error
    if name not in (None, suite.name):
        raise BadInput(f"{flags['published']} is a table for --suite={suite.name}, by its column op_name")
    return suite


def _recipe(name: str | None, flags: dict[str, Any]) -> Recipe:
    candidates = [each for each in RECIPES if name in each.suites or (name is None and each.needs)]
    for recipe in candidates:
        if recipe.needs in (None, *flags):
            return recipe
    if name in NAMES:
        raise BadInput(f"--suite={name} needs {' or '.join(f'--{each.needs}' for each in candidates)}")
    got = "--suite is missing" if name is None else f"--suite={name} is unknown"
    raise BadInput(f"{got}; choose from: {', '.join(NAMES)}")
