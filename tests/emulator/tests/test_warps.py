"""What the lanes of a warp exchange, how they diverge, and what is counted."""

import numpy as np
import pytest

from tests.emulator.tests.handwritten import Out, run

LANE = np.arange(32)


def each_lane(body, threads=32, **launch):
    """What each thread leaves in r0."""
    return run(f"{body} st.global.b32 [own0], r0;", Out(threads, np.int32), threads=threads, **launch)[0]


@pytest.mark.parametrize("width", [32, 8])
@pytest.mark.parametrize("mode", ["up", "down", "bfly", "idx"])
@pytest.mark.parametrize("b", [3, 9])
def test_shuffles_as_cuda_describes_them(mode, width, b):
    start = LANE // width * width
    source = {"up": LANE - b, "down": LANE + b, "bfly": LANE ^ b, "idx": start + b % width}[mode]
    inside = (source < start + width) & ((source >= start) | (mode == "bfly"))
    c = (32 - width) << 8 | (0 if mode == "up" else 31)
    got = each_lane(
        f"mov.b32 r0, tid; shfl.sync.{mode}.b32 r0|p0, r0, {b}, {c}, -1; @!p0 add.s32 r0, r0, 100;"
    )
    np.testing.assert_array_equal(got, np.where(inside, source, LANE + 100))


@pytest.mark.parametrize(
    ("body", "answer"),
    [
        ("vote.sync.ballot.b32 r0, p0, -1;", 0b11111),
        ("vote.sync.any.pred p1, p0, -1; selp.b32 r0, 1, 0, p1;", 1),
        ("vote.sync.all.pred p1, !p0, -1; selp.b32 r0, 1, 0, p1;", 0),
        ("selp.b32 r1, 31, -32, p0; vote.sync.uni.pred p1, p0, r1; selp.b32 r0, 1, 0, p1;", 1),
        ("shr.u32 r1, tid, 2; match.any.sync.b32 r0, r1, -1;", (15 << LANE // 4 * 4).astype(np.int32)),
        ("match.all.sync.b32 r0|p1, warp, -1;", -1),
        ("redux.sync.add.u32 r0, tid, -1;", 496),
        ("sub.s32 r1, tid, 7; redux.sync.min.s32 r0, r1, -1;", -7),
        ("sub.s32 r1, tid, 7; redux.sync.max.u32 r0, r1, -1;", -1),
        ("mov.b32 r0, 0; @p0 redux.sync.xor.b32 r0, tid, 31;", np.where(LANE < 5, 4, 0)),
        ("elect.sync _|p1, -1; selp.b32 r0, 1, 0, p1;", LANE == 0),
        ("mov.b32 r0, 0; @p0 activemask.b32 r0;", np.where(LANE < 5, 31, 0)),
        ("mov.b32 r0, %lanemask_lt;", (1 << LANE) - 1),
        ("bar.red.popc.u32 r0, 0, p0;", 5),
        ("bar.red.or.pred p1, 0, p0; selp.b32 r0, 1, 0, p1;", 1),
        ("bar.red.and.pred p1, 1, 32, p0; selp.b32 r0, 1, 0, p1;", 0),
    ],
)
def test_votes_and_reductions(body, answer):
    np.testing.assert_array_equal(each_lane(f"setp.lt.u32 p0, tid, 5; {body}"), np.broadcast_to(answer, 32))


def test_lanes_that_diverge_meet_at_the_next_collective():
    """The loop lies after the meeting, as LLVM sometimes places it."""
    body = """mov.b32 r1, 0; bra LOOP; MEET: redux.sync.add.u32 r0, r1, -1; bra END;
    LOOP: setp.ge.u32 p0, r1, tid; @p0 bra MEET; add.u32 r1, r1, 1; bra LOOP; END:"""
    assert (each_lane(body) == LANE.sum()).all()


def test_an_indexed_branch():
    body = """and.b32 r1, tid, 1; TABLE: .branchtargets EVEN, ODD; brx.idx r1, TABLE;
    EVEN: mov.b32 r0, 5; bra END; ODD: mov.b32 r0, 6; END:"""
    np.testing.assert_array_equal(each_lane(body), 5 + LANE % 2)


def test_a_barrier_of_the_whole_block_does_not_wait_for_warps_that_have_left():
    got = each_lane("setp.eq.u32 p0, warp, 2; @p0 ret; bar.red.popc.u32 r0, 0, !p0;", threads=160)
    assert np.delete(got.reshape(5, 32), 2, 0).tolist() == [[128] * 32] * 4


def test_time_moves_on_and_the_grid_has_its_id():
    assert (
        each_lane(
            "mov.u64 d0, %globaltimer; mov.u64 d1, %globaltimer; sub.u64 d0, d1, d0; cvt.u32.u64 r0, d0;"
        )
        > 0
    ).all()
    assert (each_lane("mov.u64 d0, %gridid; cvt.u32.u64 r0, d0;", grid_id=77) == 77).all()


def test_the_seed_decides_the_order_of_blocks_and_warps():
    def order(seed):
        ticket = """mov.b32 r1, %laneid; setp.ne.u32 p0, r1, 0; @p0 ret; atom.global.add.u32 r0, [a0], 1;
        mad.wide.u32 d0, r0, 4, a1; mad.lo.u32 r1, block, 4, warp; st.global.b32 [d0], r1;"""
        return tuple(run(ticket, Out(1, value=0), Out(24), threads=128, blocks=6, seed=seed)[1].tolist())

    orders = [order(seed) for seed in range(8)]
    assert len(set(orders)) == 8 and order(3) == orders[3]
    assert all(sorted(each) == list(range(24)) for each in orders)


def test_counts():
    def launch(loops):
        body = f"""mov.b32 r0, 0; AGAIN: ld.global.v2.b32 {{r1, r2}}, [own0]; ld.global.b32 r3, [a1];
        add.u32 r0, r0, 1; setp.lt.u32 p0, r0, {loops}; @p0 bra AGAIN; @first st.global.b32 [a2], r3;"""
        return run(body, np.zeros((64, 2), np.uint32), np.zeros(1, np.uint32), Out(1), threads=64)[-1]

    assert launch(10).instructions - launch(1).instructions == 2 * 9 * 5
    assert launch(10).by_opcode["ld.global.v2.b32"] == 2 * 10
    assert launch(10).bytes_read == [10 * 64 * 8, 10 * 2 * 4, 0]  # A warp reads an address once.
    assert launch(10).bytes_written == [0, 0, 4]
