"""`attn-parity run --kernel`, on the kernels below."""

import dataclasses
import json
import signal
from pathlib import Path

import pytest
import torch

import jax_attn
import torch_ref
from parity._src.cases import edits, suites
from parity._src.dumps import files
from tests.parity import ports

CASES = (
    dataclasses.replace(ports.PREFILL, name="grid/prefill", kv_lens=(200, 90), append=True),
    dataclasses.replace(ports.DECODE, name="grid/window", window_size=(9, 0)),
    dataclasses.replace(ports.DECODE, name="grid/invalid", edits=(edits.overwrite("kv_lens", 0, -1),)),
)


def ours(*arrays, **options):
    return jax_attn.paged_attention(*arrays, **options)


def top_left(q, k_cache, v_cache, page_table, kv_lens, cu_q_lens):
    return ports.attend(q, k_cache, v_cache, page_table, kv_lens, cu_q_lens, mistake="top-left")[0]


def misshapen(q, *arrays, **options):
    return q[1:] if options["window_size"] == (-1, -1) else 1 / 0


@pytest.fixture
def run(command, monkeypatch, tmp_path):
    monkeypatch.setitem(suites.SUITES, "grid", lambda size: CASES)

    def results(kernel, *flags):
        status, out, _ = command(
            "run", "--suite=grid", f"--kernel={__name__}:{kernel}", f"--out={tmp_path}", "--json", *flags
        )
        return status, json.loads(out)["results"]

    return results


def test_a_right_kernel_passes_and_is_spared_invalid_metadata(run):
    status, results = run("ours")
    assert (status, [x["status"] for x in results]) == (0, ["passed", "passed", "unsupported"])
    assert results[0]["lse_share"] is not None


def test_a_failure_is_diagnosed_and_shrunk_to_a_file_that_fails_the_same_way(run, command):
    status, (failure, window, _) = run("top_left", "--framework=torch")
    assert (status, failure["cause"]) == (1, "causal_alignment")
    assert window["status"] == "unsupported" and "window_size" in window["reason"]
    small = files.read(Path(failure["saved"]))
    assert small["q"].shape == (1, 1, 32) and small["kv_lens"].tolist() == [2]
    assert json.loads(command("check", failure["saved"], "--json")[1])["cause"] == "causal_alignment"


def test_a_crash_is_the_kernels_failure(run):
    status, (shape, exception, _) = run("misshapen")
    assert status == 1 and "[32, 6, 32]" in shape["reason"] and "ZeroDivisionError" in exception["reason"]


@pytest.mark.parametrize("kernel", ["ours", "no_such_module:f", "json:no_such_function", "json:__name__"])
def test_a_kernel_that_cannot_be_loaded_exits_2(command, kernel):
    status, out, err = command("run", f"--kernel={kernel}")
    assert (status, out, err.count("\n")) == (2, "", 1) and kernel in err


def interrupted(*arrays, **options):
    if options["window_size"] != (-1, -1):
        signal.raise_signal(signal.SIGINT)
    return ports.attend(*arrays, **options)


def test_an_interrupted_run_keeps_the_finished_cases(run):
    status, results = run("interrupted", "--framework=torch")
    assert (status, [x["status"] for x in results]) == (130, ["passed"])


def frozen_keys(q, k_cache, *arrays, **options):
    k_cache = k_cache.detach() if isinstance(k_cache, torch.Tensor) else k_cache
    return torch_ref.paged_attention(q, k_cache, *arrays, **options)


@pytest.mark.parametrize("kernel", ["frozen_keys", pytest.param("ours", marks=pytest.mark.full)])
def test_a_kernel_is_differentiated_and_given_scaled_pools(run, command, monkeypatch, kernel):
    trained = dataclasses.replace(ports.PREFILL, name="grid/trained", gradients=True, dtype="float32")
    scaled = dataclasses.replace(trained, kv_dtype="int8", scale_groups=1, topk=9)
    monkeypatch.setitem(suites.SUITES, "grid", lambda size: (trained, scaled))
    _, (first, second) = run(kernel, f"--framework={'jax' if kernel == 'ours' else 'torch'}")
    assert (second["status"], list(second["gradients"])) == ("passed", ["dq"])
    if kernel == "ours":
        assert (first["status"], list(first["gradients"])) == ("passed", ["dq", "dk", "dv"])
    else:
        assert (
            "dk 0 times the right one"
            in json.loads(command("check", first["saved"], "--json")[1])["explanation"]
        )
