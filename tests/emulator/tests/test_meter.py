"""The meter's counts, on PTX whose answers are known."""

import numpy as np
import pytest

from tests.emulator.tests.handwritten import Out, registers, run, wait

FOUR = registers(0, 4)
MMA = f"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {FOUR}, {FOUR}, {{r0, r1}}, {FOUR};"
ZEROS = np.zeros((32, 256), np.uint32)
BARRIER = "smem+8192"
INIT = f"@first mbarrier.init.shared.b64 [{BARRIER}], 1; bar.sync 0;"


def metered(body, *arguments, **settings):
    return run(body, *arguments or [ZEROS], meter=True, **settings)[-1].meter


@pytest.mark.parametrize(
    ("access", "index", "stride", "wavefronts", "ideal"),
    [
        ("ld.shared.b32 r0, [r9]", "tid", 4, 1, 1),
        ("ld.shared.b32 r0, [r9]", "tid", 0, 1, 1),
        ("ld.shared.u8 r0, [r9]", "tid", 1, 1, 1),
        ("ld.shared.b32 r9, [r9]", "tid", 8, 2, 1),
        ("ld.shared.b32 r0, [r9]", "tid", 128, 32, 1),
        ("ld.shared.b32 r0, [r9]", "tid", 132, 1, 1),
        ("@first ld.shared.b32 r0, [r9]", "tid", 128, 1, 1),
        ("cvt.u64.u32 d0, r9; cvta.shared.u64 d0, d0; ld.b32 r0, [d0]", "tid", 16, 4, 1),
        ("st.shared.v2.b32 [r9], {tid, tid}", "tid", 8, 2, 2),
        ("st.shared.v2.b32 [r9], {tid, tid}", "tid", 16, 4, 2),
        (f"ld.shared.v4.b32 {FOUR}, [r9]", "tid", 16, 4, 4),
        (f"ld.shared.v4.b32 {FOUR}, [r9]", "tid", 64, 16, 4),
        (f"ld.shared.v4.b32 {FOUR}, [r9]", "r8", 16, 2, 2),
        (f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {FOUR}, [r9]", "tid", 144, 4, 4),
        (f"ldmatrix.sync.aligned.m8n8.x4.shared.b16 {FOUR}, [r9]", "tid", 128, 32, 4),
        ("stmatrix.sync.aligned.m8n8.x2.shared.b16 [r9], {tid, tid}", "tid", 32, 4, 2),
        ("cp.async.cg.shared.global [r9], [own0], 16; cp.async.wait_all", "tid", 32, 8, 4),
    ],
)
def test_wavefronts(access, index, stride, wavefronts, ideal):
    total = metered(f"shr.u32 r8, tid, 1; mad.lo.u32 r9, {index}, {stride}, smem; {access};").total
    assert (total.wavefronts, total.ideal_wavefronts) == (wavefronts, ideal)


@pytest.mark.parametrize(
    ("access", "stride", "sectors", "used"),
    [
        ("ld.global.b32 r0, [d0]", 4, 4, 128),
        ("ld.global.b32 r0, [d0+4]", 4, 5, 128),
        ("ld.global.b32 r0, [d0]", 0, 1, 4),
        ("ld.global.b64 d0, [d0]", 64, 32, 256),
        ("st.global.v4.b32 [d0], {tid, tid, tid, tid}", 32, 32, 512),
        ("atom.global.add.u32 r0, [d0], 1", 8, 8, 128),
        ("cp.async.cg.shared.global [mine], [d0], 16; cp.async.wait_all", 16, 16, 512),
        (
            "selp.b32 r0, 6, 0, first; cp.async.cg.shared.global [mine], [d0], 16, r0; cp.async.wait_all",
            16,
            1,
            6,
        ),
    ],
)
def test_sectors(access, stride, sectors, used):
    total = metered(f"mad.wide.u32 d0, tid, {stride}, a0; {access};", Out(1024, value=0)).total
    assert (total.sectors, total.bytes_used) == (sectors, used)


def test_a_tensor_copy_of_half_sectors_is_one_trip_for_every_warp():
    body = f"""{INIT} @first mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], 256;
    @first cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
        [smem], [map, {{0, 0}}], [{BARRIER}]; {wait(BARRIER)}
    setp.eq.u32 p0, warp, 1; @p0 ld.global.b32 r0, [a0]; add.u32 r0, r0, 1;"""
    described = {"sizes": (256, 32), "strides": (1, 256), "swizzle": 16, "box": (4, 16)}
    reading = metered(body, threads=64, tensor_map=described)
    assert (reading.total.sectors, reading.total.bytes_used, reading.total.wavefronts) == (17, 260, 2)
    assert [load.opcode.split(".")[0] for load in reading.chain] == ["cp", "ld"]


LOAD = "ld.global.b32 r0, [a0];"
OTHER = "ld.global.b32 r0, [a0+32];"
USE = "add.u32 r1, r0, 1;"
CHASE = "mad.wide.u32 d0, r0, 4, a0; ld.global.b32 r0, [d0+{}];"


@pytest.mark.parametrize(
    ("body", "trips"),
    [
        ("", 0),
        (f"{LOAD} {USE} {OTHER} {USE}", 1),
        (f"{LOAD} {CHASE.format(32)} {CHASE.format(64)} {USE}", 3),
        (f"{LOAD} {CHASE.format(4)} {CHASE.format(8)} {USE}", 1),
        (f"{LOAD} setp.ne.u32 p0, r0, 0; @p0 bra END; {OTHER} {USE} END:", 2),
        (f"{LOAD} mov.b32 r2, r0; bra NEXT; NEXT: {OTHER} {USE}", 1),
        (f"setp.eq.u32 p0, warp, 0; @p0 {LOAD} @p0 {USE} bar.sync 0; @!p0 {OTHER} @!p0 {USE}", 2),
        (f"setp.eq.u32 p0, warp, 0; @p0 {LOAD} @p0 {USE} bra NEXT; NEXT: @!p0 {OTHER} @!p0 {USE}", 1),
        (f"fence.acq_rel.gpu; {LOAD} {USE}", 2),
    ],
)
def test_the_chain_of_trips(body, trips):
    assert [len(metered(body, threads=64, seed=seed).chain) for seed in range(4)] == [trips] * 4


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_a_deeper_pipeline_has_more_in_flight_and_fewer_trips(stages):
    def copy(n):
        return f"cp.async.cg.shared.global [mine+{512 * n}], [d0+{512 * n}], 16; cp.async.commit_group;"

    steps = "".join(f"{copy(n)} cp.async.wait_group {stages - 1};" for n in range(16))
    reading = metered(f"mad.wide.u32 d0, tid, 16, a0; {steps} cp.async.wait_all;", shared=100_000)
    assert (len(reading.chain), reading.blocks_an_sm) == (16 // stages, 2)
    assert reading.bytes_in_flight == 2 * 512 * stages


def test_pipes():
    body = f"mov.b32 r0, 0; ex2.approx.ftz.f32 r1, r0; add.f32 r1, r1, r1; {MMA * 3}"
    reading, empty = metered(body, threads=64), metered("", threads=64)
    assert (reading.total.special, reading.total.tensor) == (2, 2 * 3 * 2 * 16 * 8 * 16)
    assert reading.total.issue - empty.total.issue == 2 * 5
    (only,) = reading.rounds
    assert (only["issue"], only["tensor"]) == (reading.total.issue, reading.total.tensor)
    assert only["serial"] == reading.total.issue // 2


def test_warps_that_take_turns_at_products_are_not_one_long_warp():
    late = f"setp.eq.u32 p0, warp, 0; @p0 bra GO; {LOAD} {USE} bra GO; GO:"
    rounds = metered(late + MMA * 100, threads=64).rounds
    assert rounds["tensor"].all() and len(rounds) == 2 and 100 < rounds["serial"].sum() < 120


def test_wgmma_reads_b_once_for_the_warpgroup():
    body = f"""mov.b64 d0, 64; wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {registers(0, 16)}, d0, d0, 0, 1, 1, 0, 0;
    wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"""
    total = metered(body, threads=128).total
    assert (total.tensor, total.wavefronts) == (2 * 64 * 32 * 16, (64 + 32) * 16 * 2 // 128)


def test_a_sample_is_whole_blocks_from_all_over_the_grid():
    body = "mad.wide.u32 d0, block, 4, a0; st.global.b32 [d0], 1;"
    whole = metered(body, Out(100, value=0), blocks=100).total.executed
    ran, launch = run(body, Out(100, value=0), blocks=100, sample=whole // 10)
    assert np.flatnonzero(ran).tolist() == launch.meter.rounds["block"].tolist()
    assert 5 <= ran.sum() <= 10 and ran.reshape(5, 20).any(axis=1).all()
    assert run(body, Out(100, value=0), blocks=100, sample=2 * whole)[0].all()
