"""Compiles a call for a GPU on a host that has none, and says what each assembler makes of its kernels."""

import argparse
import collections
import json
import pathlib
import sys

from tests.gate import assembler, environments, program, sass
from tests.gate.call import Call


def main(argv=None):
    parser = argparse.ArgumentParser("python -m tests.gate", description=__doc__)
    parser.add_argument("call", nargs="?", default="{}", type=_call, help="fields of `Call`, as JSON")
    parser.add_argument("--jax", default=environments.JAX_VERSIONS[-1], help="default: %(default)s")
    parser.add_argument(
        "--ptxas", nargs="*", default=environments.ASSEMBLERS[-1:], help="versions; alone, it means all"
    )
    parser.add_argument("--launches", action="store_true", help="also compile the program round the kernels")
    parser.add_argument("--dump", type=pathlib.Path, help="a folder for the PTX, host code and SASS")
    options = parser.parse_args(argv)

    lowering = program.lowering(options.jax, options.call)
    faults = [f"out of phase: {ref}" for ref in lowering.transfers_out_of_phase]
    print(
        f"JAX {options.jax}, {options.call}: {lowering.shared_bytes} bytes of shared memory",
        *faults,
        sep="\n",
    )
    files = {}
    for kernel in program.kernels(options.jax, options.call):
        files |= {f"{kernel.name}.ptx": kernel.ptx, f"{kernel.name}.ll": kernel.host}
        for version in options.ptxas or environments.ASSEMBLERS:
            assembly = assembler.assemble(kernel.ptx, version)
            faults += _summarise(kernel.name, assembly)
            if options.dump:
                files[f"{kernel.name}.{version}.sass"] = "".join(
                    f"{16 * at:04x} {each}\n" for at, each in enumerate(assembly.code)
                )
    if options.launches:
        executable = program.executable(options.jax, options.call)
        print(*executable.launches, f"\n{executable}")
    if options.dump:
        options.dump.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (options.dump / name).write_text(text)
    return int(bool(faults))


def _call(text):
    def frozen(value):
        return (
            tuple(map(frozen, value.items() if isinstance(value, dict) else value))
            if _nested(value)
            else value
        )

    try:
        return Call(**dict(frozen(json.loads(text))))
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _nested(value):
    return isinstance(value, dict | list | tuple)


def _summarise(name, assembly):
    faults = assembly.warnings + assembly.operand_faults
    verdict = (
        f"{len(assembly.operand_faults)} WRONG OPERANDS" if assembly.operand_faults else "operands right"
    )
    print(
        f"{name}, ptxas {assembly.assembler}: {assembly.registers} registers,",
        f"{assembly.spilled_bytes} bytes of stack and spills, {verdict}",
    )
    for fault in faults[:4]:
        print(f"  {fault}")
    for loop in [*assembly.matmul_loops, *assembly.softmax_loops] if "mma" in assembly.ptx else ():
        opcodes = collections.Counter(each.opcode.split(".")[0] for each in loop)
        histogram = " ".join(f"{opcode}:{number}" for opcode, number in opcodes.most_common())
        overlapped = sass.overlapped_exponentials(loop)
        print(f"  loop of {len(loop)}, {overlapped} exponentials overlapped: {histogram}")
    return faults + ["spills"] * bool(assembly.spilled_bytes)


if __name__ == "__main__":
    sys.exit(main())
