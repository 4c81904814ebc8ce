"""Finds the outputs in a file, whatever they are called. One that is missed would let a wrong one pass."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from jax_attn._tools import BadInput
from parity._src.dumps import conventions, names, pickles, values
from parity._src.dumps.dump import Dump
from parity._src.dumps.shapes import like_output, take

ROTARY = re.compile(r"(\b|_)(cos|sin|freqs|position_embeddings)(\b|_)")  # Often saved beside the inputs.
ALIKE = 0.5  # The cosine above which an array is another version of the output.


def readings(named: Mapping[str, object], overrides: Mapping[str, object]) -> dict[str, list[Dump]]:
    """The file's readings for each output, by name. If it has none, they are under `out` and lack one."""
    given, unknown = values.typed(named)
    given |= values.typed(overrides)[0]
    arrays = {name: array for name, value in unknown.items() if (array := _array(value)) is not None}
    backward = [name for name, array in arrays.items() if array.ndim and values.is_of_a_backward(name)]
    candidates = {name: array for name, array in arrays.items() if name not in backward}
    found = _outputs(given.get("out"), candidates, like_output(given).numel())
    if backward and not found and "out" not in given:
        raise BadInput(f"{backward[0]} is given and out is missing; {values.GRADIENTS_NEED}")
    ignored = {name: value for name, value in unknown.items() if name not in found}
    dumps = {"out": conventions.readings_of(given, ignored)} if "out" in given else {}
    for name in found:
        own = {key: x for key, x in given.items() if not (dumps and key == "lse")}  # It is the first one's.
        own |= {"out": values.converted("out", name, arrays[name]), "out_name": name}
        note = () if name == "output" else (f"{name} was taken as the output",)
        dumps[name] = [
            dataclasses.replace(dump, notes=(*note, *dump.notes))
            for dump in conventions.readings_of(own, ignored)
        ]
    if not dumps:
        dumps["out"] = conventions.readings_of({x: given[x] for x in given if x != "lse"}, ignored)
        _refuse_what_could_be_one(unknown, arrays, dumps["out"][0].call.out_shape, like_output(given))
        if "lse" in given:
            take(given, "out")
    return dumps


def _outputs(out: Tensor | None, arrays: dict[str, Tensor], size: int) -> list[str]:
    """Those that the name or the likeness gives away; failing that, the only array of the right size."""
    fitting = [name for name, array in arrays.items() if array.numel() == size and array.ndim]
    found = sorted(filter(names.suggests_output, fitting), key=lambda name: name != "output")
    if out is None and not found:
        if len(fitting) > 1:
            raise BadInput(f"any of {', '.join(fitting)} could be the output; name it out")
        return fitting
    first = arrays[found[0]] if out is None else out
    return found + [name for name in fitting if name not in found and _alike(arrays[name], first)]


def _alike(a: Tensor, b: Tensor) -> bool:
    a, b = (x.flatten().float().nan_to_num(0, 0, 0) for x in (a, b))
    return len(a) == len(b) and bool(torch.cosine_similarity(a, b, dim=0).abs() > ALIKE)


def _refuse_what_could_be_one(
    unknown: Mapping[str, object], arrays: dict[str, Tensor], packed: tuple[int, ...], q: Tensor
) -> None:
    advice = "name the output out, or leave this out to judge jax_attn on the inputs"
    for name, value in unknown.items():
        if isinstance(value, pickles.Unread) and value.has_data:
            raise BadInput(f"{name} could hold the output, and is {value}; {advice}")
        if name in arrays and arrays[name].numel() > 1:
            array, row = arrays[name], packed[1] * packed[2]
            sized = array.is_floating_point() and (array.ndim > 1 or array.numel() % row == 0)
            if names.suggests_output(name) or (sized and not ROTARY.search(name.lower())):
                shapes = f"its shape {list(array.shape)} does not fit q's {list(q.shape)}"
                raise BadInput(f"{name} could be the output, but {shapes}; {advice}")
        elif isinstance(value, np.ndarray) and value.size == q.numel():
            raise BadInput(f"{name} could be the output, but its dtype is {value.dtype}; {advice}")


def _array(value: object) -> Tensor | None:
    with contextlib.suppress(*values.NOT_CONVERTIBLE):
        return values.tensor(value)
    return None
