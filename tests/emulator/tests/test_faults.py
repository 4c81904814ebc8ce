"""Small kernels that are right in every order of execution, and each fault that one edit plants in them."""

import dataclasses

import numpy as np
import pytest

from tests.emulator import Fault
from tests.emulator.tests.handwritten import Out, registers, run, wait

SEEDS = range(8)
FOUR = registers(0, 4)
WORDS = np.arange(1, 513, dtype=np.uint32)
BARRIER = "smem+8192"
NEIGHBOUR = "xor.b32 r9, tid, 33; mad.lo.u32 r9, r9, 16, smem;"  # another lane, of another warp


@dataclasses.dataclass(frozen=True)
class Kernel:
    body: str
    faults: dict[str, tuple[str, str, str]]  # by name: the kind, some text, and what replaces it
    arrays: tuple = (WORDS, Out(512))
    launch: dict = dataclasses.field(default_factory=dict)

    def run(self, seed, old="", new=""):
        assert old in self.body
        return run(self.body.replace(old, new), *self.arrays, seed=seed, **{"threads": 128} | self.launch)


KERNELS = {}

KERNELS["shared memory"] = Kernel(
    f"""ld.global.v4.b32 {FOUR}, [own0]; st.shared.v4.b32 [mine], {FOUR}; bar.sync 0;
    {NEIGHBOUR} ld.shared.v4.b32 {FOUR}, [r9]; bar.sync 1, 128; st.shared.b32 [mine], tid;
    setp.eq.u32 p0, r1, 0; @p0 ret; st.global.v4.b32 [own1], {FOUR};""",
    {
        "read past an array": ("bounds", "[own0]", "[own0+16]"),
        "read before an array": ("bounds", "[own0]", "[own0+-16]"),
        "write past an array": ("bounds", "[own1]", "[own1+16]"),
        "write to an input": ("bounds", "[own1]", "[own0]"),
        "write past shared memory": ("bounds", "[mine], tid", "[mine+16384], tid"),
        "misaligned vector": ("alignment", "[r9]", "[r9+4]"),
        "read before the write": ("race", "bar.sync 0;", ""),
        "write before the read": ("race", "bar.sync 1, 128;", ""),
        "two writes": ("race", "[mine], tid", "[smem], warp"),
        "two lanes write": (
            "race",
            "st.shared.b32 [mine], tid;",
            "and.b32 r9, mine, -32; st.shared.b32 [r9], tid;",
        ),
        "unwritten memory in a branch": ("undefined", "[r9]", "[r9+4096]"),
        "unwritten register in an address": ("undefined", "xor.b32 r9, tid, 33;", ""),
        "unwritten register in an output": ("undefined", f"[own1], {FOUR}", "[own1], {r0, r1, r2, r77}"),
        "unwritten result read": ("undefined", "[own0]", "[own1]"),
        "barrier for too many": ("deadlock", "1, 128", "1, 160"),
        "barriers differ by warp": ("deadlock", "1, 128", "warp, 128"),
        "barrier in one lane": ("divergence", "bar.sync 0;", "@first bar.sync 0;"),
        "endless loop": ("deadlock", "bar.sync 0;", "AGAIN: bra AGAIN;"),
        "trap": ("trap", "@p0 ret", "@!p0 trap"),
    },
    launch={"instruction_limit": 10**5},
)

KERNELS["padding"] = Kernel(
    """ld.global.b16 h0, [own0]; st.shared.b16 [mine], h0; ld.shared.b32 r0, [mine];
    fma.rn.bf16x2 r0, r0, r0, r0; prmt.b32 r1, r0, r0, 0x1010; and.b32 r2, r0, 0xFFFF;
    setp.lt.u32 p0, tid, 500; selp.b32 r3, r1, r0, p0; shl.b32 r0, r0, 16;
    st.global.v4.b32 [own1], {r0, r1, r2, r3};""",
    {
        "other half permuted": ("undefined", "0x1010", "0x1012"),
        "one bit kept": ("undefined", "0xFFFF", "0x1FFFF"),
        "selected": ("undefined", "500", "127"),
        "not all shifted out": ("undefined", "r0, 16", "r0, 15"),
        "multiplied by zero": ("undefined", "shl.b32 r0, r0, 16", "mul.f32 r0, r0, 0f00000000"),
    },
)

