"""The options of the public functions, each declared once, with its type and its default.

`paged_attention`'s docstring says what they mean.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypedDict, cast, get_args

from jax.typing import DTypeLike

from jax_attn._src.checks import spellings
from jax_attn._src.checks.arguments import AnyArray
from jax_attn._src.dispatch import Implementation

type Integers = AnyArray | Sequence[Any]
type Reals = AnyArray | Sequence[Any] | float
type Window = AnyArray | Sequence[int | AnyArray | None]


@dataclasses.dataclass(frozen=True)
class Default:
    value: object


class _Table(TypedDict, total=False):
    page_starts: Annotated[Integers | None, Default(None)]


class _Seen(TypedDict, total=False):
    window_size: Annotated[Window | None, Default((-1, -1))]
    attention_chunk: Annotated[int | None, Default(None)]
    key_range: Annotated[Integers | None, Default(None)]
    tree_mask: Annotated[Integers | None, Default(None)]
    topk_indices: Annotated[Integers | None, Default(None)]
    topk_block_size: Annotated[int, Default(1)]


class _Stored(TypedDict, total=False):
    k_scale: Annotated[Reals | None, Default(None)]
    v_scale: Annotated[Reals | None, Default(None)]
    v_head_dim: Annotated[int | None, Default(None)]
    implementation: Annotated[Implementation, Default(None)]


class MetadataOptions(_Table, _Seen, total=False):
    """Those that decide which table entries a query sees. `check_metadata` takes them."""


class AppendOptions(_Table, _Stored, total=False):
    """Those that decide where and how a token is stored. `append_kv` takes them."""

    layer: Annotated[int | AnyArray | None, Default(None)]
    layout: Annotated[str, Default("NHD")]


class PackedOptions(_Seen, _Stored, total=False):
    """Those that need no pages. `varlen_attention` takes them."""

    scale: Annotated[float | AnyArray | None, Default(None)]
    q_scale: Annotated[Reals | None, Default(None)]
    causal: Annotated[bool, Default(True)]
    softcap: Annotated[float | None, Default(None)]
    alibi_slopes: Annotated[Reals | None, Default(None)]
    sinks: Annotated[Reals | None, Default(None)]
    q_offsets: Annotated[Integers | None, Default(None)]
    out_dtype: Annotated[DTypeLike | None, Default(None)]
    num_splits: Annotated[int | None, Default(None)]
    batch_invariant: Annotated[bool, Default(False)]


class Options(MetadataOptions, AppendOptions, PackedOptions, total=False):
    """All but `return_lse`, which the functions declare themselves because it decides what they return."""

    share_prefixes: Annotated[bool, Default(False)]


def with_options[F: Callable[..., Any]](function: F) -> F:
    """Does at run time what `**options: Unpack[...]` tells a type checker.

    The signature lists every option, and any other keyword is refused. `function` gets them all, respelt.
    """
    signature = inspect.signature(function)
    *own, packed = signature.parameters.values()
    (declaration,) = get_args(packed.annotation)
    declared = {name: get_args(hint) for name, hint in declaration.__annotations__.items()}
    defaults = {name: default.value for name, (_, default) in declared.items()}
    listed = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults[name], annotation=kind)
        for name, (kind, _) in declared.items()
    ]
    signature = signature.replace(parameters=own + listed)

    @functools.wraps(function)
    def completed(*arguments: object, **keywords: object) -> object:
        for name in keywords.keys() - signature.parameters.keys():
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}")
        return function(*arguments, **spellings.respelt(**defaults | keywords))

    completed.__signature__ = signature  # type: ignore[attr-defined]
    return cast(F, completed)
