"""Lowers a Mosaic GPU kernel for the CPU as a call to the emulator. Needs a JAX with its CUDA plugin."""

import contextlib
import functools
import pathlib
from unittest import mock

import jax
from jax._src import callback
from jax._src.interpreters import mlir
from jax._src.pallas import mpmd, pallas_call
from jax.experimental.mosaic.gpu import core
from jaxlib.mlir import ir

from tests.emulator.session import Session, Settings
from tests.gate import cache, ptx

_sessions = []


@contextlib.contextmanager
def emulated(**settings):
    """Gives a list that gains a `Launch` for each kernel that runs. The first fault is raised on leaving."""
    _register()
    _sessions.append(session := Session(Settings(**settings)))
    try:
        yield session.launches
        jax.block_until_ready(jax.live_arrays())
    finally:
        _sessions.pop()
        if session.error:
            raise session.error


def _session():
    if not _sessions:
        raise RuntimeError("a Mosaic GPU kernel runs on a CPU only inside `emulated`")
    return _sessions[-1]


@functools.cache
def _register():
    for primitive in (mpmd.mpmd_map_p, pallas_call.pallas_call_p):
        rule = mlir._lowerings[primitive].rule
        mlir.register_lowering(primitive, functools.partial(_lower_as_for_cuda, rule), "cpu")


def _lower_as_for_cuda(rule, ctx, *args, **params):
    if params["interpret"]:
        return rule(ctx, *args, **params)
    emit = functools.partial(_emit_callback, core._mosaic_gpu_lowering_rule)
    with (
        mock.patch.object(ctx.module_context, "platforms", ("cuda",)),
        mock.patch.object(core, "_mosaic_gpu_lowering_rule", emit),
    ):
        return rule(ctx, *args, **params)


def _emit_callback(emit_custom_call, ctx, *args, **params):
    with mock.patch.object(core.mlir, "custom_call") as custom_call:
        emit_custom_call(ctx, *args, **params)
    config, aliases = (
        custom_call.call_args.kwargs[name] for name in ("backend_config", "operand_output_aliases")
    )
    gpu, result_types = _session().settings.gpu, ctx.avals_out
    kernel = ptx.compile_kernel(config, gpu)
    plain = {
        name: each.value_bytes if isinstance(each, ir.StringAttr) else each.value
        for name, each in config.items()
    }

    def run(*operands):
        return tuple(
            _session().run(kernel, operands, result_types, aliases, lambda: _located_ptx(plain, gpu))
        )

    with mock.patch.object(ctx.module_context, "platforms", ("cpu",)):
        return callback.emit_python_callback(
            ctx,
            run,
            None,
            list(args),
            ctx.avals_in,
            ctx.avals_out,
            has_side_effect=False,
            returns_token=False,
        )[0]


def _located_ptx(config, gpu):
    key = cache.key(pathlib.Path(ptx.__file__), jax.__version__, gpu, config["module"])
    return cache.remembered("ptx", key, lambda: ptx._compile(config | {"kernel_hash": key.encode()}, gpu)).ptx
