"""The suites, and which flags make which."""

import dataclasses
from collections.abc import Callable
from typing import Any

from bench._src.suites import built_in, custom, features, published, rollouts, trace
from bench._src.suites.suite import Suite
from jax_attn._tools import BadInput

__all__ = ["Suite", "built_in", "choose"]

SIZE_FLAGS = ("heads", "head_dim", "v_head_dim", "dtype", "window_size", "softcap", "sinks", "alibi")
MODEL_FLAGS = (
    *SIZE_FLAGS,
    *("page_size", "kv_dtype", "token_scales", "latent", "attention_chunk", "range_block", "tree"),
    *("topk", "topk_block_size", "batch_invariant", "packed", "backward"),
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
    Recipe(("training",), features.training, None, SIZE_FLAGS),
    Recipe(("invariant-decode",), features.invariant_decode, None, (*SIZE_FLAGS, "page_size", "kv_dtype")),
    Recipe(("sparse",), features.sparse),
    Recipe(("eight-bit",), features.eight_bit),
    Recipe(("wide-heads",), features.wide_heads),
    Recipe(("masks",), features.masks),
    Recipe(("trace",), trace.read, "trace", MODEL_FLAGS),
    Recipe(("custom",), custom.read, "cases"),
    Recipe(("custom",), custom.from_flags, "length", ("batch", "queries", *MODEL_FLAGS)),
)
NAMES = tuple(dict.fromkeys(recipe.suites[0] for recipe in RECIPES[1:]))


def choose(name: str | None, flags: dict[str, Any]) -> Suite:
    """The suite that the flags describe. A flag that only one recipe needs makes the name unnecessary."""
    recipe = _recipe(name, flags)
    if extra := [flag for flag in flags if flag not in (recipe.needs, *recipe.takes)]:
        subject = f"--{recipe.needs}" if recipe.needs in flags else f"--suite={name}"
        raise BadInput(f"--{extra[0]} does not go with {subject}")
    options = dict(flags)
    if "heads" in options:
        options["q_heads"], options["kv_heads"] = options.pop("heads")
    if "range_block" in options:
        options["causal"] = False
    if options.get("backward"):
        options.setdefault("packed", True)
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
