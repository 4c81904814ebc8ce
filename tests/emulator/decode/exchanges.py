"""Exchanges between the lanes of a warp. Each list of modes is in the order of core/lanes.cc."""

from tests.emulator.decode.rules import MEMBERS, WHOLE_WARP, Rules
from tests.emulator.syntax import bits

rule = Rules()
SHUFFLES = ("up", "down", "bfly", "idx")
VOTES = ("all.pred", "any.pred", "uni.pred", "ballot.b32")
REDUCTIONS = ("add", "min", "max", "and", "or", "xor")


def _exchange(e, name, *widths, **fields):
    targets = [e.target(each.strip()) for each in e.operands[0].split("|")]
    inputs = [e.value(text, width) for text, width in zip(e.operands[1:], (*widths, 32), strict=True)]
    e.emit(name, targets, inputs, collective=MEMBERS, **fields)


@rule(f"shfl.sync <mode:{'|'.join(SHUFFLES)}> .b32")
def _shuffle(e, mode):
    _exchange(e, "shuffle", 32, 32, 32, mode=SHUFFLES.index(mode))


@rule(f"vote.sync <mode:{'|'.join(VOTES)}>")
def _vote(e, mode):
    _exchange(e, "vote", 1, mode=VOTES.index(mode))


@rule("match <mode:any|all> .sync <kind:b32|b64>")
def _match(e, mode, kind):
    _exchange(e, "match", bits(kind), mode=mode == "all")


@rule("redux.sync <mode:add|min|max> <kind:[us]32>")
@rule("redux.sync <mode:and|or|xor> <kind:b32>")
def _reduce(e, mode, kind):
    _exchange(e, "reduce", 32, mode=REDUCTIONS.index(mode), is_signed=kind == "s32")


@rule("elect.sync")
def _elect(e):
    _exchange(e, "elect")


@rule("activemask.b32")
def _active_mask(e):
    e.emit("active_mask", [e.target(e.operands[0])])


@rule("movmatrix.sync.aligned.m8n8.trans.b16")
def _transpose(e):
    e.emit("transpose_matrix", [e.target(e.operands[0])], [e.value(e.operands[1])], collective=WHOLE_WARP)
