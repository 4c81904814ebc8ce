"""Fits the constants to FlashAttention-3's published times, with FlashAttention-4's counts in its place.

FlashAttention-4's kernel for Hopper follows version 3's, which no package offers as PTX. It does not split
keys, so the rows on which version 3 would are left out. No kernel of ours takes part.
"""

import dataclasses

import numpy as np

from bench._src.suites import published
from bench._src.suites.suite import uniform
from jax_attn._tools import BadInput
from tests.model import outside, timing
from tests.model.timing import Constants

TABLES = tuple(
    f"h100_sxm_{server}_{work}_attention.csv.gz"
    for server in ("vllm_0.24.0", "sglang_0.5.14")
    for work in ("generation", "context")
)
# Each is a batch and a length.
_DECODE = ((1, 16), (4, 128), (16, 128), (16, 512), (16, 1024), (16, 8192), (32, 256), (32, 2048))
_DECODE += ((64, 16), (64, 512), (64, 4096), (128, 128), (128, 2048), (256, 16), (256, 512), (256, 1024))
_PREFILL = ((1, 16), (1, 128), (1, 256), (1, 512), (1, 1024), (1, 2048), (1, 4096), (1, 8192), (1, 16384))
_PREFILL += ((2, 4096), (4, 128), (4, 512), (4, 1024), (4, 2048), (16, 128), (16, 512))
_START = Constants(3, 0.6, 3000, 1.6, 3, 4)


def rows():
    """The cases to fit on, and those to judge by: every other one, and all with other heads."""

    def cases(**heads):
        decode = [uniform(batch, 1, length, append=True, **heads) for batch, length in _DECODE]
        return decode + [uniform(batch, n, n, append=True, **heads) for batch, n in _PREFILL]

    usual = cases()
    return usual[::2], usual[1::2] + cases(q_heads=40, kv_heads=8)[1::3]


def published_us(folder, cases):
    """For each case, the shorter of the two servers' times."""
    times = {dataclasses.replace(case, name=""): [] for case in cases}
    for name in TABLES:
        for row in published.read(published=folder / name).cases:
            times.get(dataclasses.replace(row, name="", published=None), []).append(row.published.latency_us)
    for case, found in times.items():
        if not found:
            raise BadInput(f"no table in {folder} has a row for {case.outline}")
    return [min(found) for found in times.values()]


def observe(folder):
    """The rows to fit on and those left out, each as its case, its launches and its published time."""
    fitted, left_out = rows()
    cases = fitted + left_out
    times = published_us(folder, cases)
    seen = [(case, outside.launches(outside.FA4, case), us) for case, us in zip(cases, times, strict=True)]
    return seen[: len(fitted)], seen[len(fitted) :]


def ratios(observed, constants):
    """Of each modelled time to the published one."""
    return np.array([timing.of_outside_call(case, found, constants).us / us for case, found, us in observed])


def solve(observed):
    """The least squares of the ratios' logarithms, by Levenberg-Marquardt steps on the constants' own."""

    def errors(point):
        return np.log(ratios(observed, Constants(*np.exp(point))))

    point = np.log(dataclasses.astuple(_START))
    identity, damping = np.eye(len(point)), 0.1
    for _ in range(25):
        here = errors(point)
        slopes = np.stack([(errors(point + 0.01 * step) - here) / 0.01 for step in identity], axis=1)
        tried = point - np.linalg.solve(slopes.T @ slopes + damping * identity, slopes.T @ here)
        better = np.linalg.norm(errors(tried)) < np.linalg.norm(here)
        point, damping = (tried, damping / 3) if better else (point, damping * 4)
    return Constants(*(float(f"{value:.3g}") for value in np.exp(point)))
