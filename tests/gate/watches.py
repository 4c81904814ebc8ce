"""What Mosaic GPU does not check as it lowers a kernel, collected so that the gate can."""

import contextlib
import math
from unittest import mock

from jax.experimental.mosaic.gpu import FragmentedArray, core, utils


@contextlib.contextmanager
def transfers():
    """Yields (type, whether it is in phase) for each transfer between registers and shared memory.

    TMA swizzles by address, and a register transfer by the offset within its view. They agree on tiles of
    8 rows, and on whole rows. Neither the compiler nor the interpreter checks this.
    """
    found, transfer = [], FragmentedArray.transfer_tiled

    def watched(ref, swizzle, *args, **kwargs):
        shape, (strides, _) = ref.type.shape, ref.type.get_strides_and_offset()
        span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        if utils.is_smem_ref(ref.type):
            found.append((str(ref.type), swizzle <= 16 or shape[-2] % 8 == 0 or span == math.prod(shape)))
        return transfer(ref, swizzle, *args, **kwargs)

    with mock.patch.object(FragmentedArray, "transfer_tiled", staticmethod(watched)):
        yield found


@contextlib.contextmanager
def shared_bytes():
    """Yields each kernel's. Mosaic GPU holds them only to the limit of the host's GPU, or else of an H100."""
    found, size = [], core._smem_tree_size

    def watched(buffers):
        found.append(size(buffers))
        return found[-1]

    with mock.patch.object(core, "_smem_tree_size", watched):
        yield found
