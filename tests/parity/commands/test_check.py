"""`attn-parity check`: its flags, and what it says."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.parity import ports
from tests.parity.saving import refusal, saved, with_output

pytestmark = pytest.mark.optimised


def test_flags_override_the_file(verdict):
    case = dataclasses.replace(ports.PREFILL, window_size=(15, 3), causal=False, scale=0.3)
    named = with_output(case) | {"window_size": None, "causal": True, "scale": None, "sm_scale": 1.0}
    assert verdict(named, "--window_size=15,3", "--nocausal", "--scale=0.3")["passed"]
    assert not verdict(named, "--window_size=15,3", "--scale=0.3")["passed"]


def test_widened_arrays_are_pointed_out_and_can_be_declared(verdict):
    named = with_output()
    named |= {name: named[name].float() for name in ("q", "k_cache", "v_cache", "out")}
    assert "dtype=bfloat16" in verdict(named)["notes"][-1]
    assert verdict(named, "--dtype=bfloat16")["passed"]


def test_without_an_output_ours_and_the_peers_are_judged(verdict):
    record = verdict(ports.arguments(dataclasses.replace(ports.DECODE, dtype="float32")))
    assert {name: x["passed"] for name, x in record["implementations"].items()} == {"xla": True, "sdpa": True}
    assert "float32" in record["skipped"]["interpret"]


def test_without_an_output_the_options_reach_ours(verdict):
    case = dataclasses.replace(ports.PREFILL, layout="NH2D", layers=2, sinks=True, out_dtype="float32")
    record = verdict(ports.arguments(case), "--implementation=xla")
    assert record["passed"] and list(record["implementations"]) == ["xla"]
    assert record["kernels"] == {"xla": "xla"}


def test_a_folder_names_its_first_mismatch_and_the_report_keeps_text_as_text(command, tmp_path):
    for step in (2, 9, 10):
        named = with_output(mistake="short" if step > 2 else None) | {"step": step, "layer": 1, "<i>": 0}
        saved(tmp_path / f"<b>{step}.pt", named)
    status, out, _ = command("check", tmp_path, f"--out={tmp_path}/report")
    assert status == 1 and out.endswith("9.pt (step 9, layer 1); cause: length\n")
    page = (tmp_path / "report/report.html").read_text()
    assert page.count("<img") == 4 and "&lt;b&gt;9" in page and "<b>" not in page and "<i>" not in page


def test_bad_paths_and_flags_are_refused(command, tmp_path):
    assert "needs a file" in refusal(command)
    assert "holds no" in refusal(command, tmp_path)
    assert "no such file" in refusal(command, tmp_path / "absent.pt")
    path = saved(tmp_path / "call.pt", with_output())
    assert "finite number" in refusal(command, path, "--scale=big")
    assert "unrecognized arguments: --seed=1" in refusal(command, path, "--seed=1")
    assert "cannot be written" in refusal(command, path, f"--out={path}")


def test_a_bad_file_does_not_lose_the_others(command, tmp_path):
    status, out, err = command(
        "check", tmp_path / "absent.pt", saved(tmp_path / "call.pt", with_output()), "--json"
    )
    assert status == 2 and "absent.pt" in err and json.loads(out)["passed"]


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_long_prefill_is_sampled_in_bounded_memory_with_progress(tmp_path):
    q, k, v = torch.randn(3, 1, 1, 32768, 32, generator=torch.Generator().manual_seed(0))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    path = saved(tmp_path / "long.safetensors", {"q": q, "k": k, "v": v, "out": out, "layout": "HND"})
    report_peak = "import atexit; atexit.register(lambda: print(open('/proc/self/status').read()))"
    code = f"{report_peak}; from parity.__main__ import run; run()"
    done = subprocess.run([sys.executable, "-c", code, "check", path], capture_output=True, text=True)
    assert done.returncode == 0 and "passed on a sample of" in done.stdout and "100%" in done.stderr
    peak_kib = int(done.stdout.partition("VmHWM:")[2].split()[0])
    assert peak_kib < 2 * 2**20  # All the scores would take 8 GiB.
