"""Prints the counts of a launch."""

import collections
import math


def show(launch, profile, top):
    """`profile` is "line", "opcode" or None, and `top` the length of each list."""
    blocks, threads = math.prod(launch.grid), math.prod(launch.block)
    print(f"  {launch.name}: {blocks} blocks of {threads}, {launch.instructions:,} warp instructions")
    for name, read, written in zip(launch.arguments, launch.bytes_read, launch.bytes_written, strict=True):
        if read or written:
            print(f"    {read:>12,} bytes read {written:>12,} written  {name}")
    for name, count in getattr(launch, f"by_{profile}").most_common(top) if profile else ():
        print(f"    {count:>12,} {count / launch.instructions:6.1%}  {name}")
    if launch.meter:
        _print_meter(launch.meter, profile or "opcode", top)


def _print_meter(reading, field, top):
    total, parts = reading.total, reading.by(field)

    def worst(excess, describe):
        for name in sorted(parts, key=lambda name: excess(parts[name]), reverse=True)[:top]:
            if any(excess(parts[name])):
                print(f"      {describe(parts[name])}  {name}")

    print(f"    pipes: {total.issue:,} issued, {total.special:,} special, {total.tensor:,} tensor FLOPs")
    print(f"    an SM: {reading.blocks_an_sm} blocks fit, with {reading.bytes_in_flight:,} bytes in flight")
    print(f"    shared memory: {total.wavefronts:,} wavefronts for an ideal {total.ideal_wavefronts:,}")
    worst(
        lambda each: (each.conflicts, each.wavefronts),
        lambda each: f"{each.wavefronts:>10,} for {each.ideal_wavefronts:<10,}",
    )
    print(f"    global memory: {total.bytes_moved:,} bytes of sectors for {total.bytes_used:,} used")
    worst(
        lambda each: (each.bytes_wasted, each.sectors),
        lambda each: f"{each.bytes_moved:>10,} for {each.bytes_used:<10,}",
    )
    chain = [getattr(load, field) if load else "a release" for load in reading.chain]
    print(f"    the longest chain of trips to global memory: {len(chain)}")
    for name, trips in list(collections.Counter(chain).items())[:top]:
        print(f"      {trips:>10,}  {name}")
