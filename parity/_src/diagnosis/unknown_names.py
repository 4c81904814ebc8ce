"""Tries each name that was ignored as each option that its value could be."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Iterator, Mapping

import torch

from parity._src.calls import Arguments
from parity._src.diagnosis.judging import Claim
from parity._src.diagnosis.mistakes import Guesses
from parity._src.dumps import values
from torch_ref.reference import Call

MAX_NAMES = 32


def guesses(claim: Claim, unknown: Mapping[str, object]) -> Guesses:
    for name, value in list(unknown.items())[:MAX_NAMES]:
        options = []
        with contextlib.suppress(*values.NOT_CONVERTIBLE):
            options = list(_options(claim.call, name, values.tensor(value)))
        for option in options:
            ((known, reading),) = option.items()
            shown = "" if isinstance(reading, torch.Tensor) else f" {reading}"
            phrase = (
                f"{name} read as {known}{shown}. That name is unknown and was ignored, so call it {known}"
            )
            yield phrase, dataclasses.replace(claim, call=dataclasses.replace(claim.call, **option))


def _options(call: Call, name: str, array: torch.Tensor) -> Iterator[Arguments]:
    """Flags and small integers are common, and would stand in for a real mistake by chance."""
    whole, count = not array.is_floating_point(), array.numel()
    if array.dtype == torch.bool:
        if count == 1 and re.search("causal|mask|direction|decoder|regress", name.lower()):
            yield {"causal": not call.causal}
        return
    if count == 1 and 0 < (number := array.item()) < math.inf and not (whole and number == 1):
        if number == int(number):
            for side in (int(number) - 1, int(number)):
                yield {"window_size": (side, -1 if call.causal else side)}
            yield {"attention_chunk": int(number)}
        yield from ({"scale": scale} for scale in (float(number), number**-0.5, 1 / number))
        yield from ({option: float(number)} for option in ("softcap", "k_scale", "v_scale"))
    if whole and count == 2 and (array >= -1).all():
        yield {"window_size": tuple(array.flatten().tolist())}
    if whole and array.shape == call.kv_lens.shape and ((array >= 0) & (array <= call.kv_lens)).all():
        yield from ({option: array.int()} for option in ("kv_lens", "q_offsets"))
    if not whole and count == call.q.shape[1]:
        yield from ({option: array.flatten().float()} for option in ("sinks", "alibi_slopes"))
