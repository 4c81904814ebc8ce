"""Blackwell's `tcgen05`."""

from tests.emulator.decode.rules import SPACES, WHOLE_WARP, Rules
from tests.emulator.operands import members

rule = Rules()
SHAPES = ("32x32b", "16x256b")  # as in core/tensor_memory.cc
GROUP = "cta_group::(?P<blocks>[12])"


@rule(f"tcgen05.alloc.{GROUP}.sync.aligned <space:shared::cta>? .b32")
def _allocate(e, blocks, space):
    inputs = [e.address(e.operands[0]), e.value(e.operands[1])]
    e.emit("tensor_allocate", [], inputs, space=SPACES[space], size=int(blocks), collective=WHOLE_WARP)


@rule(f"tcgen05.dealloc.{GROUP}.sync.aligned.b32")
def _free(e, blocks):
    e.emit("tensor_free", [], list(map(e.value, e.operands)), size=int(blocks), collective=WHOLE_WARP)


@rule(f"tcgen05.relinquish_alloc_permit.{GROUP}.sync.aligned")
def _relinquish(e, blocks):
    e.emit("tensor_relinquish", size=int(blocks), collective=WHOLE_WARP)


@rule(
    f"tcgen05 <step:ld|st> .sync.aligned <shape:{'|'.join(SHAPES)}> .x(?P<repeats>1|2|4|8|16|32|64|128) .b32"
)
def _load_or_store(e, step, shape, repeats):
    registers, address = e.operands if step == "ld" else reversed(e.operands)
    names = members(registers)
    if len(names) != int(repeats) * (4 if shape == "16x256b" else 1):
        raise ValueError("other operands")
    fields = {"mode": SHAPES.index(shape), "collective": WHOLE_WARP}
    if step == "ld":
        e.emit("tensor_load", map(e.target, names), [e.address(address)], **fields)
    else:
        e.emit("tensor_store", [], [e.address(address), *map(e.value, names)], **fields)


@rule("tcgen05.wait::(?P<step>ld|st).sync.aligned")
def _wait(e, step):
    e.emit("tensor_wait", mode=step == "st", collective=WHOLE_WARP)


@rule("tcgen05.fence::(?P<when>before|after)_thread_sync")
def _fence(e, when):
    e.emit("tensor_fence", mode=when == "after")


@rule(f"tcgen05.mma <stationary:ws>? .{GROUP}.kind::f16")
def _product(e, stationary, blocks):
    d, a, b, descriptor, keep, *columns_of_zeros = e.operands
    if any(int(each, 0) for each in columns_of_zeros) or (stationary and blocks == "2"):
        raise ValueError("other operands")
    left = e.address(a) if a[0] == "[" else e.value(a, 64)
    inputs = [e.address(d), left, e.value(b, 64), e.value(descriptor), e.value(keep, 1)]
    e.emit("tensor_product", [], inputs, mode=a[0] == "[", count=bool(stationary), size=int(blocks))


@rule("tcgen05.cp.cta_group::1.128x256b")
def _copy(e):
    e.emit("tensor_copy", [], [e.address(e.operands[0]), e.value(e.operands[1], 64)])


@rule(f"tcgen05.commit.{GROUP}.mbarrier::arrive::one (?:.shared::cluster)? (?:.multicast::cluster)? .b64")
def _commit(e, blocks):
    address, *mask = e.operands
    e.emit("tensor_commit", [], [e.address(address), *(e.value(each, 16) for each in mask)], size=int(blocks))
