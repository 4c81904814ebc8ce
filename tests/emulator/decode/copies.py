"""Asynchronous copies, and the waits for them."""

import re

from tests.emulator.decode.rules import GLOBAL, SHARED, Rules
from tests.emulator.operands import members

rule = Rules()
HINT = "<hint:L2::cache_hint>?"
TENSOR = "(?:.tensor <rank:[1-5]>d)?"


@rule(f"cp.async <level:ca|cg> .shared(?:::cta)?.global {HINT} (?:.L2::(?:64|128|256)B)?")
def _copy(e, level, hint):
    target, source, size, *partial = e.operands[:-1] if hint else e.operands
    if int(size, 0) not in ((16,) if level == "cg" else (4, 8, 16)):
        raise ValueError(f"a copy of {size} bytes")
    read = e.value(size)
    if partial:
        scope = e.statement.scope.declaring("registers", name := partial[0].lstrip("!"))
        ignores = scope and scope.registers[name] == 1
        read = (
            e.apply("selp.b32", e.constant(0), read, e.value(partial[0], 1))
            if ignores
            else e.value(partial[0])
        )
    e.emit("copy", [], [e.address(target), e.address(source), read], size=int(size, 0))


@rule("cp.async.commit_group")
def _commit(e):
    e.emit("commit_copies")


@rule("cp.async.wait_group")
def _wait(e):
    e.emit("wait_for_copies", count=int(e.operands[0], 0))


@rule("cp.async.wait_all")
def _wait_for_all(e):
    e.emit("commit_copies")
    e.emit("wait_for_copies")


@rule("cp.async.mbarrier.arrive <counted:noinc>? .shared(?:::cta)?.b64")
def _arrive(e, counted):
    e.emit("arrive_after_copies", [], [e.address(e.operands[0])], mode=bool(counted))


def _far(e, text, rank, rest):
    """The address in global memory or of the tensor map, and then the size or the coordinates."""
    if not rank:
        return e.address(text), [e.value(rest.pop(0))]
    descriptor, *coordinates = re.findall(r"[^\s,\[\]{}]+", text)
    return e.address(descriptor), [e.value(each) for each in coordinates]


@rule(
    f"""cp.async.bulk {TENSOR} .shared::(?:cluster|cta) <source:global|shared::cta> (?:.tile)?
    .mbarrier::complete_tx::bytes
    (?: <multicast:multicast::cluster> | (?:.L2::cache_hint)? <pair:cta_group::2> )? (?:.L2::cache_hint)?"""
)
def _bulk_load(e, rank, source, multicast, pair):
    near, far, *rest = e.operands
    far, extent = _far(e, far, rank, rest)
    inputs = [e.address(near), far, e.address(rest[0]), e.value(rest[1] if multicast else "0", 16), *extent]
    space = GLOBAL if source == "global" else SHARED
    e.emit("bulk_load", [], inputs, count=int(rank or 0), mode=2 if pair else bool(multicast), space=space)


@rule(
    """clusterlaunchcontrol.try_cancel.async (?:.shared::cta)? .mbarrier::complete_tx::bytes
    <everyone:multicast::cluster::all>? .b128"""
)
def _try_cancel(e, everyone):
    e.emit("try_cancel", [], list(map(e.address, e.operands)), mode=bool(everyone))


@rule("mov.b128")
def _hold_the_answer(e):
    """Only the rule below takes such a register, so a word of the answer stands for all of it."""
    low, _ = members(e.operands[1])
    e.emit("mov.b32", [e.target(e.operands[0])], [e.value(low)])


@rule("clusterlaunchcontrol.query_cancel.(?:is_canceled.pred|get_first_ctaid::[xyz].b32).b128")
def _read_the_answer(e):
    e.emit("mov.b32", [e.target(e.operands[0])], [e.value(e.operands[1])])


@rule(f"cp.async.bulk {TENSOR} .global.shared::cta (?:.tile)? .bulk_group {HINT}")
def _bulk_store(e, rank, hint):
    far, near, *rest = e.operands
    far, extent = _far(e, far, rank, rest)
    e.emit(
        "bulk_store", [], [e.address(near), far, e.constant(0), e.constant(0), *extent], count=int(rank or 0)
    )


@rule("cp.async.bulk.commit_group")
def _commit_stores(e):
    e.emit("commit_stores")


@rule("cp.async.bulk.wait_group <read:read>?")
def _wait_for_stores(e, read):
    e.emit("wait_for_stores", count=int(e.operands[0], 0), mode=bool(read))


@rule("cp.async.bulk.prefetch.L2.global (?:.L2::cache_hint)?")
def _bulk_prefetch(e):
    e.emit("bulk_prefetch", [], [e.address(e.operands[0]), e.value(e.operands[1])])


@rule("cp.async.bulk.prefetch.tensor.[1-5]d.L2.global (?:.tile)? (?:.L2::cache_hint)?")
def _tensor_prefetch(e):
    e.emit("nothing")
