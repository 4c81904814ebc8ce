"""A program that calls the page manager in any order: each step equals dense attention, or a call raised.

The pool is in NumPy. A slot holds the number of the path of tokens that wrote it, so a query gives dense
attention exactly if the slots that it sees hold the beginnings of its own path.
"""

import collections
import dataclasses
import random

import numpy as np
import pytest

from jax_attn._src.cache import allocator, copies, journal, tickets
from jax_attn.cache import LayerGroups, OutOfPages, PageAllocator, PagedKVCache, StepBuilder

SIZE, PAGES = 3, 10
BUILDER = StepBuilder(PAGES, batch_sizes=(4,), token_counts=(24,))


@pytest.fixture(autouse=True)
def copies_in_numpy(monkeypatch):
    def pages(cache, pairs):
        for source, target in pairs[pairs[:, 0] >= 0]:
            cache.k[0, target] = cache.k[0, source]
        return cache

    def slots(cache, pairs):
        sources, targets = pairs[pairs[:, 0] >= 0].T
        cache.k.flat[targets] = cache.k.flat[sources]
        return cache

    monkeypatch.setattr(copies, "pages", pages)
    monkeypatch.setattr(copies, "slots", slots)


@dataclasses.dataclass(eq=False)
class Dense:
    salt: int
    paths: list  # For each position, the salt and the tokens that lead to it; None until a step has run.


