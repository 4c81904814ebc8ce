"""Every operation of the allocator, the builder and the cache, beside a list of tokens for each sequence.

A token's key and value follow from its layer, all the tokens before it, the salt, and the version of the
weights under which each was computed. So an output is wrong if any of those is crossed.
"""

import collections
import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import Phase, settings, stateful
from hypothesis import strategies as st

from jax_attn._src.cache import copies as copying
from jax_attn.cache import LayerGroups, OutOfPages, PageAllocator, PagedKVCache, StepBuilder

SIZE, ROWS, LONGEST, WIDTH = 2, 16, 16, 4
BUILDER = StepBuilder(LONGEST // SIZE, batch_sizes=(2,), token_counts=(ROWS,))
STEMS = [0, 1, 1, 0, 1, 0, 0, 1], [0, 1, 1, 1, 0, 0, 1, 0]  # Prompts overlap, so that pages are reused.
picks, tokens = st.integers(0, 3), st.lists(st.integers(0, 1), min_size=1, max_size=4)
live = stateful.precondition(lambda self: self.dense)
seen = collections.Counter()


@functools.cache
def qkv(identity):
    return np.random.default_rng(identity % 2**63).normal(size=(3, 4, WIDTH)).astype(np.float32)  # by layer


@jax.jit(static_argnames="window", donate_argnames="cache")
def model(cache, step, copies, q, k, v, window):
    options = {} if cache.groups else {"window_size": (window, 0)}

    def layer(cache, own):
        index, q, k, v = own
        out, cache = cache.attend(q, k, v, step, index, **options)
        again, cache = cache.attend(q, None, None, step, index, **options)
        return cache, jnp.stack([out, again])

    return jax.lax.scan(layer, cache.copy_pages(copies), (jnp.arange(4), q, k, v))


@dataclasses.dataclass
class Dense:
    salt: object
    tokens: list
    identities: list
    first_kept: dict  # by window: no earlier position is still held


class Rollouts(stateful.RuleBasedStateMachine):
    def __init__(self, windows):
        super().__init__()
        self.windows, self.groups = windows, LayerGroups(windows) if len(set(windows)) > 1 else None
        pages = 13 * len(self.groups or [None])
        sizes = {"num_layers": 4, "kv_heads": 1, "head_dim": WIDTH, "page_size": SIZE, "dtype": jnp.float32}
        self.cache = PagedKVCache.create(**sizes, num_pages=pages, groups=self.groups)
        self.allocator, self.dense, self.version = PageAllocator(pages, SIZE, self.groups), {}, 0

    def pick(self, index):
        return sorted(self.dense)[index % len(self.dense)]

    def extended(self, own, identities, token):
        return [*identities, hash((identities[-1] if identities else own.salt, token, self.version))]

    def refused(self, error, call, *arguments):
        before = pickle.dumps(self.allocator)
        with pytest.raises(error):
            call(*arguments)
        assert pickle.dumps(self.allocator) == before

    def run(self, new, parents):
        """Returns the identities along each node's path, for the sequences that had room."""
        copies, paths = [], {}
        for seq, nodes in new.items():
            own, before = self.dense[seq], pickle.dumps(self.allocator)
            if len(own.tokens) + len(nodes) > LONGEST:
                continue
            try:
                copies += self.allocator.grow(seq, len(nodes))
            except OutOfPages:
                assert pickle.dumps(self.allocator) == before
                seen["out of pages"] += 1
                continue
            paths[seq] = []
            for token, parent in zip(nodes, parents.get(seq, range(-1, ROWS)), strict=False):
                paths[seq].append(
                    self.extended(own, own.identities if parent < 0 else paths[seq][parent], token)
                )
        trees = {seq: parents[seq] for seq in parents if seq in paths}
        step = BUILDER.build_tree(self.allocator, {seq: new[seq] for seq in paths}, trees)
        rows = [path for own in paths.values() for path in own]
        assert step.positions[: len(rows)].tolist() == [len(path) - 1 for path in rows]
        inputs = np.zeros((3, 4, ROWS, 1, WIDTH), np.float32)
        for row, path in enumerate(rows):
            inputs[:, :, row, 0] = qkv(path[-1])
        seen["copies"] += len(copies)
        padded = np.array([(-1, -1), *copies] + [(-1, -1)] * (8 - len(copies)))
        self.cache, out = model(self.cache, step, padded, *inputs, self.windows[0])
        out = np.asarray(out)
        for row, path in enumerate(rows):
            for layer, window in enumerate(self.windows):
                visible = path if window is None else path[-window - 1 :]
                q, k, v = np.stack([qkv(each)[:, layer] for each in visible], axis=1)
                weights = np.exp(k @ q[-1] / WIDTH**0.5)
                assert abs(out[layer, :, row, 0] - weights @ v / weights.sum()).max() < 1e-5
        return paths

    def append(self, new):
        for seq, paths in self.run(new, {}).items():
            self.dense[seq].tokens += new[seq]
            self.dense[seq].identities = paths[-1]

    def first_seen(self, length):
        return {w: 0 if w is None else max(length - w, 0) // SIZE * SIZE for w in self.windows}

    @stateful.initialize()
    def start(self):
        self.add(0, STEMS[0], 7, 0)

    @stateful.rule(seq=picks, stem=st.sampled_from(STEMS), length=st.integers(3, 8), salt=st.integers(0, 1))
    def add(self, seq, stem, length, salt):
        if seq in self.dense:
            self.allocator.free(seq)
        prompt = stem[:length]
        reused = self.allocator.add(seq, prompt, salt=salt)
        seen["reused"] += reused
        own = self.dense[seq] = Dense(
            salt, prompt[:reused], [], self.first_seen(reused if self.groups else 0)
        )
        for token in own.tokens:
            own.identities = self.extended(own, own.identities, token)
        self.append({seq: prompt[reused:]})
        self.allocator.publish(seq, own.tokens)

    @live
    @stateful.rule(new=st.dictionaries(picks, tokens, min_size=1, max_size=2), publish=st.booleans())
    def grow(self, new, publish):
        self.append({self.pick(index): own for index, own in new.items()})
        for seq, own in self.dense.items() if publish else ():
            self.allocator.publish(seq, own.tokens)

    @live
    @stateful.rule(index=picks, draws=st.lists(picks, min_size=5, max_size=5), leaf=st.integers(-1, 4))
    def speculate(self, index, draws, leaf):
        own = self.dense[seq := self.pick(index)]
        nodes, parents = [0, 1, 1, 0, 1], [draw % (node + 1) - 1 for node, draw in enumerate(draws)]
        if paths := self.run({seq: nodes}, {seq: parents}).get(seq):
            path = []
            while leaf >= 0:
                path, leaf = [leaf, *path], parents[leaf]
            self.cache = self.cache.copy_slots(moves := self.allocator.accept(seq, 5, path))
            seen["moves"] += len(moves)
            own.tokens += [nodes[node] for node in path]
            own.identities = paths[path[-1]] if path else own.identities
            self.append({seq: [1]})

    @live
    @stateful.rule(index=picks, child=picks)
    def fork(self, index, child):
        if child in self.dense:
            self.refused(ValueError, self.allocator.fork, self.pick(index), child)
        else:
            self.allocator.fork(seq := self.pick(index), child)
            self.dense[child] = Dense(*dataclasses.astuple(self.dense[seq]))

    @live
    @stateful.rule(index=picks, count=st.integers(0, 4))
    def roll_back(self, index, count):
        own = self.dense[seq := self.pick(index)]
        length = len(own.tokens) - count
        if length >= 0 and all(first >= own.first_kept[w] for w, first in self.first_seen(length).items()):
            self.allocator.roll_back(seq, count)
            del own.tokens[length:], own.identities[length:]
        elif self.groups:  # Without groups, the allocator does not know the window.
            self.refused(ValueError, self.allocator.roll_back, seq, count)
            seen["refused"] += length >= 0

    @live
    @stateful.rule(index=picks)
    def release_behind(self, index):
        own = self.dense[seq := self.pick(index)]
        self.allocator.release_behind(seq, None if self.groups else self.windows[0])
        own.first_kept = self.first_seen(len(own.tokens))

    @stateful.precondition(lambda self: self.version < 2)
    @stateful.rule()
    def new_weights(self):
        self.allocator.reset_prefix_cache()
        self.version += 1

    @live
    @stateful.rule(index=picks)
    def free(self, index):
        self.allocator.free(seq := self.pick(index))
        del self.dense[seq]

    @stateful.invariant()
    def a_page_is_free_or_serves_one_group_and_one_salt(self):
        users, windows = collections.defaultdict(set), list(dict.fromkeys(self.windows))
        for seq, own in self.dense.items():
            assert self.allocator.length(seq) == len(own.tokens)
            for group, window in enumerate(windows):
                pages, gone = self.allocator.pages(seq, group), own.first_kept[window] // SIZE
                assert [page >= 0 for page in pages] == [
                    i >= gone for i in range(-(-len(own.tokens) // SIZE))
                ]
                for column, page in enumerate(pages[gone:], gone):
                    users[page].add((group, column, own.salt))
        assert all(len(own) == 1 for own in users.values())
        assert len(users) + self.allocator.free_pages == self.allocator.num_pages


SETTINGS = settings(max_examples=40, stateful_step_count=40, derandomize=True, deadline=None, database=None)
GROUPED = 3, None, 3, None


@pytest.mark.parametrize(
    "windows",
    [GROUPED, *(pytest.param(w, marks=pytest.mark.full) for w in [(2,) * 4, (0, 5, 5, 0)])],
    ids=str,
)
def test_the_outputs_agree_and_no_page_salt_or_reset_is_crossed(windows):
    seen.clear()
    stateful.run_state_machine_as_test(lambda: Rollouts(windows), settings=SETTINGS)
    assert all(seen[event] for event in ("out of pages", "copies", "reused", "moves"))
    assert seen["refused"] or len(set(windows)) == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (PageAllocator, "reset_prefix_cache", lambda _: None),
        (PageAllocator, "add", lambda *given, salt, add=PageAllocator.add: add(*given)),
        (copying, "slots", lambda cache, _: cache),
    ],
)
def test_a_planted_fault_is_seen(owner, name, fault, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    quick = settings(SETTINGS, max_examples=300, report_multiple_bugs=False, phases=[Phase.generate])
    with pytest.raises(AssertionError):
        stateful.run_state_machine_as_test(lambda: Rollouts(GROUPED), settings=quick)
