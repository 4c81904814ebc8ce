"""Executes a kernel's host function, which is straight-line LLVM IR, to learn what it launches."""

import dataclasses
import re
import struct

from tests.emulator.faults import Fault

_ITEM_BYTES = {1: 1, 2: 2, 3: 4, 4: 8, 5: 2, 6: 4, 7: 2, 9: 4, 10: 8}  # by Mosaic GPU's number for the type
_MAGIC = 0x70616D726F736E65  # as in core/copies.cc
_VALUE = r"(%\w+|-?\d+|undef|poison|null)"


@dataclasses.dataclass(frozen=True)
class Request:
    grid: tuple[int, int, int]
    cluster: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    parameters: list[bytes]


def evaluate(text, pointers):
    """`pointers` are the addresses of the operands and then of the results."""
    header = re.search(r"define \w+ @\w+_mosaic_gpu\((.*)\) \{\n", text)
    machine = _Machine(re.findall(r"%\w+", header[1])[-1], pointers)
    for line in text[header.end() :].splitlines():
        if request := machine.step(line.strip()):
            return request
    raise Fault("unsupported", "a host function that launches nothing")


def _size(kind):
    if array := re.fullmatch(r"\[(\d+) x (\w+)\]", kind):
        return int(array[1]) * _size(array[2])
    return 8 if kind == "ptr" else int(kind[1:]) // 8


def _fields(kind):
    """Every field of the structures that reach memory is a multiple of 8 bytes."""
    return [_size(field.strip()) for field in kind.strip("{}").split(",")]


class _Machine:
    def __init__(self, buffers, pointers):
        self.memory = bytearray(struct.pack(f"<{len(pointers)}Q", *pointers))
        self.values = {buffers: 0}

    def value(self, text):
        return (
            {} if text in ("undef", "poison") else self.values.get(text, 0) if text[0] in "%n" else int(text)
        )

    def numbers(self, address, count):
        return struct.unpack_from(f"<{count}q", self.memory, address)

    def step(self, line):
        name, _, rest = line.rpartition(" = ")
        if found := re.fullmatch(r"call \w+ @mosaic_gpu_(\w+)\((.*)\)", rest):
            return self.call(found[1], [self.value(each.split()[-1]) for each in found[2].split(",")])
        self.values[name] = self.result(rest)
        return None

    def result(self, text):
        value = self.value
        if found := re.fullmatch(rf"insertvalue \{{.*\}} {_VALUE}, \w+ {_VALUE}, (.*)", text):
            return value(found[1]) | {found[3]: value(found[2])}
        if found := re.fullmatch(rf"extractvalue \{{.*\}} {_VALUE}, (.*)", text):
            return value(found[1])[found[2]]
        if found := re.fullmatch(rf"(?:ptrtoint|inttoptr|trunc|sext) \w+ {_VALUE} to \w+", text):
            return value(found[1])
        if found := re.fullmatch(rf"(add|mul)(?: n[su]w)* \w+ {_VALUE}, {_VALUE}", text):
            a, b = value(found[2]), value(found[3])
            return a + b if found[1] == "add" else a * b
        if found := re.fullmatch(rf"alloca (\{{.*\}}|\[.*\]|\w+)(?:, \w+ {_VALUE})?, align \d+", text):
            start = len(self.memory)
            self.memory += bytes(sum(_fields(found[1])) * value(found[2] or "1"))
            return start
        if found := re.fullmatch(
            rf"getelementptr (?:inbounds |nuw )*(.*), ptr {_VALUE}(?:, i32 0)?, \w+ {_VALUE}", text
        ):
            kind, base, index = found[1], value(found[2]), value(found[3])
            return base + (sum(_fields(kind)[:index]) if kind[0] == "{" else index * _size(kind))
        if found := re.fullmatch(rf"load (.*), ptr {_VALUE}, align \d+", text):
            data = self.memory[value(found[2]) :][: _size(found[1])]
            return data if found[1][0] == "[" else int.from_bytes(data, "little", signed=True)
        if found := re.fullmatch(rf"store (.*) {_VALUE}, ptr {_VALUE}, align \d+", text):
            data, start = value(found[2]), value(found[3])
            data = data if found[1][0] == "[" else data.to_bytes(_size(found[1]), "little", signed=True)
            self.memory[start : start + len(data)] = data
            return None
        raise Fault("unsupported", f"in the host function: {text}")

    def call(self, name, arguments):
        if name == "init_tma_desc":
            where, base, kind, rank, sizes, strides, swizzle, box = arguments
            sizes, strides, box = (self.numbers(address, rank)[::-1] for address in (sizes, strides, box))
            self.memory[where : where + 128] = tensor_map(
                base, _ITEM_BYTES[kind], sizes, strides, swizzle, box
            )
            return None
        if name not in ("launch_kernel", "build_kernel_spec"):
            raise Fault("unsupported", f"the host function calls mosaic_gpu_{name}")
        grid, cluster, block = (tuple(max(1, n) for n in arguments[at : at + 3]) for at in (1, 4, 7))
        table = arguments[-1 if name == "launch_kernel" else -2]
        # Only the kernel knows how many parameters there are, and how long each is.
        addresses = self.numbers(table, min(64, (len(self.memory) - table) // 8))
        parameters = [bytes(self.memory[address:]) for address in addresses]
        return Request(grid, cluster, block, arguments[10], parameters)


def tensor_map(base, item, sizes, strides, swizzle, box):
    """Refuses what cuTensorMapEncodeTiled does. The innermost axis is first, and strides are in elements."""
    strides = [stride * item for stride in strides]
    conditions = {
        "at most 5 axes": len(sizes) <= 5,
        "an address that is a multiple of 16": base % 16 == 0,
        "sizes from 1 to 2^32": all(0 < size <= 1 << 32 for size in sizes),
        "a contiguous innermost axis": strides[0] == item,
        "strides that are multiples of 16 bytes, below 2^40": all(
            s % 16 == 0 and 0 <= s < 1 << 40 for s in strides[1:]
        ),
        "a box of 1 to 256 in each axis": all(0 < size <= 256 for size in box),
        "box lines that are multiples of 16 bytes": box[0] * item % 16 == 0,
        "box lines within the swizzle": swizzle <= 16 or box[0] * item <= swizzle,
    }
    if unmet := [condition for condition, met in conditions.items() if not met]:
        raise Fault("launch", f"a tensor map needs {unmet[0]}: sizes {sizes}, strides {strides}, box {box}")
    sizes, strides, box = ([*numbers, 0, 0, 0, 0][:5] for numbers in (sizes, strides, box))
    rank = sum(map(bool, sizes))
    return struct.pack("<12Q8I", _MAGIC, base, *sizes, *strides, item, rank, max(swizzle, 16), *box)
