"""The checks of the SASS, on a kernel that ptxas really miscompiles and on faults planted in a right one."""

import dataclasses
import lzma
import pathlib
import random
import re

import pytest

from tests.gate import in_flight, operands, ptx_code, sass
from tests.gate.assembler import assemble, disassemble
from tests.gate.environments import ASSEMBLERS, needs_linux

pytestmark = needs_linux
# Decode of commit 1720e16 at head_dim 64, from JAX 0.12.1. Q is a register operand that the loop keeps.
PTX = lzma.decompress(
    (pathlib.Path(__file__).parent / "fixtures/decode_with_q_in_registers.ptx.xz").read_bytes()
).decode()
STATEMENTS = ptx_code.parse(PTX)


@pytest.mark.parametrize("assembler", ["12.8.61", "12.9.86", "13.0.48", "13.0.88"])
def test_ptxas_before_13_1_gives_the_weights_the_registers_of_q(assembler):
    faults = assemble(PTX, assembler).operand_faults
    assert len(faults) == 4  # the products of Q and K
    assert all(re.search(r"HGMMA.*\(A0\) may hold the result of \w+ F2FP", fault) for fault in faults)


@pytest.fixture(scope="module")
def right():
    return assemble(PTX, ASSEMBLERS[-1])


def test_the_newest_ptxas_does_not(right):
    assert right.operand_faults == []


def edited(code, at, **changes):
    return [*code[:at], dataclasses.replace(code[at], **changes), *code[at + 1 :]]


def test_any_operand_register_that_is_not_written_or_is_swapped_is_seen(right):
    flow, rng = operands.Flow(right.code), random.Random(0)
    inputs = [(each.at, name) for each in sass.products(right.code) for name in each.inputs.values() if name]
    computed = [
        (register, writer)
        for at, register in inputs
        for writer in sorted(flow.definitions(at, register))
        if len(right.code[writer].writes) == 1
    ]
    for register, writer in rng.sample(computed, 6):
        assert operands.faults(STATEMENTS, edited(right.code, writer, writes=()))
        neighbour = next(
            other for each, other in computed if each == register ^ 1 and abs(other - writer) < 200
        )
        swapped = edited(edited(right.code, writer, writes=(register ^ 1,)), neighbour, writes=(register,))
        assert operands.faults(STATEMENTS, swapped)


def test_a_lost_product_is_seen(right):
    last = list(sass.products(right.code))[3].at
    (fault,) = operands.faults(STATEMENTS, edited(right.code, last, opcode="NOP"))
    assert fault.startswith("no product has the operands of wgmma")


def listing(*lines):
    return sass.parse("".join(f"{line}\n" if line[-1] == ":" else f"  /*0000*/ {line} ;\n" for line in lines))


def test_a_product_that_the_assembler_makes_up_is_named():
    """It fills an empty commit group with this one, which has no operand in a register."""
    code = listing("HGMMA.64x8x16.F16 RZ, gdesc[URZ], RZ, !UPT, gsb0", "EXIT")
    (fault,) = operands.faults(STATEMENTS, code)
    assert fault.endswith("gsb0: the PTX has no such product")


FIRST = "HGMMA.64x16x16.F32.BF16 R24, R4, gdesc[UR8], R24, gsb0"
SECOND = "HGMMA.64x16x16.F32.BF16 R32, gdesc[UR8], RZ, !UPT, gsb0"
WAIT, WAIT_FOR_FIRST = "WARPGROUP.DEPBAR.LE gsb0, 0x0", "WARPGROUP.DEPBAR.LE gsb0, 0x1"


@pytest.mark.parametrize(
    ("lines", "faulty"),
    [
        ([FIRST, "MOV R7, R0", WAIT], True),
        ([FIRST, "MOV R0, R7", "MOV R8, R0", WAIT, "MOV R7, R31"], False),
        ([FIRST, "FMUL R0, -|R31|.reuse, R0", WAIT], True),
        ([FIRST, "CS2R R30, SRZ", WAIT], True),
        ([FIRST, "SHFL.BFLY PT, R5, R0, 0x1, 0x1f", WAIT], True),
        ([FIRST, "STS.128 [R0], R22", WAIT], True),
        ([FIRST, FIRST, WAIT], False),
        ([FIRST, SECOND.replace("R32", "R0"), WAIT], True),
        ([FIRST, SECOND, WAIT_FOR_FIRST, "MOV R4, R24", WAIT], False),
        ([FIRST, SECOND, WAIT_FOR_FIRST, "MOV R0, R32", WAIT], True),
        ([FIRST.removesuffix(", gsb0"), WAIT, "MOV R4, R0"], True),
        ([FIRST, "@P0 BRA `(.L_x_0)", WAIT, ".L_x_0:", "MOV R0, R24", WAIT], True),
        ([".L_x_0:", "LDSM.16.M88.4 R4, [R0]", FIRST, "@P0 BRA `(.L_x_0)", WAIT], True),
    ],
)
def test_a_register_touched_in_flight_is_seen(lines, faulty):
    assert bool(in_flight.faults(listing(*lines, "EXIT"))) == faulty


def test_the_registers_that_an_instruction_writes_are_those_that_nvdisasm_says(right):
    """Its table of live ranges marks each with ^, or with x if it is read too."""
    table = disassemble(right.cubin, "--print-life-ranges", "--life-range-mode=narrow")
    rows = re.findall(r"(?m)^ +/\*[0-9a-f]+\*/.*?// \|(.*?)\|", table)
    first = re.search(r"// \|( +# )0123", table)[1]
    written = [{at for at, mark in enumerate(row[len(first) :]) if mark in "^x"} for row in rows]
    assert len(written) > 1000
    assert [
        str(each) for each, due in zip(right.code, written, strict=False) if set(each.writes) != due
    ] == []
