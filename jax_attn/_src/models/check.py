"""`attn-generate --check`: the kernels against XLA, in every attention call of a generation."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_attn
from jax_attn._src import cli
from jax_attn._src.models.config import Config
from jax_attn.cache import PagedKVCache

_DIFFER = "the Pallas kernels and XLA differ"


class Mismatch(Exception):
    """Its message is one line."""


def checking(
    implementation: str | None, config: Config, dtype: str, kv_dtype: str | None, page_size: int
) -> jax_attn.Pallas:
    """The implementation that checks itself. Raises BadInput if no kernel would run."""
    if implementation == "xla":
        raise cli.BadInput("--check compares the kernels with XLA, and --implementation=xla runs no kernel")
    pallas = jax_attn.Pallas(interpret=implementation == "interpret", check=True)
    if not pallas.interpret:  # Say so before the weights are fetched.
        q = jax.ShapeDtypeStruct((1, config.q_heads, config.head_dim), jnp.dtype(dtype))
        sizes: dict[str, Any] = {"kv_heads": config.kv_heads, "head_dim": config.head_dim}
        cache = jax.eval_shape(
            lambda: PagedKVCache.create(
                num_layers=1, num_pages=1, page_size=page_size, dtype=kv_dtype or dtype, **sizes
            )
        )
        attend = functools.partial(
            jax_attn.paged_attention, page_table=[[0]], kv_lens=[1], layer=0, implementation="pallas"
        )
        try:
            jax.eval_shape(attend, q, cache.k, cache.v)
        except NotImplementedError as reason:
            hint = "" if jax.default_backend() == "gpu" else ". With --check, give --implementation=interpret"
            raise cli.BadInput(f"--check has no kernel to check: {reason}{hint}") from reason
    return pallas


@contextlib.contextmanager
def as_mismatch() -> Iterator[None]:
    """JAX logs a host callback's traceback, wraps it in an error of its own, and repeats that at exit."""
    logger = logging.getLogger("jax._src.callback")
    logger.addFilter(quiet := lambda record: not (record.exc_info and _DIFFER in str(record.exc_info[1])))
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if _DIFFER not in str(error):
            raise
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.effects_barrier()
        raise Mismatch(_DIFFER + str(error).rpartition(_DIFFER)[2].partition("\n")[0]) from error
    finally:
        logger.removeFilter(quiet)


def summary(pallas: jax_attn.Pallas, config: Config, steps: int) -> str:
    where = "interpreted on the host" if pallas.interpret else f"on the {jax.devices()[0].device_kind}"
    return (
        f"Checked: the Pallas kernels, {where}, agree with XLA on the output and the appended cache in all "
        f"{config.layers * steps:,} attention calls ({config.layers} layers, {steps:,} step(s); "
        f"{config.q_heads}/{config.kv_heads} heads of {config.head_dim})"
    )