class Program:
    def __init__(self, seed, windows, seen):
        self.rng, self.windows, self.seen = random.Random(seed), windows, seen
        groups = LayerGroups(windows) if len(windows) > 1 else None
        self.allocator = PageAllocator(PAGES * len(windows), SIZE, groups)
        self.cache = PagedKVCache(np.zeros((1, self.allocator.num_pages, SIZE), np.int64), None)
        self.dense, self.steps, self.asked = {}, [], []

    def act(self):
        weights = {"add": 3, "free": 1, "serve": 8, "speculate": 3, "fork": 4, "publish": 4, "catch_up": 3}
        names = [*weights, "grow", "build", "run", "copy", "accept", "roll_back", "release_behind", "abort"]
        (name,) = self.rng.choices(names, [weights.get(name, 2) for name in names]) if self.dense else ["add"]
        try:
            getattr(self, name)(self.rng.choice([*self.dense] or [0]))
        except (ValueError, OutOfPages) as error:
            self.seen[name, type(error)] += 1

    def tokens(self, count):
        return [int(self.rng.random() < 0.15) for _ in range(count)]

    def missing(self, seq):
        return self.dense[seq].paths.count(None)

    def add(self, _):
        seq, prompt, salt = self.rng.randrange(4), self.tokens(8), self.rng.randrange(2)
        reused = self.allocator.add(seq, prompt, salt=salt)
        self.dense[seq] = Dense(salt, [(salt, *prompt[: end + 1]) for end in range(reused)])
        self.seen["reused"] += reused

    def free(self, seq):
        self.allocator.free(seq)
        del self.dense[seq]

    def fork(self, seq):
        self.allocator.fork(seq, child := self.rng.randrange(4))
        self.dense[child] = Dense(self.dense[seq].salt, self.dense[seq].paths[:])

    def publish(self, seq):
        self.allocator.publish(seq, self.tokens(9))

    def release_behind(self, seq):
        self.allocator.release_behind(seq)

    def roll_back(self, seq, count=None):
        self.allocator.roll_back(seq, count := self.rng.randrange(4) if count is None else count)
        del self.dense[seq].paths[len(self.dense[seq].paths) - count :]

    def abort(self, seq):
        self.roll_back(seq, self.missing(seq))

    def grow(self, seq, count=None):
        counts = {seq: count or self.rng.randint(1, 4)}
        counts |= {other: 1 for other in self.dense if other != seq and self.rng.random() < 0.3}
        self.keep_or_drop("copy_pages", self.allocator.grow_all(counts))
        for each, more in counts.items():
            self.dense[each].paths += [None] * more

    def accept(self, seq):
        paths = self.dense[seq].paths
        count = min(self.rng.choice([4, 4, 4, 2]), len(paths))
        nodes, leaf = paths[len(paths) - count :], self.rng.choice(paths[-2:] or [None])
        path = sorted(
            {own: node for node, own in enumerate(nodes) if own and leaf and own == leaf[: len(own)]}.values()
        )
        if self.rng.random() < 0.2:
            path = [node for node in range(count) if self.rng.random() < 0.5]
        self.keep_or_drop("copy_slots", self.allocator.accept(seq, count, path))
        paths[len(paths) - count :] = [nodes[node] for node in path]

    def keep_or_drop(self, method, asked):
        if asked and self.rng.random() < 0.7:
            self.asked.append((method, asked))

    def copy(self, _):
        """Early, late, out of order or again."""
        if self.asked:
            method, asked = self.rng.choice(self.asked[-3:])
            getattr(self.cache, method)(asked)
            self.seen[method] += 1

    def catch_up(self, _):
        self.cache.copy(self.allocator.pending_copies)

    def build(self, seq, tree=False):
        counts = {each: self.missing(each) for each in self.dense if self.rng.random() < 0.9}
        if self.rng.random() < 0.15:
            counts[seq] = self.rng.randint(1, 3)
        new = {each: self.tokens(count) for each, count in counts.items() if count}
        parents = {each: list(range(-1, len(own) - 1)) for each, own in new.items()}
        if tree and seq in new:
            parents[seq] = [self.rng.randint(-1, node - 1) for node in range(len(new[seq]))]
        step = (
            BUILDER.build_tree(self.allocator, new, parents) if tree else BUILDER.build(self.allocator, new)
        )
        self.steps.append((step, [(self.dense[each], new[each], parents[each]) for each in new]))

    def run(self, _, back=3):
        if not self.steps:
            return
        step, parts = self.rng.choice(self.steps[-back:])
        tables, pool, queries = step.page_table.reshape(len(self.windows), -1, PAGES), self.cache.k[0], []
        for row, (own, tokens, parents) in enumerate(parts):
            start, live = step.kv_lens[row] - len(tokens), own in self.dense.values()
            before = [(own.salt,), *own.paths[:start]]
            assert not live or (None not in before and len(own.paths) >= start + len(tokens))
            stems = {-1: (before[-1] or (), list(range(start)))}
            for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
                path, places = stems[node] = (*stems[parent][0], token), [*stems[parent][1], start + node]
                pool[tables[:, row, places[-1] // SIZE], places[-1] % SIZE] = [
                    hash((group, path)) for group in range(len(tables))
                ]
                if live:
                    own.paths[start + node] = path
                    queries.append((row, path, places))
        for row, path, places in queries:
            for group, window in enumerate(self.windows):
                for depth in range(0 if window is None else max(len(places) - 1 - window, 0), len(places)):
                    page, slot = tables[group, row, places[depth] // SIZE], places[depth] % SIZE
                    assert page >= 0 and pool[page, slot] == hash((group, path[: depth + 2]))
        self.seen["queries"] += len(queries)

    def serve(self, seq, count=None, tree=False):
        self.grow(seq, count)
        if self.rng.random() < 0.7:
            self.catch_up(seq)
        self.build(seq, tree)
        self.run(seq, back=1)

    def speculate(self, seq):
        self.serve(seq, 4, tree=True)
        if self.rng.random() < 0.8:
            self.accept(seq)


def drive(windows, seeds):
    seen = collections.Counter()
    for seed in seeds:
        program = Program(seed, windows, seen)
        for _ in range(120):
            program.act()
    return seen


@pytest.mark.parametrize("windows", [(None,), (2, None)], ids=str)
@pytest.mark.parametrize(
    "seeds", [range(250), pytest.param(range(250, 1500), marks=pytest.mark.full)], ids=str
)
def test_every_step_equals_dense_attention_or_a_call_raised(windows, seeds):
    seen = drive(windows, seeds)
    assert seen["queries"] > 30 * len(seeds) and seen["serve", OutOfPages]
    assert all(seen[event] for event in ("reused", "copy_pages", "copy_slots"))
    assert all(seen[name, ValueError] for name in ("fork", "accept", "build", "run", "copy"))


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (journal, "check", lambda *_: None),
        (journal.Entry, "pending", False),
        (journal.Journal, "cancel_unless", lambda self, _: self.pending.clear()),
        (tickets.Row, "check", lambda *_: None),
        (allocator.Held, "edits", property(lambda _: 0, lambda *_: None)),
        (allocator.Held, "agreeing", lambda _, start, tokens: len(tokens)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_guard_that_is_taken_out_is_missed(owner, name, fault, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError):
        drive((None,), range(600))
