"""An output is judged or refused, whatever its name."""

import array
import json
import types

import pytest
import torch

from parity._src.dumps import outputs
from tests.parity import ports
from tests.parity.saving import refusal, saved

INPUTS = ports.arguments(ports.PREFILL)
RIGHT, WRONG = (ports.attend(**INPUTS, mistake=mistake)[0] for mistake in (None, "top-left"))


@pytest.mark.parametrize(
    "name", ["attn_output", "o", "OUT", "output", "refOut", "banana", "block_size", "values"]
)
def test_an_output_of_any_name_is_judged(verdict, name):
    assert verdict(INPUTS | {name: RIGHT})["passed"]
    assert verdict(INPUTS | {name: WRONG})["cause"] == "causal_alignment"


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x.flatten(1),
        lambda x: x[None],
        lambda x: x.transpose(0, 1),
        lambda x: x.flatten(),
        lambda x: (x, None),
        lambda x: {"first": [x, torch.ones(33, 6)]},
        lambda x: types.SimpleNamespace(value=x),
    ],
)
@pytest.mark.parametrize("name", ["attn_output", "banana", "out"])
def test_an_output_in_another_shape_or_inside_something_is_judged(verdict, stored, name):
    assert verdict(INPUTS | {name: stored(RIGHT)}, name="call.pt")["passed"]
    assert verdict(INPUTS | {name: stored(WRONG)}, name="call.pt")["cause"] == "causal_alignment"


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        ({"a": RIGHT, "b": WRONG}, "any of a, b could be the output"),
        ({"a": WRONG[-1]}, "a could be the output, but its shape [6, 32]"),
        ({"a": WRONG[:, 0]}, "a could be the output, but its shape [33, 32]"),
        ({"result": WRONG[:, 0, :5]}, "result could be the output"),
        ({"a": WRONG.view(torch.int16)}, "a is int16"),
        ({"a": WRONG.reshape(32, 33, 6)}, "a has shape [32, 33, 6]"),
        ({"a": array.array("f", WRONG.flatten().tolist())}, "a could hold the output"),
    ],
)
def test_what_could_be_the_output_and_cannot_be_judged_is_refused(command, tmp_path, extra, cause):
    assert cause in refusal(command, saved(tmp_path / "call.pt", INPUTS | extra))


@pytest.mark.parametrize("extra", [{"out_jax": WRONG}, {"output": RIGHT * 0}, {"mine": RIGHT * 1.1}])
def test_a_right_output_does_not_hide_a_wrong_one(verdict, extra):
    record = verdict(INPUTS | {"out": RIGHT} | extra)
    assert {name: x["passed"] for name, x in record["outputs"].items()} == {
        "out": True,
        next(iter(extra)): False,
    }
    assert not record["passed"]


def test_another_array_of_that_size_is_not_accused(verdict):
    record = verdict(INPUTS | {"attn_output": RIGHT, "q_before_rope": INPUTS["q"], "grad_out": INPUTS["q"]})
    assert record["passed"] and sorted(record["ignored"]) == ["grad_out", "q_before_rope"]


def test_inputs_alone_have_no_output():
    extra = {"cos": torch.ones(33, 32), "position_ids": torch.arange(33)[None], "loss": torch.ones(3)}
    assert outputs.readings(INPUTS | extra, {})["out"][0].out is None


def test_diff_finds_the_output_too(command, tmp_path):
    a, b = saved(tmp_path / "a.pt", INPUTS | {"o": RIGHT}), saved(tmp_path / "b.pt", INPUTS | {"y": WRONG})
    assert json.loads(command("diff", a, b, "--json")[1])["differs"] == "attention"
