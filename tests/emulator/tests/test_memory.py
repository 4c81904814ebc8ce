"""Copies, atomics, and the shared memory of other blocks."""

import numpy as np
import pytest

from tests.emulator import Fault, host
from tests.emulator.tests.handwritten import Out, registers, run, wait

FOUR = registers(0, 4)
SHOW = f"ld.shared.v4.b32 {FOUR}, [mine]; st.global.v4.b32 [own1], {FOUR};"
BARRIER = "smem+8192"
INIT = f"@first mbarrier.init.shared.b64 [{BARRIER}], 1; bar.sync 0;"
BYTES = np.arange(1, 513).astype(np.uint8).reshape(32, 16)


def test_narrow_loads_extend_to_their_register():
    body = "ld.global.s8 r0, [own0]; ld.global.u8 r1, [own0]; ld.global.s16 d0, [own0]; mov.b64 {r2, r3}, d0;"
    got, _ = run(
        f"{body} st.global.v4.b32 [own1], {FOUR};", np.full(32, -2, np.int16), Out((32, 4), np.int32)
    )
    assert got.tolist() == [[-2, 254, -2, -1]] * 32


@pytest.mark.parametrize(
    ("operand", "sizes"), [("r9", np.minimum(np.arange(32), 16)), ("first", 16 * (np.arange(32) > 0))]
)
def test_cp_async_fills_with_zeros_and_reads_no_more_than_it_is_told(operand, sizes):
    body = f"""min.u32 r9, tid, 16; selp.b64 d0, 0, own0, first;
    cp.async.cg.shared.global.L2::128B [mine], [d0], 16, {operand}; cp.async.commit_group;
    cp.async.wait_group 0;"""
    got, launch = run(body + SHOW, BYTES, Out((32, 16), np.uint8))
    np.testing.assert_array_equal(got, np.where(np.arange(16) < sizes[:, None], BYTES, 0))
    assert launch.bytes_read[0] == sizes.sum()


