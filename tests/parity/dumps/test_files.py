"""The files that `check` reads and refuses."""

import argparse
import collections
import dataclasses
import gzip
import os
import pickle
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from parity._src import bridge, calls, rule
from parity._src.cases import options
from parity._src.dumps import files
from parity._src.dumps.dump import Dump
from tests.parity import ports
from tests.parity.saving import refusal, saved, with_output


@pytest.mark.parametrize("name", ["call.safetensors", "call.npz", "call.pt"])
def test_each_format_carries_tensors_and_options(verdict, name):
    case = dataclasses.replace(ports.PREFILL, window_size=(15, 3), causal=False, scale=0.3, softcap=4.0)
    assert verdict(with_output(case), name=name)["passed"]
    assert verdict(with_output(case, mistake="window wide"), name=name)["cause"] == "window"


@pytest.mark.parametrize(
    "case",
    options.cases("interpreter")[-options.COMBINATIONS - options.MASK_COMBINATIONS :],
    ids=lambda case: case.name,
)
def test_every_option_survives_a_file(command, tmp_path, case):
    call = rule.call_of(case, case.inputs())
    expected = rule.expect_call(call)
    for number, stored in enumerate((call, calls.compacted(call))):
        dump = Dump(stored, expected.out.to(call.out_dtype), expected.lse.float())
        files.write(tmp_path / f"{number}.safetensors", dump)
    status, out, err = command("check", tmp_path)
    assert (status, out.splitlines()[-1]) == (0, "2 passed, 0 mismatched"), err


@pytest.mark.parametrize("name", ["call.safetensors", "call.npz", "call.pt"])
@pytest.mark.parametrize("kept", [0, 0.01, 0.99])
def test_a_truncated_file_is_refused(command, tmp_path, name, kept):
    path = saved(tmp_path / name, with_output())
    os.truncate(path, int(path.stat().st_size * kept))
    assert "truncated" in refusal(command, path)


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


SCALED = dataclasses.replace(ports.PREFILL, scale=0.3, window_size=(15, 0))


def with_numpy_objects():
    named = with_output(SCALED)
    return named | {
        "scale": np.float64(0.3),
        "causal": np.True_,
        "window_size": (np.int64(15), np.int32(0)),
        "kv_lens": named["kv_lens"].numpy().astype(">i8"),
        "page_table": np.asfortranarray(named["page_table"].numpy()),
        "v_cache": np.asarray(bridge.to_jax(named["v_cache"])),
        "k_cache": bridge.to_jax(named["k_cache"]),
        "q": torch.nn.Parameter(named["q"]),
        "lse": torch.stack([named["lse"].T] * 2)[1].T,
        "dtype": torch.bfloat16,
        "out_dtype": jnp.dtype("bfloat16"),
        "device": torch.device("cuda", 1),
        "args": argparse.Namespace(seed=3, path=Path("x")),
        "shape": named["q"].shape,
    }


WRITERS = {
    "zip": lambda x, path, protocol: torch.save(x, path, pickle_protocol=protocol),
    "legacy": lambda x, path, protocol: torch.save(
        x, path, pickle_protocol=protocol, _use_new_zipfile_serialization=False
    ),
    "pickle": lambda x, path, protocol: path.write_bytes(pickle.dumps(x, protocol)),
}


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("writer", WRITERS)
def test_any_protocol_is_read_with_numpys_and_jaxs_objects(command, tmp_path, writer, protocol):
    named, path = with_numpy_objects(), tmp_path / "call.pt"
    WRITERS[writer](collections.OrderedDict(named), path, protocol)
    read = files.read(path)
    assert torch.equal(read["lse"], named["lse"]) and read["scale"] == 0.3
    status, out, err = command("check", path)
    assert (status, out.splitlines()[1:]) == (0, ["  note:  ignored: device, args, shape"]), err


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("writer", WRITERS)
def test_an_object_beside_the_call_is_passed_over_and_never_made(command, tmp_path, writer, protocol):
    WRITERS[writer](with_output() | {"hook": MakesFolder(tmp_path / "ran")}, tmp_path / "call.pt", protocol)
    assert command("check", tmp_path / "call.pt")[0] == 0 and not (tmp_path / "ran").exists()


def test_every_dtype_of_a_pt_file_keeps_its_bits(tmp_path):
    names = "bfloat16 float16 float32 float64 float8_e4m3fn float8_e5m2 bool uint8 int8 int16 int32 int64"
    tensors = {
        name: torch.arange(12.0).reshape(3, 4).to(getattr(torch, name))[1:, ::2] for name in names.split()
    }
    torch.save(tensors | {"empty": torch.zeros(0, 3)}, tmp_path / "all.pt")
    read = files.read(tmp_path / "all.pt")
    assert all(rule.same_bits(read[name], x) for name, x in tensors.items()) and read["empty"].shape == (0, 3)


def test_an_npz_may_hold_none_and_a_dict_of_options(verdict):
    named = with_output(SCALED)
    options = {name: named.pop(name) for name in ("scale", "window_size")} | {"sinks": None}
    assert verdict(named | {"options": options, "softcap": np.array(None)}, name="call.npz")["passed"]


@pytest.mark.parametrize("name", ["call.safetensors", "call.npz", "call.pt"])
def test_a_file_is_read_by_what_it_holds(command, tmp_path, name):
    path = saved(tmp_path / name, with_output())
    for other in ("other.bin", "other.PT", "other.npz"):
        assert command("check", path := path.rename(tmp_path / other))[0] == 0


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda path: path.write_bytes(gzip.compress(b"x")), "gzip"),
        (lambda path: torch.save((torch.ones(2), torch.ones(2)), path), "a tuple; save a dict"),
        (
            lambda path: torch.jit.save(torch.jit.trace(torch.nn.Identity(), torch.ones(1)), path),
            "TorchScript",
        ),
        (lambda path: torch.save(with_output() | {"q": torch.eye(2).to_sparse()}, path), "q is not a plain"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_intact_file_of_another_kind_is_not_called_damaged(command, tmp_path, write, cause):
    write(tmp_path / "call.pt")
    said = refusal(command, tmp_path / "call.pt")
    assert cause in said and "truncated" not in said


def test_options_in_one_json_text_are_read_or_refused(verdict, command, tmp_path):
    named = with_output(SCALED) | {"scale": None, "window_size": None}
    assert verdict(named | {"options": ' {"Scale": 3e-1,\r\n"window_size": [15.0, 0.0]}'})["passed"]
    broken = named | {"options": '{"scale": 0.3, "causal": true,}'}
    assert "options is neither" in refusal(command, saved(tmp_path / "x.safetensors", broken))
