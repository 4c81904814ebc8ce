"""Orders of calls that would give wrong attention, and the ways in which a program may make its copies."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_attn.cache import OutOfPages, PageAllocator, PagedKVCache, StepBuilder

BUILDER = StepBuilder(3, batch_sizes=(2,), token_counts=(40,))
PROMPT = list(range(40))


@jax.jit(donate_argnums=0)
def mean_of_the_ids(cache, step, pages, slots):
    v = jnp.broadcast_to(step.tokens[:, None, None], (len(step.tokens), 1, 8)).astype(jnp.float32)
    out, cache = cache.copy_slots(slots).copy_pages(pages).attend(0 * v, v, v, step, 0)
    return out[step.last_rows[0], 0, 0], cache


def padded(copies):
    return np.array([*copies, *[(-1, -1)] * (4 - len(copies))])


class Server:
    """Sequence "a" holds seven tokens of 1."""

    def __init__(self, pages=4):
        sizes = {"num_layers": 1, "kv_heads": 1, "head_dim": 8, "page_size": 16, "dtype": jnp.float32}
        self.cache, self.allocator = PagedKVCache.create(**sizes, num_pages=4), PageAllocator(pages, 16)
        self.allocator.add("a")
        self.allocator.grow("a", 7)
        self.run(self.build(a=[1] * 7))

    def build(self, **tokens):
        return BUILDER.build(self.allocator, tokens)

    def run(self, step, pages=(), slots=()):
        mean, self.cache = mean_of_the_ids(self.cache, step, padded(pages), padded(slots))
        return float(mean)

    def forked(self):
        """Returns the copies of a step that takes "b" to a mean of 2, with a token of 9."""
        self.allocator.fork("a", "b")
        return self.allocator.grow("b")

    def accepted(self):
        """The same for "a" and a mean of 3, by moves of which one overwrites the other's source."""
        self.allocator.grow("a", 4)
        step = BUILDER.build_tree(self.allocator, {"a": [2, 99, 5, 10]}, {"a": [-1, 0, 0, 2]})
        self.run(step)
        moves = self.allocator.accept("a", 4, [0, 2, 3])
        self.allocator.grow("a")
        return moves


KINDS = pytest.mark.parametrize(
    ("ask", "seq", "unit", "mean"), [(Server.forked, "b", "pages", 2), (Server.accepted, "a", "slots", 3)]
)


@KINDS
def test_copies_that_are_dropped_stop_the_step_and_are_not_lost(ask, seq, unit, mean):
    ask(server := Server())
    with pytest.raises(ValueError, match=f"the copy of {unit[:-1]} .* was dropped"):
        server.build(**{seq: [9]})
    server.cache = server.cache.copy(server.allocator.pending_copies)
    assert server.run(server.build(**{seq: [9]})) == pytest.approx(mean)


@KINDS
@pytest.mark.parametrize("when", ["before build", "after build", "in jit"])
def test_a_program_may_make_its_own_copies(ask, seq, unit, mean, when):
    copies = ask(server := Server())
    make = getattr(PagedKVCache, f"copy_{unit}")
    if when == "before build":
        server.cache = make(server.cache, copies)
    step = server.build(**{seq: [9]})
    if when == "after build":
        with pytest.raises(ValueError, match="must be made before this step"):
            server.run(step._replace(last_rows=step.last_rows))
        server.cache = make(server.cache, copies)
    assert server.run(step, **{unit: copies} if when == "in jit" else {}) == pytest.approx(mean)
    assert not server.allocator.pending_copies


@KINDS
def test_a_copy_is_not_made_again_over_the_steps_tokens(ask, seq, unit, mean):
    copies = ask(server := Server())
    server.cache = server.cache.copy(copies)
    server.run(step := server.build(**{seq: [9]}))
    with pytest.raises(ValueError, match="made already"):
        server.cache.copy(copies)
    assert server.run(step) == pytest.approx(mean)