KERNELS["padded rows of mma"] = Kernel(
    """ld.global.b32 r0, [own0]; mov.b32 r5, 0;
    mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {r10, r11, r12, r13}, {r0, r1, r0, r1}, {r0, r0},
        {r5, r5, r5, r5}; st.global.v2.b32 [own1], {r10, r11};""",
    {
        "padded row stored": ("undefined", "[own1], {r10, r11}", "[own1], {r10, r12}"),
        "zero times padding": ("undefined", "{r0, r1, r0, r1}, {r0, r0}", "{r0, r1, r5, r1}, {r0, r1}"),
    },
)

KERNELS["cp.async"] = Kernel(
    f"""griddepcontrol.wait; cp.async.cg.shared.global [mine], [own0], 16; cp.async.commit_group;
    cp.async.cg.shared.global [mine+2048], [own0], 16; cp.async.commit_group;
    cp.async.wait_group 1; bar.warp.sync -1; xor.b32 r9, mine, 16; ld.shared.v4.b32 {FOUR}, [r9];
    bar.warp.sync 0xFFFFFFFF; st.shared.b32 [mine], tid; st.global.v4.b32 [own1], {FOUR};""",
    {
        "no wait": ("wait", "cp.async.wait_group 1;", ""),
        "wait for too few": ("wait", "wait_group 1", "wait_group 2"),
        "later group read": ("wait", "[r9]", "[r9+2048]"),
        "another lane's copy read": ("race", "bar.warp.sync -1;", ""),
        "lanes meet before the wait": (
            *("race", "cp.async.wait_group 1; bar.warp.sync -1;"),
            "bar.warp.sync -1; cp.async.wait_group 1;",
        ),
        "another lane's read overwritten": ("race", "bar.warp.sync 0xFFFFFFFF;", ""),
        "another warp's copy read": ("undefined", "mine, 16", "mine, 512"),
        "access before griddepcontrol.wait": (
            *("wait", "griddepcontrol.wait;"),
            "ld.global.b32 r0, [own0]; griddepcontrol.wait;",
        ),
    },
)

KERNELS["bulk copies"] = Kernel(
    f"""@first mbarrier.init.shared.b64 [{BARRIER}], 1; bar.sync 0;
    @first mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], 2048;
    @first cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [a0], 2048, [{BARRIER}];
    {wait(BARRIER)} ld.shared.b32 r0, [mine]; add.u32 r0, r0, 1; st.shared.b32 [mine], r0;
    fence.proxy.async.shared::cta; bar.sync 1;
    @first cp.async.bulk.global.shared::cta.bulk_group [a1], [smem], 2048; cp.async.bulk.commit_group;
    cp.async.bulk.wait_group.read 0; bar.sync 2; st.shared.b32 [mine], tid;
    cp.async.bulk.wait_group 0; bar.sync 3; ld.global.b32 r0, [own1];""",
    {
        "no wait for the load": ("race", wait(BARRIER), ""),
        "wrong parity": ("race", wait(BARRIER), wait(BARRIER, 1)),
        "too many bytes expected": (
            "deadlock",
            "], 2048;\n    @first cp.async.bulk.shared",
            "], 4096; @first cp.async.bulk.shared",
        ),
        "too many arrivals expected": ("deadlock", "], 1;", "], 2;"),
        "mbarrier not initialised": ("mbarrier", f"@first mbarrier.init.shared.b64 [{BARRIER}], 1;", ""),
        "mbarrier overwritten": ("mbarrier", "[mine], tid", f"[{BARRIER}], tid"),
        "load past the array": ("bounds", "[a0], 2048", "[a0+16], 2048"),
        "no proxy fence": ("proxy fence", "fence.proxy.async.shared::cta;", ""),
        "proxy fence on the wrong memory": ("proxy fence", "async.shared::cta", "async.global"),
        "source overwritten": ("wait", "cp.async.bulk.wait_group.read 0;", ""),
        "store not committed": ("wait", "cp.async.bulk.commit_group;", ""),
        "target read": ("wait", "cp.async.bulk.wait_group 0;", ""),
    },
)

