"""`attn-parity check`: the files that it reads, and what it says."""

import dataclasses
import json
import math
import os
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from parity._src import calls, rule
from parity._src.cases import options
from parity._src.dumps import files
from parity._src.dumps.dump import Dump
from tests.parity import ports


def saved(path, named):
    named = {name: value for name, value in named.items() if value is not None}
    tensors = {name: x.contiguous().clone() for name, x in named.items() if isinstance(x, torch.Tensor)}
    if path.suffix == ".safetensors":
        metadata = {name: str(value) for name, value in named.items() if name not in tensors}
        safetensors.torch.save_file(tensors, path, metadata)
    elif path.suffix == ".npz":
        arrays = {
            name: x.float().numpy().astype(ml_dtypes.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()
            for name, x in tensors.items()
        }
        np.savez(path, **named | arrays)
    else:
        torch.save(named | tensors, path)
    return path


def with_output(case=ports.PREFILL, **keywords):
    named = ports.arguments(case)
    out, lse = ports.attend(**named, **keywords)
    return named | {"out": out, "lse": lse}


@pytest.fixture
def verdict(command, tmp_path):
    def run(named, *flags, name="call.safetensors"):
        status, out, err = command("check", saved(tmp_path / name, named), "--json", *flags)
        assert out, err
        record = json.loads(out, parse_constant=pytest.fail)
        assert status == (not record["passed"])
        return record

    return run


@pytest.mark.parametrize("name", ["call.safetensors", "call.npz", "call.pt"])
def test_each_format_carries_tensors_and_options(verdict, name):
    case = dataclasses.replace(ports.PREFILL, window_size=(15, 3), causal=False, scale=0.3, softcap=4.0)
    assert verdict(with_output(case), name=name)["passed"]
    assert verdict(with_output(case, mistake="window wide"), name=name)["cause"] == "window"


def test_flags_override_the_file(verdict):
    case = dataclasses.replace(ports.PREFILL, window_size=(15, 3), causal=False, scale=0.3)
    named = with_output(case) | {"window_size": None, "causal": True, "scale": None, "sm_scale": 1.0}
    assert verdict(named, "--window_size=15,3", "--nocausal", "--scale=0.3")["passed"]
    assert not verdict(named, "--window_size=15,3", "--scale=0.3")["passed"]


@pytest.mark.parametrize(
    "case", options.cases("interpreter")[-options.COMBINATIONS :], ids=lambda case: case.name
)
def test_every_option_survives_a_file(command, tmp_path, case):
    call = rule.call_of(case, case.inputs())
    expected = rule.expect_call(call)
    for number, stored in enumerate((call, calls.compacted(call))):
        dump = Dump(stored, expected.out.to(call.out_dtype), expected.lse.float())
        files.write(tmp_path / f"{number}.safetensors", dump)
    status, out, err = command("check", tmp_path)
    assert (status, out.splitlines()[-1]) == (0, "2 passed, 0 mismatched"), err


def test_widened_arrays_are_pointed_out_and_can_be_declared(verdict):
    named = with_output()
    named |= {name: named[name].float() for name in ("q", "k_cache", "v_cache", "out")}
    assert "dtype=bfloat16" in verdict(named)["notes"][-1]
    assert verdict(named, "--dtype=bfloat16")["passed"]


def dense(q_len=5, kv_len=12, q_heads=4):
    """In SDPA's order, with the bottom-right causal output and its LSE."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(2, *shape, 16, generator=generator) for shape in ((q_heads, q_len), *[(2, kv_len)] * 2)
    )
    mask = torch.ones(q_len, kv_len, dtype=torch.bool).tril(kv_len - q_len)
    scores = (q @ k.repeat_interleave(q_heads // 2, 1).mT / 4).masked_fill(~mask, -math.inf)
    return q, k, v, F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True), scores.logsumexp(-1)


def in_other_conventions():
    *heads_first, lse = dense()
    q, k, v, out = (x.transpose(1, 2) for x in heads_first)
    flash = {"q": q, "out": out, "softmax_lse": lse, "causal": True}
    packed = {"q": q.flatten(0, 1), "out": out.flatten(0, 1)}
    varlen = packed | {"cu_seqlens_q": torch.tensor([0, 5, 10]), "cu_seqlens_k": torch.tensor([0, 12, 24])}
    varlen |= {"causal": True, "softmax_lse": lse.transpose(0, 1).flatten(1)}
    pools = [F.pad(x, (0, 0, 0, 0, 0, 3)).reshape(6, 5, 2, 16).flip(0) for x in (k, v)]
    table = torch.arange(6).flip(0).reshape(2, 3)
    flashinfer = packed | {"qo_indptr": torch.tensor([0, 5, 10]), "kv_indptr": torch.tensor([0, 3, 6])}
    flashinfer |= {"kv_indices": table.flatten(), "lse": lse.transpose(1, 2).flatten(0, 1) / math.log(2)}
    flashinfer |= {"kv_last_page_len": torch.tensor([2, 2, 0]), "sm_scale": 0.25}
    padded = [F.pad(x, (0, 0, 0, 0, 3, 2)).flip(0) for x in (k, v)]
    erased = [F.pad(x[:, :7], (0, 0, 0, 0, 0, 9)) for x in (k, v)]
    square = dict(zip(("q", "k", "v", "out"), dense(6, 6, 2), strict=False))
    return {
        "dense": {"q": q, "k": k, "v": v, "out": out, "lse": lse},
        "dense, heads first": dict(zip(("query", "key", "value", "output"), heads_first, strict=True)),
        "dense, either order fits the shapes": square,
        "dense, one sequence": {"q": q[0], "k": k[0], "v": v[0], "out": out[0]},
        "flash paged": flash
        | {"k_cache": pools[0], "v_cache": pools[1], "block_table": table, "cache_seqlens": 12},
        "flash append": flash
        | {"k_cache": erased[0], "v_cache": erased[1], "k": k[:, 7:], "v": v[:, 7:], "cache_seqlens": 7},
        "flash left padding": flash
        | {"k_cache": padded[0], "v_cache": padded[1], "cache_seqlens": torch.tensor([15, 15])}
        | {"cache_leftpad": torch.tensor([3, 3]), "cache_batch_idx": torch.tensor([1, 0])},
        "flash varlen": varlen | {"k": k.flatten(0, 1), "v": v.flatten(0, 1)},
        "flash varlen paged": varlen | {"k": pools[0], "v": pools[1], "block_table": table},
        "flashinfer": flashinfer | {"k_cache": pools[0], "v_cache": pools[1]},
        "flashinfer pair": flashinfer | {"paged_kv_cache": tuple(pools), "pos_encoding_mode": "NONE"},
        "flash decode, no token axis": {"q": q[:, -1], "out": out[:, -1], "cache_seqlens": 12}
        | {"k_cache": pools[0], "v_cache": pools[1], "block_table": table},
        "flashinfer fused HND": flashinfer
        | {"paged_kv_cache": torch.stack(pools, 1).transpose(2, 3), "kv_layout": "HND"},
    }


@pytest.mark.parametrize("convention", list(in_other_conventions()))
def test_other_conventions_are_understood(verdict, convention):
    named = in_other_conventions()[convention]
    name = "call.pt" if convention == "flashinfer pair" else "call.safetensors"
    assert verdict(named, name=name)["passed"]
    assert verdict(named, "--scale=0.4", name=name)["cause"] == "scale"


def test_without_an_output_ours_and_the_peers_are_judged(verdict):
    record = verdict(ports.arguments(dataclasses.replace(ports.DECODE, dtype="float32")))
    assert {name: x["passed"] for name, x in record["implementations"].items()} == {"xla": True, "sdpa": True}
    assert "float32" in record["skipped"]["interpret"]


def test_without_an_output_the_options_reach_ours(verdict):
    case = dataclasses.replace(ports.PREFILL, layout="NH2D", layers=2, sinks=True, out_dtype="float32")
    record = verdict(ports.arguments(case), "--implementation=xla")
    assert record["passed"] and list(record["implementations"]) == ["xla"]


def test_a_folder_names_its_first_mismatch_and_the_report_keeps_text_as_text(command, tmp_path):
    for step in (2, 9, 10):
        named = with_output(mistake="short" if step > 2 else None) | {"step": step, "layer": 1, "<i>": 0}
        saved(tmp_path / f"<b>{step}.pt", named)
    status, out, _ = command("check", tmp_path, f"--out={tmp_path}/report")
    assert status == 1 and out.endswith("9.pt (step 9, layer 1); cause: length\n")
    page = (tmp_path / "report/report.html").read_text()
    assert page.count("<img") == 4 and "&lt;b&gt;9" in page and "<b>" not in page and "<i>" not in page


def refusal(command, *arguments):
    status, out, err = command("check", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1), err
    return err


@pytest.mark.parametrize("name", ["call.safetensors", "call.npz", "call.pt"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.99])
def test_a_truncated_file_is_refused(command, tmp_path, name, kept):
    path = saved(tmp_path / name, with_output())
    os.truncate(path, int(path.stat().st_size * kept))
    assert "truncated" in refusal(command, path)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        *(
            (name, lambda x: None, f"{name} is missing")
            for name in ("q", "k_cache", "v_cache", "page_table", "kv_lens")
        ),
        *(
            (name, lambda x: x[1:], f"{name} has shape")
            for name in ("out", "lse", "v_cache", "page_table", "cu_q_lens")
        ),
        ("q", lambda x: x[0], "q has shape [6, 32]"),
        ("q", lambda x: x.int(), "q is int32"),
        ("q", lambda x: x * math.nan, "NaN or Inf in q"),
        ("k_cache", lambda x: x[..., :8], "k_cache has shape"),
        ("cu_q_lens", lambda x: None, "give cu_q_lens"),
        ("cu_q_lens", lambda x: x + 1, "must start at 0"),
        ("kv_lens", lambda x: x.float(), "integers"),
        ("kv_lens", lambda x: x * 10, "kv_lens[0] is 700"),
        ("page_table", lambda x: x * 0 + 10, "sequence 0 page 10"),
        ("window_size", lambda x: 15, "such as 15,0"),
        ("sinks", lambda x: torch.ones(5), "sinks has shape [5] and needs [6]"),
        ("rotary_cos", lambda x: torch.ones(5), "rotary_cos is not supported"),
        ("pos_encoding_mode", lambda x: "ROPE_LLAMA", "pos_encoding_mode is not supported"),
        ("block_table", lambda x: torch.ones(5).int(), "given twice"),
        ("format_version", lambda x: 2, "format_version is 2"),
    ],
)
def test_a_bad_argument_is_named(command, tmp_path, name, change, cause):
    named = with_output()
    assert cause in refusal(command, saved(tmp_path / "call.pt", named | {name: change(named.get(name))}))


def test_sizes_past_the_limits_are_refused_before_they_are_read(command, tmp_path, monkeypatch):
    with (tmp_path / "sparse.safetensors").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    assert "limit of 8 GiB" in refusal(command, file.name)
    torch.save({"q": torch.zeros(1).expand(2**20, 2**10, 2**10)}, tmp_path / "strided.pt")
    assert "limit of 8 GiB" in refusal(command, tmp_path / "strided.pt")
    long = {"q": torch.zeros(1, 1, 1), "k": torch.zeros(2**20 + 1, 1, 1), "v": torch.zeros(2**20 + 1, 1, 1)}
    assert "keys in a sequence, past the limit" in refusal(command, saved(tmp_path / "long.npz", long))
    monkeypatch.setattr(files, "MAX_BYTES", 10**5)
    with zipfile.ZipFile(tmp_path / "packed.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("q.npy", bytes(10**6))
    assert "past the limit" in refusal(command, archive.filename)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    ("name", "cause"), [("call.pt", "never unpickled"), ("call.npz", "not a plain array")]
)
def test_nothing_is_unpickled(command, tmp_path, name, cause):
    assert cause in refusal(command, saved(tmp_path / name, {"q": MakesFolder(tmp_path / "ran")}))
    assert not (tmp_path / "ran").exists()


def test_bad_paths_and_flags_are_refused(command, tmp_path):
    assert "needs a file" in refusal(command)
    assert "holds no" in refusal(command, tmp_path)
    assert "no such file" in refusal(command, tmp_path / "absent.pt")
    path = saved(tmp_path / "call.pt", with_output())
    assert "finite number" in refusal(command, path, "--scale=big")
    assert "does not apply" in refusal(command, path, "--seed=1")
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
