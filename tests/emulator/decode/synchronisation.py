"""Branches, barriers and fences."""

from tests.emulator.decode.rules import BLOCK, MEMBERS, SPACES, WHOLE_WARP, Rules, ordering

rule = Rules()
BARRIER_MODES = ("sync", "arrive", "red.popc", "red.and", "red.or")  # as in core/ordering.cc
MBARRIER = "<space:shared|shared::cta|shared::cluster> .b64"


def _label(e, name):
    return e.statement.scope.declaring("labels", name).labels[name]


@rule("bra <uniform:uni>?")
def _branch(e, uniform):
    e.emit("branch", target=_label(e, e.operands[0]), mode=bool(uniform))


@rule("brx.idx (?:.uni)?")
def _branch_by_index(e):
    index, name = e.operands
    e.emit("branch_by_index", [], [e.value(index)])
    labels = e.statement.scope.declaring("label_lists", name).label_lists[name]
    e.instructions[-1].offsets += [_label(e, label) for label in labels]


@rule("ret|exit")
def _exit(e):
    e.emit("exit")


@rule("trap")
def _trap(e):
    e.emit("trap")


@rule("nanosleep.u32")
def _sleep(e):
    e.emit("sleep", [], [e.value(e.operands[0])])


@rule("griddepcontrol <step:wait|launch_dependents>")
def _between_launches(e, step):
    e.emit("wait_for_grid" if step == "wait" else "nothing")


@rule("bar.warp.sync")
def _warp_barrier(e):
    e.emit("warp_barrier", [], [e.value(e.operands[0])], collective=MEMBERS)


@rule("bar(?:rier)? (?:.cta)? <mode:sync|arrive> (?:.aligned)?")
@rule("bar(?:rier)? (?:.cta)? <mode:red.popc> (?:.aligned)? .u32")
@rule("bar(?:rier)? (?:.cta)? <mode:red.and|red.or> (?:.aligned)? .pred")
def _barrier(e, mode):
    targets, operands, votes = [], e.operands, []
    if mode.startswith("red"):
        targets, operands, votes = [e.target(operands[0])], operands[1:-1], [e.value(operands[-1], 1)]
    inputs = [*map(e.value, [*operands, "0"][:2]), *votes]
    e.emit("barrier", targets, inputs, mode=BARRIER_MODES.index(mode), collective=WHOLE_WARP)


@rule("barrier.cluster.arrive <semantics:release|relaxed>? (?:.aligned)?")
def _cluster_arrive(e, semantics):
    e.emit("cluster_arrive", collective=WHOLE_WARP, **ordering(semantics or "release", "cluster"))


@rule("barrier.cluster.wait (?:.acquire)? (?:.aligned)?")
def _cluster_wait(e):
    e.emit("cluster_wait", collective=WHOLE_WARP, **ordering("acquire", "cluster"))


@rule("fence <semantics:sc|acq_rel|acquire|release>? <scope:cta|cluster|gpu|sys>")
@rule("membar <scope:cta|gl|sys>")
def _fence(e, scope, semantics=None):
    e.emit("fence", **ordering(semantics or "acq_rel", scope))


@rule("fence.mbarrier_init.release.cluster")
def _fence_for_mbarriers(e):
    e.emit(
        "fence", release=True, scope=BLOCK
    )  # Other blocks learn that the initialisation is over, and no more.


@rule("fence.proxy.async <space:global|shared::cta|shared::cluster>?")
def _proxy_fence(e, space):
    e.emit("proxy_fence", space=SPACES[space])


@rule("setmaxnreg <action:inc|dec> .sync.aligned.u32")
def _register_budget(e, action):
    e.emit("set_register_budget", mode=action == "inc", count=int(e.operands[0], 0), collective=WHOLE_WARP)


@rule(f"mbarrier <step:init|inval> {MBARRIER}")
def _initialise(e, step, space):
    address, *count = e.operands
    e.emit(f"mbarrier_{step}", [], [e.address(address), *map(e.value, count)], space=SPACES[space])


_ORDERED = "(?: <semantics:release|acquire|relaxed> <scope:cta|cluster> )?"


@rule(f"mbarrier.arrive <variant:expect_tx|noComplete>? {_ORDERED} {MBARRIER}")
def _arrive(e, variant, semantics, scope, space):
    state, address, number = [*e.operands, "1"][:3]
    counts = ("1", number) if variant == "expect_tx" else (number, "0")
    fields = {"mode": variant == "noComplete", "space": SPACES[space]} | ordering(
        semantics or "release", scope or "cta"
    )
    e.emit("mbarrier_arrive", [e.target(state, 64)], [e.address(address), *map(e.value, counts)], **fields)


@rule(f"mbarrier.expect_tx (?:.relaxed.(?:cta|cluster))? {MBARRIER}")
def _expect(e, space):
    address, size = e.operands
    e.emit("mbarrier_arrive", [], [e.address(address), e.constant(0), e.value(size)], space=SPACES[space])


@rule(f"mbarrier <how:test|try>_wait (?:.parity)? {_ORDERED} .shared(?:::cta)?.b64")
def _wait(e, how, semantics, scope):
    done, address, phase = e.operands[:3]
    fields = ordering(semantics or "acquire", scope or "cta")
    e.emit(
        "mbarrier_wait", [e.target(done)], [e.address(address), e.value(phase)], mode=how == "try", **fields
    )