LOAD = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem+64], [a0], 64, [{BARRIER}];"
KERNELS["exit"] = Kernel(
    f"""@first mbarrier.init.shared.b64 [{BARRIER}], 1; bar.sync 0; @!first ret;
    mbarrier.arrive.expect_tx.shared.b64 _, [{BARRIER}], 64; st.global.b32 [a1], tid; fence.proxy.async;
    cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [smem], [a1], 64, [{BARRIER}];
    {wait(BARRIER)} cp.async.bulk.global.shared::cta.bulk_group [a1+64], [smem], 64;
    cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;""",
    {
        "load in flight": ("wait", wait(BARRIER), "ret;"),
        "load used in flight": ("wait", wait(BARRIER), ""),
        "store in flight": ("wait", "cp.async.bulk.wait_group.read 0;", ""),
        "no proxy fence on global memory": ("proxy fence", "proxy.async;", "proxy.async.shared::cta;"),
        "a load that nobody expects": ("mbarrier", wait(BARRIER), LOAD + wait(BARRIER)),
    },
    arrays=(WORDS, Out(512, value=3)),
)

PRODUCT = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {r10, r11, r12, r13}, {r0, r1, r2, r3}, d0"
WAIT = "wgmma.wait_group.sync.aligned 0;"
KERNELS["wgmma"] = Kernel(
    f"""ld.global.v4.b32 {FOUR}, [own0]; st.shared.v4.b32 [mine], {FOUR}; fence.proxy.async; bar.sync 0;
    mov.b64 d0, 0x800080040; wgmma.fence.sync.aligned; {PRODUCT}, 0, 1, 1, 0; wgmma.commit_group.sync.aligned;
    mov.b32 r20, r10; {WAIT} add.f32 r11, r20, r11; wgmma.fence.sync.aligned ; {PRODUCT}, 1, 1, 1, 0;
    wgmma.commit_group.sync.aligned ; wgmma.wait_group.sync.aligned 0 ;
    st.shared.b32 [mine], r12; st.global.b32 [own1], r11;""",
    {
        "no first wgmma.fence": ("wgmma fence", "wgmma.fence.sync.aligned;", ""),
        "no wgmma.fence after a write": ("wgmma fence", "wgmma.fence.sync.aligned ;", ""),
        "A written after the fence": (
            "wgmma fence",
            "wgmma.fence.sync.aligned ;",
            "wgmma.fence.sync.aligned; not.b32 r0, r0;",
        ),
        "accumulator read in flight": ("wgmma wait", WAIT, ""),
        "a copy of it read in flight": ("wgmma wait", WAIT, f"add.f32 r21, r20, r20; {WAIT}"),
        "accumulator written in flight": ("wgmma wait", WAIT, f"add.f32 r12, r0, r0; {WAIT}"),
        "A written in flight": ("wgmma wait", WAIT, f"not.b32 r0, r0; {WAIT}"),
        "wait for too few": ("wgmma wait", "aligned 0;", "aligned 1;"),
        "not committed": ("wgmma wait", "wgmma.commit_group.sync.aligned;", ""),
        "B overwritten in flight": ("wait", WAIT, f"bar.sync 1; st.shared.b32 [mine], tid; {WAIT}"),
        "no proxy fence": ("proxy fence", "fence.proxy.async;", ""),
        "B outside shared memory": ("bounds", "0x800080040", "0x800080440"),
        "B never written": ("undefined", "0x800080040", "0x800080140"),
        "descriptors differ by warp": (
            "divergence",
            "mov.b64 d0, 0x800080040;",
            "mad.wide.u32 d0, warp, 1, 0x800080040;",
        ),
    },
)

