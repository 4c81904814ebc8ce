"""Runs a parity case, or any function, in the emulator from a process that has no CUDA plugin."""

import dataclasses

import cloudpickle
from jax import config

from jax_attn import Pallas
from jax_attn._tools import CARDS, Candidate
from tests.gate import environments, worker

NEWEST_JAX = environments.JAX_VERSIONS[-1]
_NO_LLVM_PASSES = "jax_disable_most_optimizations"  # for the code round the kernels, as the caller has it


def call(function, /, *args, jax=NEWEST_JAX, **settings):
    """Gives `function(*args)` and the launches. Closures will do, which a case's edits are."""
    request = cloudpickle.dumps((function, args, settings, config.read(_NO_LLVM_PASSES)))
    return cloudpickle.loads(worker.call(jax, _serve, request))


def _serve(request):
    from tests.emulator.lowering import emulated

    function, args, settings, no_passes = cloudpickle.loads(request)
    config.update(_NO_LLVM_PASSES, no_passes)
    try:
        with emulated(**settings) as launches:
            result = function(*args)
    finally:
        config.update(_NO_LLVM_PASSES, False)
    return cloudpickle.dumps((result, launches))


def run_case(case, gpu="H100", *, num_sms=None, tuned=None, **settings):
    """Gives parity's Result and the launches. `tuned` changes the table: {"decode": {"stages": 2}}."""
    return call(judge, case, implementation(gpu, case.head_dim, num_sms, tuned), gpu=gpu, **settings)


def check(case, gpu="H100", *, kernel=None, **settings):
    """Asserts that the case passes the rule, through `kernel` if that is given. Gives the launches."""
    result, launches = run_case(case, gpu, **settings)
    assert result.status == "passed", result.record()
    names = [launch.name for launch in launches]
    assert f"paged_{kernel}" in names if kernel else names, names
    return launches


def implementation(gpu, head_dim, num_sms=None, tuned=None):
    if not tuned:
        return Pallas(gpu=gpu, num_sms=num_sms)
    table = CARDS[gpu].tuning(head_dim)
    entries = {
        kernel: dataclasses.replace(getattr(table, kernel), **changes) for kernel, changes in tuned.items()
    }
    return Candidate(gpu=gpu, num_sms=num_sms, tuning=dataclasses.replace(table, **entries))


def judge(case, implementation):
    from parity._src import runner

    return runner.run_case(case, implementation)
