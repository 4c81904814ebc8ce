"""The allocator beside a pool of Python tuples, in which every slot says which prefix wrote it."""

import collections
import pickle

import pytest
from hypothesis import Phase, settings, stateful
from hypothesis import strategies as st

from jax_attn.cache import OutOfPages, PageAllocator

PAGES, SIZE = 9, 2
names = st.integers(0, 3)
tokens = st.lists(st.integers(0, 1), max_size=7)


class Serving(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.allocator, self.pool = PageAllocator(PAGES, SIZE), {}
        self.tokens, self.visible_from = {}, {}

    def live(self, pick):
        return sorted(self.tokens)[pick % len(self.tokens)]

    def append(self, seq, new):
        before = pickle.dumps(self.allocator)
        try:
            copies = self.allocator.grow(seq, len(new))
        except OutOfPages:
            assert pickle.dumps(self.allocator) == before
            assert self.allocator.free_pages <= -(-len(new) // SIZE)
            return
        for source, target in copies:
            self.pool |= {(target, slot): self.pool.get((source, slot)) for slot in range(SIZE)}
        self.allocator.mark_written(seq)
        for token in new:
            column, slot = divmod(len(self.tokens[seq]), SIZE)
            self.tokens[seq].append(token)
            self.pool[self.allocator.pages(seq)[column], slot] = tuple(self.tokens[seq])

    @stateful.rule(seq=names, prompt=tokens)
    def add(self, seq, prompt):
        if seq in self.tokens:
            self.allocator.free(seq)
        reused = self.allocator.add(seq, prompt)
        assert reused < max(len(prompt), 1)
        self.tokens[seq], self.visible_from[seq] = prompt[:reused], 0
        self.append(seq, prompt[reused:])
        self.allocator.publish(seq, self.tokens[seq])

    @stateful.precondition(lambda self: self.tokens)
    @stateful.rule(pick=names, new=tokens, publish=st.booleans())
    def grow(self, pick, new, publish):
        self.append(seq := self.live(pick), new[:3])
        if publish:
            self.allocator.publish(seq, self.tokens[seq])

    @stateful.precondition(lambda self: self.tokens)
    @stateful.rule(pick=names, child=names)
    def fork(self, pick, child):
        if child not in self.tokens:
            self.allocator.fork(seq := self.live(pick), child)
            self.tokens[child], self.visible_from[child] = list(self.tokens[seq]), self.visible_from[seq]

    @stateful.precondition(lambda self: self.tokens)
    @stateful.rule(pick=names, count=st.integers(0, 4))
    def roll_back(self, pick, count):
        length = len(self.tokens[seq := self.live(pick)]) - count
        if length < self.visible_from[seq]:
            with pytest.raises(ValueError, match="holds only"):
                self.allocator.roll_back(seq, count)
        else:
            self.allocator.roll_back(seq, count)
            del self.tokens[seq][length:]

    @stateful.precondition(lambda self: self.tokens)
    @stateful.rule(pick=names, window=st.integers(0, 5))
    def release_behind(self, pick, window):
        self.allocator.release_behind(seq := self.live(pick), window)
        first_seen = len(self.tokens[seq]) - window
        self.visible_from[seq] = max(self.visible_from[seq], first_seen - first_seen % SIZE)

    @stateful.precondition(lambda self: self.tokens)
    @stateful.rule(pick=names)
    def free(self, pick):
        self.allocator.free(seq := self.live(pick))
        del self.tokens[seq]

    @stateful.invariant()
    def each_sequence_reads_what_its_own_prefix_wrote(self):
        for seq, own in self.tokens.items():
            pages, first = self.allocator.pages(seq), self.visible_from[seq]
            assert (self.allocator.length(seq), len(pages)) == (len(own), -(-len(own) // SIZE))
            assert pages[: first // SIZE] == [-1] * (first // SIZE)
            for position in range(first, len(own)):
                assert self.pool[pages[position // SIZE], position % SIZE] == tuple(own[: position + 1])

    @stateful.invariant()
    def every_page_is_free_or_held_and_never_twice_by_one_sequence(self):
        tables = [[page for page in self.allocator.pages(seq) if page >= 0] for seq in self.tokens]
        assert all(max(collections.Counter(table).values(), default=1) == 1 for table in tables)
        assert len(set().union(*tables)) + self.allocator.free_pages == PAGES


SETTINGS = settings(max_examples=150, stateful_step_count=40, derandomize=True, deadline=None, database=None)


def test_no_page_is_leaked_owned_twice_or_wrongly_shared():
    stateful.run_state_machine_as_test(Serving, settings=SETTINGS)


@pytest.mark.full
@pytest.mark.parametrize("lost", ["forget", "release"])
def test_the_property_test_sees_a_planted_fault(lost, monkeypatch):
    monkeypatch.setattr(f"jax_attn._src.cache.ledger.Ledger.{lost}", lambda *_: None)
    with pytest.raises(AssertionError):
        stateful.run_state_machine_as_test(
            Serving, settings=settings(SETTINGS, report_multiple_bugs=False, phases=[Phase.generate])
        )


def started(allocator, seq, prompt):
    reused = allocator.add(seq, prompt)
    allocator.grow(seq, len(prompt) - reused)
    allocator.mark_written(seq)
    allocator.publish(seq, prompt)
    return reused


def test_a_prefix_outlives_its_sequence_and_is_evicted_last_and_from_its_end():
    allocator, prompt = PageAllocator(4, 2), [1, 2, 3, 4, 5]
    assert started(allocator, "a", prompt) == 0
    allocator.free("a")
    assert allocator.free_pages == 4
    assert started(allocator, "b", prompt) == 4 and allocator.pages("b")[:2] == [0, 1]
    allocator.free("b")
    started(allocator, "other", [9] * 6)
    assert allocator.add("c", prompt) == 2


def test_a_page_is_reused_only_after_the_same_earlier_pages():
    allocator = PageAllocator(8, 2)
    started(allocator, "a", [1, 2, 3, 4, 5])
    assert allocator.add("b", [3, 4, 3, 4, 5]) == 0


def test_a_page_that_was_published_and_then_overwritten_is_not_reused():
    allocator = PageAllocator(8, 2)
    started(allocator, "a", [1, 2, 3, 4])
    allocator.roll_back("a", 1)
    allocator.grow("a")
    assert allocator.add("b", [1, 2, 3, 4, 5]) == 2


def test_keys_from_before_a_reset_are_never_published():
    allocator, prompt = PageAllocator(8, 2), [1, 2, 3, 4, 5]
    allocator.add("old")
    allocator.grow("old", 4)
    allocator.mark_written("old")
    allocator.add("empty")
    allocator.reset_prefix_cache()
    allocator.fork("old", "fork")
    for seq in "old", "fork":
        allocator.publish(seq, prompt)
    assert allocator.add("before", prompt) == 0
    allocator.grow("empty", 4)
    allocator.mark_written("empty")
    allocator.publish("empty", prompt)
    assert allocator.add("after", prompt) == 4 and allocator.pages("after") == allocator.pages("empty")


def test_a_path_is_not_moved_within_pages_that_a_fork_reads():
    allocator = PageAllocator(3, 4)
    started(allocator, "a", [0] * 6)
    allocator.fork("a", "b")
    with pytest.raises(ValueError, match="before you `fork`"):
        allocator.accept("a", 4, [0, 3])
    allocator.free("b")
    assert (allocator.accept("a", 4, [0, 3]), allocator.pages("a")) == ([(5, 3)], [0])
    assert allocator.add("c", [0] * 6) == 0  # The published page now holds other tokens.


def test_only_the_first_writer_of_a_shared_page_copies_it():
    allocator = PageAllocator(3, 4)
    started(allocator, "a", [0] * 6)
    allocator.fork("a", "b")
    assert (allocator.grow("b"), allocator.grow("a"), allocator.free_pages) == ([(1, 2)], [], 0)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda a: a.grow("b"), KeyError, "no sequence 'b'"),
        (lambda a: a.add("a"), ValueError, "exists already"),
        (lambda a: a.fork("a", "a"), ValueError, "exists already"),
        (lambda a: a.grow("a", -1), ValueError, "tokens is -1"),
        (lambda a: a.grow("a", 1.0), TypeError, "must be an int"),
        (lambda a: a.grow("a", 10**12), OutOfPages, "1 of 2 are free"),
        (lambda a: a.release_behind("a", -1), ValueError, "window is -1"),
        (lambda a: a.add("b", [0.5] * 9), TypeError, "float"),
        (lambda a: a.add("b", salt=[1]), TypeError, "salt is a list"),
        (lambda a: a.accept("a", 4, [0]), ValueError, "holds only 3"),
        (lambda a: a.accept("a", 3, [1, 0]), ValueError, "must increase"),
        (lambda a: a.accept("a", 2, [0, 2]), ValueError, "less than tokens, 2"),
    ],
)
def test_a_refused_call_changes_nothing(call, error, words):
    allocator = PageAllocator(2, 4)
    started(allocator, "a", [1, 2, 3])
    before = pickle.dumps(allocator)
    with pytest.raises(error, match=words):
        call(allocator)
    assert pickle.dumps(allocator) == before


def test_release_behind_does_not_keep_pages_in_silence_for_want_of_a_step():
    allocator = PageAllocator(8, 4)
    allocator.add("a")
    allocator.grow("a", 20)
    with pytest.raises(ValueError, match="mark_written"):
        allocator.release_behind("a", 3)
    allocator.mark_written("a")
    allocator.release_behind("a", 3)
    assert allocator.free_pages == 7
