"""Every (query, key) tile is covered exactly once, and no SM gets much more than its share."""

import collections
import itertools

import numpy as np
import pytest

from jax_attn._src.core.mask import Mask
from jax_attn._src.scheduler.stream_k import UNSPLIT
from tests.jax_attn.kernels import walks
from tests.jax_attn.kernels.walks import Setting


def assert_covers(walk, setting, q_lens, kv_lens, total_q):
    # Each row's visible keys, straight from the definition. Padding rows see none.
    left, right = (10**9 if side is None else side for side in (setting.mask.left, setting.mask.right))
    seen = [
        range(max(kv_len - n + i - left, 0), min(kv_len - n + i + right + 1, kv_len))
        for n, kv_len in zip(q_lens, kv_lens, strict=True)
        for i in range(n)
    ]
    seen += [range(0)] * (total_q - len(seen))

    work_tiles = collections.defaultdict(list)
    for split in walk.splits:
        work_tiles[split.rows, split.head].append(split)
    written = sorted((row, head) for rows, head in work_tiles for row in rows)
    assert written == list(itertools.product(range(total_q), range(setting.kv_heads)))

    opened = {}
    for (rows, _), splits in work_tiles.items():
        keys = [seen[row] for row in rows if seen[row]]
        needed = range(keys[0][0] // walk.block_kv, keys[-1][-1] // walk.block_kv + 1) if keys else []
        assert [tile for split in splits for tile in split.tiles] == list(needed)
        if [split.partial for split in splits] != [UNSPLIT]:  # These are the partials that the merge reads.
            opener = splits[0].block
            partials = [2 * (opener + part) + (part == 0) for part in range(len(splits))]
            assert [split.partial for split in splits] == partials
            opened[opener] = len(splits)
    assert {
        block: split_counts for block, split_counts in enumerate(walk.split_counts) if split_counts
    } == opened


def assert_balanced(walk):
    loads = walk.costs_by_sm(132) / walk.tile_cost
    assert loads.max() <= 1.1 * loads.mean() + 8


@pytest.mark.parametrize(
    "setting",
    [
        Setting(),
        Setting(kv_heads=1, group=128, capacity=4096, num_sms=5),
        Setting(kv_heads=3, group=5, mask=Mask(1500, 0), capacity=8192, num_sms=17),
        Setting(kv_heads=2, group=1, mask=Mask(None, None), capacity=1024, num_sms=114),
        Setting(kv_heads=4, group=7, mask=Mask(700, 90), capacity=2048, num_splits=3),
        Setting(kv_heads=2, capacity=4096, num_splits=1),
        Setting(kv_heads=8, capacity=8192, num_splits=50),  # more than prefill has blocks for
    ],
    ids=["long", "few-sms", "window", "short-table", "three-splits", "one-split", "many-splits"],
)
def test_random_batches_are_covered_exactly_once(setting):
    rng = np.random.default_rng(0)
    for _ in range(40):
        kv_lens = (
            rng.integers(0, setting.capacity + 1, 7) >> rng.integers(0, rng.integers(1, 12), 7)
        ).tolist()
        q_lens = (rng.integers(0, 43, 7) >> rng.integers(0, 5, 7)).tolist()
        assert_covers(walks.prefill(setting, q_lens, kv_lens, 300), setting, q_lens, kv_lens, 300)


@pytest.mark.full
@pytest.mark.parametrize("kv_heads", [1, 8, 40])
@pytest.mark.parametrize("short", [1, 100, 1000])
def test_one_long_sequence_among_200_short_ones(kv_heads, short):
    setting, q_lens, kv_lens = Setting(kv_heads), [1] * 201, [short] * 77 + [100_000] + [short] * 123
    walk = walks.prefill(setting, q_lens, kv_lens, 201)
    assert_covers(walk, setting, q_lens, kv_lens, 201)
    assert_balanced(walk)


# The median and the 99th percentile of the prompts in Azure's and Mooncake's conversation traces.
@pytest.mark.parametrize(("median", "tail"), [(1020, 4142), (6909, 85400)], ids=["azure", "mooncake"])
def test_batches_like_a_trace_are_balanced(median, tail):
    rng, setting = np.random.default_rng(median), Setting()
    busiest = []
    for _ in range(30):
        lengths = (
            rng.lognormal(np.log(median), np.log(tail / median) / 2.326, 128).clip(1, 130_000).astype(int)
        )
        live = np.arange(128) < rng.integers(1, 129)
        kv_lens, q_lens = lengths * live, live.astype(int)
        q_lens[0] = min(kv_lens[0], rng.integers(1, 1921))  # One chunk of a prompt beside the decodes.
        walk = walks.prefill(setting, q_lens, kv_lens, 2048)
        assert_balanced(walk)
        busiest.append(walk.costs_by_sm(132).max() / walk.costs_by_sm(132).mean())
    assert np.median(busiest) <= 1.08


@pytest.mark.parametrize("tokens", [2048, 16384])
def test_a_causal_prompt_is_scheduled_whole_and_longest_first(tokens):
    walk = walks.prefill(Setting(capacity=tokens), [tokens], [tokens], tokens)
    assert_balanced(walk)
    assert not walk.split_counts.any()
    for _, splits in itertools.groupby(walk.splits, lambda split: split.block):
        widths = [len(split.tiles) for split in splits]
        assert widths == sorted(widths, reverse=True)


def test_a_few_queries_on_a_long_prefix_occupy_every_sm():
    assert walks.prefill(Setting(), [5], [67_584], 5).tiles_by_sm(132).min() > 0


@pytest.mark.parametrize("num_splits", [1, 2, 16])
def test_num_splits_gives_equal_sequences_that_many_splits(num_splits):
    setting = Setting(capacity=4096, num_splits=num_splits)
    walk = walks.prefill(setting, [4] * 3, [2048] * 3, 12)
    keys = [len(split.tiles) * walk.block_kv for split in walk.splits]
    assert keys == [2048 // num_splits] * (24 * num_splits)