def test_twice_before_the_step_is_refused_only_if_it_does_harm():
    copies = (server := Server()).forked()
    server.cache = server.cache.copy_pages(copies).copy_pages(copies)
    assert server.run(server.build(b=[9])) == pytest.approx(2)
    moves = (server := Server()).accepted()
    with pytest.raises(ValueError, match="copy_pages was given the copy of slot"):
        server.cache.copy_pages(moves)
    with pytest.raises(ValueError, match="made already"):
        server.cache.copy_slots(moves).copy_slots(moves)
    PagedKVCache.create(num_layers=2, kv_heads=1, head_dim=8, num_pages=4, page_size=16).copy_slots(moves)


def test_a_page_is_not_copied_before_the_moves_within_it():
    moves = (server := Server()).accepted()
    server.allocator.roll_back("a", 1)
    copies = server.forked()
    with pytest.raises(ValueError, match="slot 8 must be made before the copy of page 0"):
        server.cache.copy_pages(copies)
    server.cache = server.cache.copy(moves + copies)
    assert server.run(server.build(b=[9])) == pytest.approx(3)


def test_the_copies_of_an_aborted_sequence_are_not_needed():
    (server := Server()).forked()
    server.allocator.free("b")
    server.allocator.grow("a")
    assert server.run(server.build(a=[9])) == pytest.approx(2)


@pytest.mark.parametrize(("progress", "reused"), [("grown", 0), ("built", 0), ("run", 32), ("marked", 32)])
def test_only_tokens_that_were_written_are_shared(progress, reused):
    allocator = (server := Server()).allocator
    allocator.add("p", PROMPT)
    allocator.grow("p", 40)
    if progress == "marked":
        allocator.mark_written("p")
    elif progress != "grown":
        step = server.build(p=PROMPT)
    if progress == "run":
        server.run(step)
    allocator.publish("p", PROMPT)
    if not reused:
        with pytest.raises(ValueError, match="no step has run for the last 40"):
            allocator.fork("p", "child")
    allocator.free("p")
    assert allocator.add("again", PROMPT) == reused


def test_a_step_grows_whole_or_not_at_all():
    allocator = Server(pages=3).allocator
    for child in "bc":
        allocator.fork("a", child)
    before = pickle.dumps(allocator)
    with pytest.raises(OutOfPages, match="the step needs 3 more"):
        allocator.grow_all({"a": 1, "b": 1, "c": 10})
    with pytest.raises(KeyError):
        allocator.grow_all({"a": 1, "d": 1})
    assert pickle.dumps(allocator) == before
    assert allocator.grow_all(dict.fromkeys("abc", 1)) == [(0, 1), (0, 2)]


def test_steps_may_be_built_ahead_and_run_in_order_with_a_request_aborted_in_flight():
    allocator = (server := Server()).allocator
    allocator.add("b")
    allocator.grow_all({"a": 1, "b": 1})
    first = server.build(a=[9], b=[0])
    allocator.grow("a")
    second = server.build(a=[11])
    allocator.free("b")
    with pytest.raises(ValueError, match="no step has run for those from 7 on"):
        server.run(second)
    assert [server.run(first), server.run(second)] == pytest.approx([2, 3])


@pytest.mark.parametrize(
    "change",
    [
        lambda own: own.roll_back("a", 1),
        lambda own: own.free("a"),
        lambda own: own.release_behind("a", 0),
        lambda own: (own.fork("a", "b"), own.grow("a")),
    ],
)
def test_a_step_that_every_layer_has_read_still_goes_out_of_date(change):
    allocator = PageAllocator(8, 2)
    allocator.add("a")
    allocator.grow("a", 3)
    step = StepBuilder(2).build(allocator, {"a": [1, 2, 3]})
    assert all(step.page_table[0, 0] == 0 for _ in range(4))
    change(allocator)
    with pytest.raises(ValueError, match="out of date"):
        _ = step.page_table
