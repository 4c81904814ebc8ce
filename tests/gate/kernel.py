"""What Mosaic GPU makes of one kernel, before any assembler."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    ptx: str = dataclasses.field(repr=False)
    host: str = dataclasses.field(repr=False)  # LLVM IR: it encodes the TMA descriptors and launches
    key: str  # a hash of the module, the JAX version and the compute capability
