// Fences, release and acquire, and the barriers of a block and of a cluster.
#include "machine.h"

void release(Warp& warp, const Instruction& ins, Mailbox& mailbox) {
  for (int scope = ins.release ? ins.scope + 1 : kBlock; scope <= kGpu; scope++)
    if (warp.fenced[scope].block >= 0) mailbox.post(warp.fenced[scope], scope);
  if (ins.release) mailbox.post(warp.clock, ins.scope), warp.tick();
}

// At too narrow a scope a message still says that the sender's reads are over. CUTLASS and JAX both rely on
// that, when they free a buffer for another block's multicast with an arrival at the default scope.
void acquire(Warp& warp, const Instruction& ins, const Mailbox& mailbox) {
  for (auto& [clock, scope] : mailbox.messages) {
    Scope distance = warp.launch.distance(clock.block, warp.block.id);
    if (scope >= distance && ins.acquire && ins.scope >= distance) {
      warp.clock.join(clock);
      continue;
    }
    if (scope >= distance) warp.observed[distance].join(clock);
    if (distance > kBlock) (ins.acquire ? warp.clock : warp.observed[kBlock]).join(clock.only_finished());
  }
}

// A warp that looks twice at something that cannot have changed is spinning.
void poll(Warp& warp, const Instruction& ins, u64 address) {
  if (warp.polled_at != warp.launch.changes) warp.polls.clear(), warp.polled_at = warp.launch.changes;
  u64 key = address * 1000003 + ins.pc;
  warp.yields = true;
  warp.spins = std::find(warp.polls.begin(), warp.polls.end(), key) != warp.polls.end();
  if (!warp.spins) warp.polls.push_back(key);
}

HANDLER(fence) {
  if (ins.acquire)
    for (int scope = kBlock; scope <= ins.scope; scope++) warp.clock.join(warp.observed[scope]);
  if (ins.release) warp.fenced[ins.scope] = warp.clock, warp.tick();
  return true;
}

HANDLER(proxy_fence) {
  if (ins.space != kGlobal) warp.clock.fence_proxy(kFencedShared);
  if (ins.space <= kGlobal) warp.clock.fence_proxy(kFencedGlobal);
  warp.tick();
  return true;
}

enum BarrierMode { kSync, kArrive, kCountVotes, kAllVote, kAnyVotes };

static void open_if_full(Block& block, NamedBarrier& barrier, int mode) {
  if (barrier.threads < (barrier.expected ? barrier.expected : 32 * block.alive)) return;
  for (Warp* warp : barrier.waiting) {
    warp->clock.join(barrier.clock);
    warp->at_barrier = Warp::kReleased;
    warp->barrier_result = mode == kAllVote    ? barrier.votes == barrier.voters
                           : mode == kAnyVotes ? barrier.votes > 0
                                               : barrier.votes;
  }
  barrier = {};
  block.cluster.events++;
}

// in: the barrier, the threads (0 is all), and a vote.
HANDLER(barrier) {
  Registers& registers = warp.registers;
  int lane = std::countr_zero(lanes);
  u64 number = registers.defined(ins.in[0], lane, "the barrier");
  int expected = registers.defined(ins.in[1], lane, "the thread count");
  if (number > 15 || expected % 32)
    throw Fault{"barrier", "barrier " + str(number) + " of " + str(expected) + " threads"};
  NamedBarrier& barrier = warp.block.barriers[number];
  if (warp.at_barrier == Warp::kAway) {
    auto all = [&](int threads) { return threads ? threads : 32 * int(warp.block.warps.size()); };
    if (!barrier.threads) barrier.expected = expected, barrier.clock = Clock(warp.block.id);
    if (all(barrier.expected) != all(expected))
      throw Fault{"barrier",
                  "barrier " + str(number) + " is in use for " + str(all(barrier.expected)) + " threads"};
    // A warp that arrives and then waits counts twice. FlashAttention's turns and its epilogue rely on that.
    if (barrier.arrived >> warp.number & 1 && ins.mode == kArrive)
      throw Fault{"barrier", "the warp arrives twice at barrier " + str(number) + " before it opens"};
    barrier.threads += 32, barrier.arrived |= 1ull << warp.number;
    barrier.clock.join(warp.clock), warp.tick();
    if (ins.mode >= kCountVotes) {
      registers.require_defined(ins.in[2], lanes, "the vote");
      barrier.votes += std::popcount(registers.nonzero(ins.in[2]) & lanes),
          barrier.voters += std::popcount(lanes);
    }
    if (ins.mode != kArrive) barrier.waiting.push_back(&warp), warp.at_barrier = Warp::kWaiting;
  }
  if (warp.at_barrier != Warp::kReleased) open_if_full(warp.block, barrier, ins.mode);
  if (warp.at_barrier == Warp::kWaiting) return false;
  warp.at_barrier = Warp::kAway, warp.yields = true;
  if (ins.mode != kArrive) warp.order_lanes();
  if (ins.mode >= kCountVotes)
    FOR_LANES (each, lanes) registers.set(ins.out[0], each, {warp.barrier_result});
  return true;
}

// Mosaic GPU frees tensor memory after a relaxed arrival, so even that says which uses of it are complete.
HANDLER(cluster_arrive) {
  Cluster& cluster = warp.block.cluster;
  if (warp.cluster_arrivals != warp.cluster_waits && warp.launch.settings.strict)
    throw Fault{"barrier", "the warp arrives twice at the cluster's barrier"};
  if (cluster.meetings.size() == warp.cluster_arrivals) cluster.meetings.emplace_back();
  Mailbox& meeting = cluster.meetings[warp.cluster_arrivals++];
  release(warp, ins, meeting);
  if (warp.tensor.first >= 0) {
    Clock complete(warp.block.id);
    for (auto operation : {kTensorLoad, kTensorStore})
      complete.raise(warp.tensor.waited(operation), warp.tensor.complete[operation]);
    meeting.post(complete, kCluster);
  }
  cluster.events++;
  return true;
}

HANDLER(cluster_wait) {
  Cluster& cluster = warp.block.cluster;
  for (Block& block : cluster.blocks)
    for (Warp& other : block.warps)
      if (other.alive && other.cluster_arrivals <= warp.cluster_waits) return false;
  acquire(warp, ins, cluster.meetings[warp.cluster_waits++]);
  warp.order_lanes();
  return warp.yields = true;
}

// mode: 1 to increase.
HANDLER(set_register_budget) {
  int more = ins.count - warp.register_budget;
  if (ins.count < 24 || ins.count > 256 || ins.count % 8 || (ins.mode ? more < 0 : more > 0))
    throw Fault{"registers", "the warp has " + str(warp.register_budget) + " registers a thread"};
  if (more > warp.block.free_registers) return false;
  if (warp.launch.settings.strict) keep_step(warp, ins);
  warp.block.free_registers -= more, warp.register_budget = ins.count;
  warp.block.cluster.events++;
  return true;
}

HANDLER(warp_barrier) {
  warp.order_lanes();
  return true;
}

// Launches never overlap here. On a GPU, this one may start while the last still writes its operands.
HANDLER(wait_for_grid) {
  warp.block.grid_waits.emplace_back(warp.agent(kThread), warp.now);
  return true;
}
