"""A small `tcgen05` kernel is right, and each fault that is planted in it is caught."""

import ml_dtypes
import numpy as np
import pytest

from tests.emulator import Fault
from tests.emulator.tests.handwritten import Out, registers, run, wait

BEFORE, AFTER = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
ALLOCATE = "@p0 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [smem+520], 32;"
RELINQUISH = "@p0 tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;"
STORE = f"tcgen05.st.sync.aligned.32x32b.x8.b32 [r41+16], {registers(0, 8)};"
STORED = "tcgen05.wait::st.sync.aligned;"
COMMIT = "@first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [smem+512];"
DONE = wait("smem+512")
LOADED = "tcgen05.wait::ld.sync.aligned;"
FREE = "@p0 tcgen05.dealloc.cta_group::1.sync.aligned.b32 r40, 32;"
# B is four core matrices without a swizzle. The product is of bfloat16, 128 x 16.
B, SHAPE = 1024 >> 4 | 8 << 16 | 16 << 32 | 1 << 46, 1 << 4 | 1 << 7 | 1 << 10 | 2 << 17 | 8 << 24
BODY = f"""setp.eq.u32 p0, warp, 0; setp.ne.u32 p1, tid, tid; {ALLOCATE} {RELINQUISH}
@first mbarrier.init.shared.b64 [smem+512], 1;
ld.global.b32 r0, [own1]; mad.lo.u32 r1, tid, 4, smem; st.shared.b32 [r1], r0; fence.proxy.async; bar.sync 0;
ld.shared.b32 r40, [smem+520]; mad.lo.u32 r41, warp, {32 << 16}, r40; mov.b64 d0, {B:#x};
ld.global.v4.b32 {registers(0, 4)}, [own0]; ld.global.v4.b32 {registers(4, 4)}, [own0+16];
{STORE} {STORED} {BEFORE} bar.sync 1; {AFTER}
@first tcgen05.mma.cta_group::1.kind::f16 [r40], [r40+16], d0, {SHAPE}, p1; {COMMIT}
{DONE} {AFTER} tcgen05.ld.sync.aligned.32x32b.x16.b32 {registers(10, 16)}, [r41]; {LOADED}
bar.sync 2; {FREE}
{"".join(f"st.global.b32 [own2+{4 * n}], r{10 + n};" for n in range(16))}"""


def product(body, **settings):
    a, b = (np.random.default_rng(rows).integers(-8, 9, (rows, 16)).astype(np.float32) for rows in (128, 16))
    inputs = (x.astype(ml_dtypes.bfloat16) for x in (a, b.reshape(2, 8, 2, 8).transpose(0, 2, 1, 3)))
    got, launch = run(body, *inputs, Out((128, 16), np.float32), threads=128, **settings)
    np.testing.assert_array_equal(got, a @ b.T)
    return launch