@pytest.mark.parametrize(("count", "arrival"), [(32, ".noinc"), (1, "")])
def test_cp_async_arrives_at_an_mbarrier(count, arrival):
    body = f"""@first mbarrier.init.shared.b64 [{BARRIER}], {count}; bar.sync 0;
    cp.async.ca.shared.global [mine], [own0], 16; cp.async.mbarrier.arrive{arrival}.shared.b64 [{BARRIER}];
    {"" if arrival else f"bar.warp.sync -1; @first mbarrier.arrive.shared.b64 _, [{BARRIER}];"}
    AGAIN: mbarrier.test_wait.parity.shared.b64 p0, [{BARRIER}], 0; nanosleep.u32 20; @!p0 bra AGAIN;
    {SHOW}"""
    for seed in range(4):
        np.testing.assert_array_equal(run(body, BYTES, Out((32, 16), np.uint8), seed=seed)[0], BYTES)


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
def test_a_tensor_copy_swizzles_by_address_and_reads_zeros_outside_the_tensor(swizzle):
    tensor, line, rows = (
        np.arange(1, 1 + 20 * 96, dtype=np.uint16).reshape(20, 96),
        swizzle // 2,
        2048 // swizzle,
    )
    body = f"""{INIT} @first mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], 2048;
    createpolicy.fractional.L2::evict_first.b64 d0;
    @first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint
        [smem+128], [map, {{80, -2}}], [{BARRIER}], d0; {wait(BARRIER)} add.u32 mine, mine, 128; {SHOW}"""
    described = {"sizes": (92, 20), "strides": (1, 96), "swizzle": swizzle, "box": (line, rows)}
    got, launch = run(body, tensor, Out((128, 8), np.uint16), threads=128, tensor_map=described)
    box = np.pad(tensor[:, :92], ((2, 200), (0, 200)))[:rows, 80 : 80 + line]
    chunk = 8 + np.arange(128)
    np.testing.assert_array_equal(got[(chunk ^ chunk // 8 % (swizzle // 16)) - 8], box.reshape(128, 8))
    assert launch.bytes_read[0] == 2 * np.count_nonzero(box)


def test_a_tensor_store_is_clipped():
    body = """st.shared.v4.b32 [mine], {tid, tid, tid, tid}; fence.proxy.async; bar.sync 0;
    @first cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [map, {4, 1}], [smem];
    cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;"""
    described = {"sizes": (6, 3), "strides": (1, 8), "swizzle": 16, "box": (4, 32)}
    expected = np.full((4, 8), 99)
    expected[1:3, 4:6] = [[0], [1]]
    np.testing.assert_array_equal(run(body, Out((4, 8), value=99), tensor_map=described)[0], expected)


@pytest.mark.parametrize(
    "change",
    [
        {"base": 8},
        {"sizes": (0, 4)},
        {"strides": (1, 12)},
        {"box": (4, 4)},
        {"box": (8, 257)},
        {"swizzle": 32},
    ],
    ids=str,
)
def test_a_tensor_map_that_the_driver_would_refuse(change):
    sound = {"base": 256, "item": 2, "sizes": (64, 4), "strides": (1, 64), "swizzle": 64, "box": (32, 4)}
    assert len(host.tensor_map(**sound)) == 128
    with pytest.raises(Fault, match="a tensor map needs"):
        host.tensor_map(**sound | change)


def test_blocks_of_a_cluster_reach_each_other():
    sync = "barrier.cluster.arrive; barrier.cluster.wait;"
    body = f"""st.shared.b32 [smem], block; {sync} xor.b32 r1, block, 3; and.b32 r1, r1, 3;
    mapa.shared::cluster.u32 r1, smem, r1; ld.shared::cluster.b32 r0, [r1];
    st.shared::cluster.b32 [r1+4], r0; {sync}
    ld.shared.b32 r1, [smem+4]; mad.wide.u32 d0, block, 8, a0; st.global.v2.b32 [d0], {{r0, r1}};"""
    got, _ = run(body, Out((8, 2)), blocks=8, cluster=4)
    assert got.tolist() == [[block ^ 3, block] for block in range(8)]


@pytest.mark.parametrize(
    ("operation", "answer"),
    [
        ("add.u32 r0, [a0], r1", 5 + sum(range(-9, 55))),
        ("min.s32 r0, [a0], r1", -9),
        ("max.u32 r0, [a0], r1", -1),
        ("and.b32 r0, [a0], 6", 4),
        ("or.b32 r0, [a0], tid", 63),
        ("inc.u32 r0, [a0], 9", (5 + 64) % 10),
        ("dec.u32 r0, [a0], 9", (5 - 64) % 10),
        ("exch.b32 r0, [a0], 8", 8),
        ("cas.b32 r0, [a0], 5, 11", 11),
        ("cas.b32 r0, [a0], 6, 11", 5),
    ],
)
def test_atomics(operation, answer):
    assert run(f"sub.s32 r1, tid, 9; atom.global.{operation};", Out(1, np.int32, 5), threads=64)[0] == answer


def test_a_strong_read_sees_garbage_and_a_weak_one_is_undefined():
    body = "ld{}.global.b32 r0, [a0]; st.global.b32 [a1], r0;"
    assert run(body.format(".relaxed.gpu"), Out(1), Out(1, value=7))[1] == 0
    with pytest.raises(Fault, match="undefined"):
        run(body.format(""), Out(1), Out(1))


def test_a_launch_can_be_cut_short():
    body = """mov.b32 r0, 0; AGAIN: red.global.add.u32 [a0], 1;
    add.u32 r0, r0, 1; setp.lt.u32 p0, r0, 9999; @p0 bra AGAIN;"""
    assert 0 < run(body, Out(1, value=0), abort_after=1000)[0] < 32 * 1000
