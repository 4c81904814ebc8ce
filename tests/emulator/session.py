"""An emulated card over several launches: its settings, its counts, and what launches leave in memory."""

import dataclasses
import hashlib
import itertools
import pathlib
import re
from collections.abc import Callable

import numpy as np
from jax._src import source_info_util

import jax_attn
from jax_attn._tools import CARDS
from tests.emulator import host, launch
from tests.emulator.faults import Fault
from tests.emulator.launch import Buffer

_GRID_IDS = itertools.count(1)
_LEFT = {}  # what each kernel's results held after its last launch, for garbage="previous"
_FLAG_IS_LOWERED = re.compile(r"(setp\.ne\.u64 \S+,) found, tag;")  # in ops/counter.py

# An instruction's source line is then the one that asked for it, and not the wrapper's.
for _folder in ("jax_private", "ops"):
    source_info_util.register_exclusion(
        str(pathlib.Path(jax_attn.__file__).parent / "_src/kernels" / _folder)
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    gpu: str = "H100"  # the card: what the PTX is compiled for, its SMs and its shared memory
    seed: int = 0  # the order of blocks and of warps, and when copies complete
    resident_blocks: int | None = None  # how many blocks fit on the card at once. None is one for each SM.
    # What a fresh result holds: a byte, "random" by the seed, or "previous", which is what the same kernel
    # last left in it. Or a function of the result's number and its size that gives the bytes.
    garbage: int | str | Callable[[int, int], np.ndarray] = 0xFF
    grid_id: int | None = None  # %gridid. None counts this process's launches.
    abort_after: int | None = None  # Ends each launch quietly after about so many warp instructions.
    instruction_limit: int = 10**9  # A launch that runs longer counts as a deadlock.
    source_lines: bool = False  # Count instructions by source line too.
    meter: bool = False  # Count what meter.py lists too, which is slower.
    # Meter each launch, and start no block after about so many warp instructions. The blocks run one
    # at a time, from all over the grid. What the others would have written is garbage that counts as defined,
    # and a flag that they would have raised is found raised. So no race in global memory is looked for.
    sample: int = 0
    strict: bool = True  # Hold to the ISA's rules that FlashAttention-4 breaks: see docs/emulator.md.
    edit: Callable[[str], str] | None = None  # of the PTX, to plant a fault


class Session:
    def __init__(self, settings):
        self.settings, self.launches, self.error = settings, [], None
        # Results' undefined bits, by a hash of their bytes: XLA carries only the bytes to the next kernel.
        self._undefined = {}
        self._random = np.random.default_rng(settings.seed)

    def run(self, kernel, operands, result_types, aliases, located_ptx):
        """The results. After an error they are garbage, and no more launches run."""
        buffers = [self._operand(n, array, n in aliases) for n, array in enumerate(operands)]
        sources = {result: operand for operand, result in aliases.items()}
        results = [
            buffers[sources[n]] if n in sources else self._result(kernel, n, each)
            for n, each in enumerate(result_types)
        ]
        try:
            if not self.error:
                self.launches.append(self._launch(kernel, buffers + results, located_ptx))
        except Exception as error:  # It would not survive the way through XLA.
            self.error = error
        for number, buffer in enumerate(results):
            if number not in sources:
                _LEFT[kernel.key, number] = buffer.data
            if not self.settings.sample and buffer.undefined.any():
                self._undefined[_hash(buffer.data)] = buffer.undefined
        return [
            buffer.data.view(each.dtype).reshape(each.shape)
            for buffer, each in zip(results, result_types, strict=True)
        ]

    def _launch(self, kernel, buffers, located_ptx):
        settings, card = self.settings, CARDS[self.settings.gpu]
        request = host.evaluate(kernel.host, launch.addresses(buffers))
        if request.shared_bytes > card.shared_bytes:
            raise Fault("launch", f"{kernel.name} asks for {request.shared_bytes} bytes of shared memory")
        ptx = settings.edit(kernel.ptx) if settings.edit else kernel.ptx
        if settings.sample:
            ptx = _FLAG_IS_LOWERED.sub(r"\1 tag, tag;", ptx)
        return launch.run(
            kernel.name,
            ptx,
            request,
            buffers,
            located_ptx=None if settings.edit else located_ptx,
            source_lines=settings.source_lines,
            meter=settings.meter,
            sample=settings.sample,
            gpu=settings.gpu,
            seed=settings.seed + len(self.launches),
            sms=card.num_sms,
            resident_blocks=settings.resident_blocks or card.num_sms,
            grid_id=next(_GRID_IDS) if settings.grid_id is None else settings.grid_id,
            instruction_limit=settings.instruction_limit,
            abort_after=settings.abort_after,
            strict=settings.strict,
        )

    def _operand(self, number, array, writable):
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        undefined = self._undefined.get(_hash(data)) if self._undefined else None
        if writable:
            data, undefined = data.copy(), np.zeros_like(data) if undefined is None else undefined.copy()
        return self._buffer(f"operand {number}", array, data, writable, undefined)

    def _result(self, kernel, number, aval):
        size, garbage = aval.size * aval.dtype.itemsize, self.settings.garbage
        if garbage == "previous":
            data = _LEFT.get((kernel.key, number), np.full(size, 0xFF, np.uint8)).copy()
        elif garbage == "random":
            data = self._random.integers(256, size=size, dtype=np.uint8)
        else:
            data = (
                np.array(garbage(number, size)).reshape(-1).view(np.uint8)
                if callable(garbage)
                else np.full(size, garbage, np.uint8)
            )
        return self._buffer(f"result {number}", aval, data.reshape(size), True, np.full(size, 0xFF, np.uint8))

    def _buffer(self, name, like, data, writable, undefined):
        name = f"{name} ({like.dtype}{list(like.shape)})"
        # A narrower type is an output or a pool. A wider one may hold partial results, with their padding.
        return Buffer(name, data, writable, undefined, takes_undefined=like.dtype.itemsize >= 4)


def _hash(data):
    return hashlib.sha1(data).digest()