@pytest.mark.parametrize("seed", range(4))
def test_the_product_is_right_and_metered(seed):
    counts = product(BODY, seed=seed, meter=True).meter.by("opcode")["tcgen05.mma.cta_group::1.kind::f16"]
    assert (counts.tensor, counts.wavefronts) == (2 * 128 * 16 * 16, 16 * 16 * 2 // 128)


# What is replaced, by what, and the fault.
PLANTED = {
    "a width that is no power of 2": ("520], 32", "520], 48", "tensor memory: .* 48 columns"),
    "an allocation after the last": (ALLOCATE, RELINQUISH + ALLOCATE, "tensor memory: .* given up"),
    "more than there is": (ALLOCATE, ALLOCATE.replace("32;", "512;") + ALLOCATE, "deadlock"),
    "columns past the allocation": ("[r41+16]", "[r41+25]", "tensor memory: .* not allocated"),
    "another warp's lanes": (
        "[r41+16]",
        f"[r41+{16 + (32 << 16)}]",
        "tensor memory: .* cannot start at lane",
    ),
    "no release": (FREE, "", "tensor memory: .* without freeing"),
    "a release of another width": ("r40, 32", "r40, 64", "tensor memory: .* no allocation"),
    "a release during the loads": ("bar.sync 2;", "", "race|tensor memory"),
    "no commit": (COMMIT, "", "deadlock"),
    "an arrival for a commit": (COMMIT, "@first mbarrier.arrive.shared.b64 _, [smem+512];", "wait: .*commit"),
    "B is overwritten in flight": (DONE, "@first st.shared.b32 [smem], tid;" + DONE, "wait: .* a product"),
    "no wait for the store": (STORED, "", "wait: .* no tcgen05.wait"),
    "no wait for the load": (LOADED, "", "wait: .* no tcgen05.wait"),
    "no fence before the barrier": (BEFORE, "", "tcgen05 fence: .*before_thread_sync"),
    "no fence after the barrier": (f"1; {AFTER}", "1;", "tcgen05 fence: .*after_thread_sync"),
    "no fence after the commit": (f"{DONE} {AFTER}", DONE, "tcgen05 fence: .*after_thread_sync"),
    "no proxy fence": ("fence.proxy.async;", "", "proxy fence"),
    "a whole warp's product": ("@first tcgen05.mma", "@p0 tcgen05.mma", "divergence"),
}


@pytest.mark.parametrize(("old", "new", "fault"), PLANTED.values(), ids=PLANTED)
def test_a_planted_fault_is_caught(old, new, fault):
    assert BODY.count(old) == 1
    for seed in range(4):
        with pytest.raises(Fault, match=f"^({fault})"):
            product(BODY.replace(old, new), seed=seed)


# Two blocks with 64 rows each, and 16 of B's 32 columns. A is in tensor memory.
MEET = "barrier.cluster.arrive; barrier.cluster.wait;"
TELL = "mapa.shared::cluster.u32 r2, smem, 0; mbarrier.arrive.shared::cluster.b64 _, [r2+528];"
COMMIT_TO_BOTH = "mov.b16 h0, 3; @p3 tcgen05.commit.cta_group::2.mbarrier::arrive::one.multicast::cluster.b64"
PAIR_SHAPE = SHAPE + (2 << 17)
PAIR = f"""setp.eq.u32 p0, warp, 0;
setp.ne.u32 p1, tid, tid; setp.eq.u32 p2, block, 0; and.pred p3, p2, first;
{(ALLOCATE + RELINQUISH).replace("::1", "::2")} mad.lo.u32 r30, block, 128, tid;
@first mbarrier.init.shared.b64 [smem+512], 1; @first mbarrier.init.shared.b64 [smem+528], 256; {MEET}
mad.wide.u32 d1, r30, 4, a1; ld.global.b32 r0, [d1]; mad.lo.u32 r1, tid, 4, smem; st.shared.b32 [r1], r0;
ld.shared.b32 r40, [smem+520]; mad.lo.u32 r41, warp, {32 << 16}, r40; mov.b64 d0, {B:#x};
mad.wide.u32 d1, r30, 32, a0;
ld.global.v4.b32 {registers(0, 4)}, [d1]; ld.global.v4.b32 {registers(4, 4)}, [d1+16];
mad.wide.u32 d2, r30, 64, a2; {STORE} {STORED} {BEFORE} fence.proxy.async; {TELL}
@!p2 bra TOLD; {wait("smem+528")} {AFTER} TOLD:
@p3 tcgen05.mma.cta_group::2.kind::f16 [r40], [r40+16], d0, {PAIR_SHAPE}, p1; {COMMIT_TO_BOTH} [smem+512], h0;
{DONE} {AFTER} tcgen05.ld.sync.aligned.32x32b.x16.b32 {registers(10, 16)}, [r41]; {LOADED}
bar.sync 2; {MEET} {FREE.replace("::1", "::2")}
{"".join(f"st.global.b32 [d2+{4 * n}], r{10 + n};" for n in range(16))}"""


def product_of_a_pair(body, cluster=2, **settings):
    """Each half of a block's lanes has rows of its own, and meets the columns of one block."""
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-8, 9, shape).astype(np.float32) for shape in ((2, 2, 64, 16), (2, 16, 16)))
    inputs = (x.astype(ml_dtypes.bfloat16) for x in (a, b.reshape(4, 8, 2, 8).transpose(0, 2, 1, 3)))
    out = Out((2, 2, 64, 16), np.float32)
    got, launch = run(body, *inputs, out, threads=128, blocks=2, cluster=cluster, **settings)
    np.testing.assert_array_equal(got, a @ b.transpose(0, 2, 1))
    return launch


@pytest.mark.parametrize("seed", range(4))
def test_a_pairs_product_is_right_and_each_block_has_half_of_its_cost(seed):
    blocks = product_of_a_pair(PAIR, seed=seed, meter=True).meter.blocks
    assert [rounds["tensor"].sum() for rounds in blocks] == [2 * 64 * 32 * 16] * 2


PLANTED_IN_A_PAIR = {
    "no wait for the second block": (wait("smem+528"), "bar.sync 1;", "race|wait|scope"),
    "no proxy fence in the second block": ("fence.proxy.async;", "@p2 fence.proxy.async;", "scope"),
    "no fence in the second block": (BEFORE, f"@p2 {BEFORE}", "tcgen05 fence: .*before_thread_sync"),
    "no wait for the second block's store": (STORED, f"@p2 {STORED}", "wait: .* no tcgen05.wait"),
    "a commit to one block": ("h0, 3;", "h0, 1;", "deadlock"),
    "the second block overwrites B": (
        DONE,
        f"@!p2 st.shared.b32 [smem], 77; {DONE}",
        "wait|proxy fence|race",
    ),
    "a release during the other's loads": (f"2; {MEET}", "2;", "race|wait|tensor memory"),
    "both kinds of cta_group": ("commit.cta_group::2", "commit.cta_group::1", "tensor memory: .* both kinds"),
}


@pytest.mark.parametrize(("old", "new", "fault"), PLANTED_IN_A_PAIR.values(), ids=PLANTED_IN_A_PAIR)
def test_a_fault_that_is_planted_in_a_pair_is_caught(old, new, fault):
    assert PAIR.count(old) == 1
    for seed in range(4):
        with pytest.raises(Fault, match=f"^({fault})"):
            product_of_a_pair(PAIR.replace(old, new), seed=seed)


def test_a_pair_needs_a_cluster():
    with pytest.raises(Fault, match=r"^launch: .* cluster of pairs"):
        product_of_a_pair(PAIR, cluster=1)