# Each of these three is outside the ISA's text, and FlashAttention-4 does it.
KERNELS["a warp counts twice at a barrier"] = Kernel(
    f"""st.shared.b32 [mine], tid; bar.arrive 1, 160; setp.ne.u32 p0, warp, 0; @p0 ret; bar.sync 1, 160;
    {NEIGHBOUR} ld.shared.b32 r0, [r9]; st.global.b32 [own1], r0;""",
    {"two arrivals": ("barrier", "bar.arrive 1, 160;", "bar.arrive 1, 160; bar.arrive 1, 160;")},
)

KERNELS["a whole warp issues a store"] = Kernel(
    """st.shared.v4.b32 [mine], {tid, tid, tid, tid}; fence.proxy.async; bar.sync 0; mov.b32 r0, smem;
    cp.async.bulk.global.shared::cta.bulk_group [a1], [r0], 512; cp.async.bulk.commit_group;
    cp.async.bulk.wait_group.read 0;""",
    {"each lane has its own source": ("wait", "r0, smem", "r0, mine")},
    launch={"threads": 32},
)

ARRIVAL = f"cp.async.mbarrier.arrive.noinc.shared.b64 [{BARRIER}]; {wait(BARRIER)}"
KERNELS["wgmma after cp.async"] = Kernel(
    f"""@first mbarrier.init.shared.b64 [{BARRIER}], 128; bar.sync 0; ld.global.v4.b32 {FOUR}, [own0];
    cp.async.cg.shared.global [mine], [own0], 16; {ARRIVAL} mov.b64 d0, 0x800080040; wgmma.fence.sync.aligned;
    {PRODUCT}, 0, 1, 1, 0; wgmma.commit_group.sync.aligned; {WAIT} st.global.b32 [own1], r11;""",
    {"no mbarrier and no proxy fence": ("proxy fence", ARRIVAL, "cp.async.wait_all; bar.sync 0;")},
)

KERNELS["setmaxnreg"] = Kernel(
    """setp.lt.u32 p0, warp, 4; @p0 setmaxnreg.dec.sync.aligned.u32 40;
    @!p0 setmaxnreg.inc.sync.aligned.u32 232;
    bar.sync 0;""",
    {
        "over the budget": ("deadlock", "232", "240"),
        "a decrease that increases": ("registers", " 40", " 176"),
        "part of a warpgroup": ("divergence", "warp, 4", "warp, 5"),
    },
    launch={"threads": 384},
)

# The blocks' barrier is an mbarrier at the default scope, as Mosaic GPU's ClusterBarrier is.
KERNELS["cluster"] = Kernel(
    f"""@first mbarrier.init.shared.b64 [{BARRIER}], 1; fence.mbarrier_init.release.cluster;
    barrier.cluster.arrive.relaxed; barrier.cluster.wait; bar.sync 0;
    mad.wide.u32 d0, block, 4, own1; st.global.b32 [d0], tid; bar.sync 1; fence.acq_rel.cluster;
    xor.b32 r1, block, 1; mapa.shared::cluster.u32 r2, smem, r1;
    @first mbarrier.arrive.shared::cluster.b64 _, [r2+8192]; {wait(BARRIER)} fence.acq_rel.cluster ;
    mad.wide.u32 d0, r1, 4, own1; ld.global.b32 r0, [d0];""",
    {
        "no fence to release": ("scope", "fence.acq_rel.cluster;", ""),
        "no fence to acquire": ("scope", "fence.acq_rel.cluster ;", ""),
        "fence of the block": ("scope", "fence.acq_rel.cluster;", "fence.acq_rel.cta;"),
        "other warps' stores not gathered": ("race", "bar.sync 1;", ""),
        "a block outside the cluster": ("bounds", "smem, r1", "smem, 2"),
    },
    launch={"blocks": 2, "cluster": 2},
)

