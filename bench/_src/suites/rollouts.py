"""Decode of many samples of one prompt, each case without `share_prefixes` and with it."""

import dataclasses

from bench._src.shape import Shape
from bench._src.suites.suite import Field, Suite, uniform

NAME, ONCE = "rollouts", "-once"
# Prompts, samples of each, a prompt's tokens and a sample's own. The goals name the first two.
SIZES = (
    (4, 16, 8192, 128),
    (64, 1, 8192, 128),
    (1, 16, 8192, 128),
    (8, 8, 1024, 1024),
    (16, 8, 2048, 256),
    (2, 64, 4096, 256),
    (1, 8, 32768, 512),
)


def suite(**model: Field) -> Suite:
    cases: list[Shape] = []
    for prompts, forks, shared, own in SIZES:
        name = f"{prompts}x{forks}-kv{shared}+{own}"
        plain = uniform(
            prompts * forks, 1, shared + own, name=name, forks=forks, shared_len=shared, append=True, **model
        )
        cases += plain, dataclasses.replace(plain, name=name + ONCE, share_prefixes=True)
    about = (
        f"Forks that share their prompt's pages: append, then attend. In {ONCE} cases, ours read those once."
    )
    return Suite(NAME, about, cases, tuple(case.name for case in cases))  # A sample keeps pairs together.
