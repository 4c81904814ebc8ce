"""Reads a call's cotangents and gradients, which are laid out as the arrays that they belong to."""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

from jax_attn._tools import BadInput
from parity._src.calls import Arguments
from parity._src.dumps.dump import Dump
from parity._src.dumps.shapes import like_output, require, take
from torch_ref.backward import Cotangents, Gradients

# The arrays that each may belong to. The first that the call has is the one.
OWNERS = {
    "dq": ("q",),
    "dk": ("k_cache", "kv_cache", "kv_pages", "k"),
    "dv": ("v_cache", "v"),
}


def added(dump: Dump, given: Arguments, read: Callable[[Arguments], Dump]) -> Dump:
    """`read` made `dump` of `given`. It reads the call again, with gradients in their arrays' places."""
    call, has = dump.call, given.keys() & Gradients._fields
    if has:
        take(given, "out")
    if given.keys() & {"k_new", "v_new"} or ("k" in given and given.keys() & set(OWNERS["dk"][:-1])):
        raise BadInput("a call that appends has no gradients; save the caches as they are after the append")
    if call.is_quantised and has & {"dk", "dv"}:
        raise BadInput("a pool of 8 bits has no gradient; leave out dk and dv")

    twin = {name: x for name, x in given.items() if name not in ("dtype", "lse")}
    like: Arguments = {"out": like_output(given), "lse": given.get("d_lse")} | given
    twin |= {"out": _like("d_out", given, like["out"]), "out_name": "d_out"}
    if "d_lse" in given:
        twin["lse"] = _like("d_lse", given, like["lse"])
    owners = {name: next((x for x in OWNERS[name] if x in given), None) for name in OWNERS}
    for name in sorted(has & OWNERS.keys()):
        if (owner := owners[name]) is None:
            raise BadInput(f"{name} is given, but V lies in K's array; give that array's gradient as dk")
        twin[owner] = _like(name, given, given[owner])
    if "dsinks" in has:
        require("dsinks", given["dsinks"], *take(given, "sinks").shape)

    read_twin = read(twin)
    d_out, d_lse, arrays = read_twin.out, read_twin.lse, read_twin.call
    assert d_out is not None
    if "d_lse" in given and d_lse is None:
        raise BadInput("d_lse is not supported here: flash-attn shifts the LSE under causal ALiBi")
    if d_lse is not None and "kv_indptr" in given:  # It was taken for a base-2 LSE, and scales the other way.
        d_lse = d_lse / math.log(2) ** 2
    if not all(x.isfinite().all() for x in (d_out, d_lse) if x is not None):
        raise BadInput("d_out or d_lse holds NaN or Inf, so the fault lies after this attention")
    gradients = Gradients(
        arrays.q if "dq" in has else None,
        arrays.k_cache if "dk" in has else None,
        arrays.v_cache if ("dv" if owners["dv"] else "dk") in has else None,
        given.get("dsinks"),
    )
    return dataclasses.replace(
        dump, cotangents=Cotangents(d_out, d_lse), gradients=gradients if has else None
    )


def _like(name: str, given: Arguments, array: Tensor) -> Tensor:
    """Axes of size 1 may differ."""
    if torch.squeeze(given[name]).shape != torch.squeeze(array).shape:
        raise BadInput(f"{name} has shape {list(given[name].shape)} and needs {list(array.shape)}")
    return given[name].reshape(array.shape)