KERNELS["last block"] = Kernel(
    """mad.wide.u32 d0, block, 4, own0; st.global.b32 [d0], tid; bar.sync 0; mov.b32 r0, 0;
    @first atom.acq_rel.gpu.global.add.u32 r0, [a1], 1; setp.eq.u32 p0, r0, 3;
    bar.red.or.pred p0, 0, p0; @!p0 ret;
    ld.global.cg.v4.b32 {r0, r1, r2, r3}, [own0]; st.global.v4.b32 [own2], {r0, r1, r2, r3};
    @first st.relaxed.gpu.global.b32 [a1], 0;""",
    {
        "relaxed counter": ("race", "acq_rel", "relaxed"),
        "only released": ("race", "acq_rel", "release"),
        "only acquired": ("race", "acq_rel", "acquire"),
        "counter of the block": ("scope", "acq_rel.gpu", "acq_rel.cta"),
        "other warps' stores not gathered": ("race", "bar.sync 0;", ""),
        "through the constant cache": ("race", "global.cg", "global.nc"),
        "blocks write the same place": (
            "race",
            "block, 4, own0; st.global.b32 [d0], tid",
            "0, 4, own0; st.global.b32 [d0], block",
        ),
    },
    arrays=(Out(512), Out(1, value=0), Out(512)),
    launch={"blocks": 4},
)

KERNELS["spin"] = Kernel(
    """setp.eq.u32 p0, block, 3; @!p0 bra WAIT;
    st.global.b32 [own0], tid; bar.sync 0; membar.gl; @first st.volatile.global.b32 [a1], 1; ret;
    WAIT: @!first bra GO; AGAIN: ld.relaxed.gpu.global.b32 r0, [a1]; setp.eq.u32 p1, r0, 0; @p1 bra AGAIN;
    fence.acq_rel.gpu; GO: bar.sync 0; ld.global.b32 r0, [own0];""",
    {
        "flag never set": ("deadlock", "[a1], 1", "[a1], 0"),
        "the block that sets it has no place": ("deadlock", "block, 3", "block, 4"),
        "no fence to release": ("race", "membar.gl;", ""),
        "no fence to acquire": ("race", "fence.acq_rel.gpu;", ""),
        "fence of the cluster": ("scope", "fence.acq_rel.gpu", "fence.acq_rel.cluster"),
        "weak flag": ("race", "st.volatile", "st"),
    },
    arrays=(Out(512), Out(1, value=0)),
    launch={"blocks": 6, "resident_blocks": 4},
)

KERNELS["same value"] = Kernel(
    "st.global.b32 [own1], tid; ld.global.b32 r0, [own1];",
    {"another value": ("race", "tid", "block")},
    launch={"blocks": 3},
)


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_the_sound_kernel_passes_with_one_result(kernel):
    results = [kernel.run(seed)[:-1] for seed in SEEDS]
    np.testing.assert_equal(results[1:], results[:-1])


@pytest.mark.parametrize(
    ("kernel", "fault"),
    [
        pytest.param(kernel, fault, id=f"{name}: {label}")
        for name, kernel in KERNELS.items()
        for label, fault in kernel.faults.items()
    ],
)
def test_the_fault_is_reported(kernel, fault):
    """In every order it is some fault. Which kind comes first can depend on the order."""
    kind, old, new = fault
    kinds = set()
    for seed in SEEDS:
        with pytest.raises(Fault) as raised:
            kernel.run(seed, old, new)
        kinds.add(raised.value.kind)
    assert kind in kinds


def test_a_report_names_both_sides():
    with pytest.raises(Fault) as raised:
        KERNELS["bulk copies"].run(0, "fence.proxy.async.shared::cta;")
    for words in ("`st.shared.b32 [mine], r0`", "cp.async.bulk.global", "block 0's shared memory", "warp 0"):
        assert words in str(raised.value)
