"""Turns the meter's rounds into a modelled time, and says what that time is spent on."""

import collections
import dataclasses
import heapq
import json
import math
import pathlib

import numpy as np

from bench._src import work
from jax_attn import _tools

# What an SM does in a cycle, by the cards' design. The meter counts FP8's FLOPs half.
TENSOR_FLOPS, SPECIAL, ISSUE, WAVEFRONTS, L2_TO_SM_BYTES = 4096, 0.5, 4, 1, 64
FITTED = pathlib.Path(__file__).with_name("constants.json")
LIMITS = ("trips", "one warp", "DRAM", "L2", "shared memory", "tensor", "special", "issue")


@dataclasses.dataclass(frozen=True)
class Card:
    """Its published sizes and peak rates."""

    name: str
    l2_bytes: int
    dram_gb_per_s: float
    tensor_clock_ghz: float  # at which its SMs give the published dense FLOP/s

    @property
    def sms(self):
        return _tools.CARDS[self.name].num_sms


H100 = Card("H100", 50 * 2**20, 3350, 1.83)  # The constants are fitted on this one alone.
CARDS = {card.name: card for card in (H100, Card("B200", 126 * 2**20, 7700, 1.86))}


@dataclasses.dataclass(frozen=True)
class Constants:
    launch_us: float
    trip_us: float
    dram_gb_per_s: float
    clock_ghz: float  # at which the pipes would give what they do in practice
    cycles_an_instruction: float  # of one warp
    overlap: float  # A phase takes this norm of its limits' times: 1 is their sum, and infinity the longest.

    @classmethod
    def fitted(cls, card=H100):
        """Another card is taken to reach the shares of its peak rates that an H100 does."""
        fit = cls(**json.loads(FITTED.read_text()))
        return dataclasses.replace(
            fit,
            dram_gb_per_s=fit.dram_gb_per_s * card.dram_gb_per_s / H100.dram_gb_per_s,
            clock_ghz=fit.clock_ghz * card.tensor_clock_ghz / H100.tensor_clock_ghz,
        )


@dataclasses.dataclass(frozen=True)
class Time:
    """Modelled, never measured."""

    name: str
    parts: dict[str, float]  # microseconds, by "launch" or one of LIMITS
    busy: float = 1  # The share of the SMs that have work, in the mean.

    @property
    def us(self):
        return sum(self.parts.values())


@dataclasses.dataclass(frozen=True)
class CallTime:
    launches: list[Time]

    @property
    def us(self):
        return sum(each.us for each in self.launches)

    @property
    def bottleneck(self):
        parts = sum((collections.Counter(each.parts) for each in self.launches), collections.Counter())
        ((name, us),) = parts.most_common(1)
        busy = max(self.launches, key=lambda each: each.us).busy
        idle = name not in ("launch", "trips", "DRAM") and busy < 0.8
        return f"{name} {us / self.us:.0%}" + (f" on {busy:.0%} of SMs" if idle else "")

    def share(self, name):
        return sum(each.us for each in self.launches if each.name == name) / self.us


def of_call(shape, launches, constants, card=H100):
    return CallTime([of_launch(each, dram_bytes(shape, card), constants, card) for each in launches])


def of_outside_call(shape, launches, constants, card=H100):
    """The outside kernels do not append, so a launch that only copies the new tokens stands in for that."""
    moved = 2 * sum(shape.q_lens) * shape.token_bytes
    parts = {"launch": constants.launch_us, "trips": constants.trip_us}
    append = Time("append", parts | {"DRAM": moved / constants.dram_gb_per_s / 1e3})
    return CallTime([append] * shape.append + of_call(shape, launches, constants, card).launches)


def dram_bytes(shape, card=H100):
    """L2 is warm, and serves every read of a sequence's keys but the first. It serves no other sequence."""
    once = work.useful(dataclasses.replace(shape, forks=1, append=False)).bytes
    return once if once > card.l2_bytes else 0


def of_launch(launch, dram_bytes, constants, card=H100):
    """A block that did not run takes the time of the nearest in the grid that did."""
    rounds, blocks, fit = phases(launch.meter), math.prod(launch.grid), launch.meter.blocks_an_sm
    rounds["tensor"] = rounds["tensor"] / _tensor_speed(launch.meter)
    numbers, starts = np.unique(rounds["block"], return_index=True)
    nearest = np.searchsorted((numbers[1:] + numbers[:-1]) / 2, np.arange(blocks))
    moved = np.add.reduceat(rounds["loaded"] + rounds["stored"], starts)[nearest].sum()
    from_dram, places = min(_share_of_tokens(launch), dram_bytes / max(1, moved)), card.sms * fit
    running = min(blocks, places)
    for _ in range(4):  # Blocks that end early leave their share of the card to the others.
        parts = np.add.reduceat(_phase_times(rounds, running, from_dram, constants, card), starts)[nearest]
        times = parts.sum(axis=1)
        span = _span(times, places)
        running = times.sum() / span
    deciding = parts[times.argmax()] if blocks <= places else parts.sum(axis=0)
    parts = dict(zip(LIMITS, (span * deciding / deciding.sum()).tolist(), strict=True))
    return Time(launch.name, {"launch": constants.launch_us} | parts, min(1, running / card.sms))


def _tensor_speed(reading):
    """Over that of `wgmma`, for the launch's mix of products. `tcgen05` has twice its rate."""
    products = [(each.opcode, each.counts.tensor) for each in reading.statements if each.counts.tensor]
    slow = sum(flops / (2 if opcode.startswith("tcgen05") else 1) for opcode, flops in products)
    return sum(flops for _, flops in products) / slow if products else 1


def _share_of_tokens(launch):
    """Of the launch's bytes. The rest are metadata and partial results, of 32 bits, which stay in L2."""
    sizes = np.add(launch.bytes_read, launch.bytes_written)
    return sizes[["32[" not in name for name in launch.arguments]].sum() / max(1, sizes.sum())


def phases(reading):
    """The rounds, with `trips`. From a block's first product to its last they overlap, and count as one."""
    rounds = reading.rounds
    block, index = rounds["block"], np.arange(len(rounds))
    waits = np.append(block[1:] == block[:-1], False)  # All but a block's last round do.
    products = np.flatnonzero(rounds["tensor"])
    edges = np.concatenate([[-1], block[products], [-1]])
    following = np.searchsorted(products, index)
    starts = np.flatnonzero((edges[following] != block) | (edges[following + 1] != block))
    sums = {name: np.add.reduceat(rounds[name], starts) for name in rounds.dtype.names}
    return sums | {"block": block[starts], "trips": np.add.reduceat(waits.astype(int), starts)}


def _phase_times(rounds, running, from_dram, constants, card):
    """Microseconds by phase and by limit, while so many blocks share the card."""
    moved, cycle = rounds["loaded"] + rounds["stored"], 1e-3 / constants.clock_ghz
    own_cycle = cycle * max(1, running / card.sms)
    alone = np.stack(
        [
            rounds["trips"] * constants.trip_us,
            rounds["serial"] * constants.cycles_an_instruction * cycle,
            moved * from_dram * running / constants.dram_gb_per_s / 1e3,
            moved / L2_TO_SM_BYTES * own_cycle,
            rounds["wavefronts"] / WAVEFRONTS * own_cycle,
            rounds["tensor"] / TENSOR_FLOPS * own_cycle,
            rounds["special"] / SPECIAL * own_cycle,
            rounds["issue"] / ISSUE * own_cycle,
        ],
        axis=1,
    )
    powers = alone**constants.overlap
    total = np.maximum(powers.sum(axis=1, keepdims=True), 1e-300)
    return total ** (1 / constants.overlap) * powers / total


def _span(times, places):
    """Each block starts, in the grid's order, as soon as there is a place."""
    ends = sorted(times[:places].tolist())
    for time in times[places:].tolist():
        heapq.heapreplace(ends, ends[0] + time)
    return max(ends)
