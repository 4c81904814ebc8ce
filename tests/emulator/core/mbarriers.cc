// The barriers in shared memory, which count arrivals and bytes.
#include "access.h"

constexpr s64 kMbarrierLimit = (1 << 20) - 1;

MbarrierAt find_mbarrier(Warp& warp, const Instruction& ins, u64 at) {
  Block& block = block_at(warp, u32(at));
  auto found = block.mbarriers.find(at & kSharedOffset);
  if (found == block.mbarriers.end()) throw Fault{"mbarrier", "no mbarrier has been initialised there"};
  const Event& start = found->second.initialised;
  if (start.time > warp.clock.time(start.block, start.agent, kFinished))
    throw Fault{"race", "nothing orders this after the mbarrier's initialisation (@" + str(start.pc) + ")"};
  return {block, found->second};
}

static void update(Launch& launch, Cluster& cluster, Mbarrier& barrier, s64 arrivals, s64 bytes) {
  barrier.pending -= arrivals, barrier.bytes += bytes;
  if (barrier.pending < 0 || barrier.pending > kMbarrierLimit || std::abs(barrier.bytes) > kMbarrierLimit)
    throw Fault{"mbarrier", "an mbarrier awaits " + str(barrier.pending) + " arrivals and " +
                                str(barrier.bytes) + " bytes"};
  if (barrier.pending || barrier.bytes) return;
  if (barrier.loads)
    throw Fault{"mbarrier", "a phase ends without the bytes of a load (@" + str(barrier.load_pc) + ")"};
  barrier.phase++, barrier.pending = barrier.count, barrier.completed = barrier.gathered;
  cluster.events++, launch.changes++;
}

void complete(Launch& launch, Cluster& cluster, const Completion& completion) {
  if (completion.arrivals) completion.barrier->gathered.post(completion.clock, kBlock);
  else completion.barrier->loads--;
  update(launch, cluster, *completion.barrier, completion.arrivals, -completion.bytes);
}

// in: the address and the count.
HANDLER(mbarrier_init) {
  FOR_LANES (lane, lanes) {
    Place place = locate(warp, ins.space, address(warp, ins, 0, lane), 8, 8);
    s64 count = warp.registers.defined(ins.in[1], lane, "the count");
    if (count < 1 || count > kMbarrierLimit) throw Fault{"mbarrier", "a count of " + str(count)};
    if (warp.launch.settings.strict || !warp.block.mbarriers.contains(place.offset))
      Access(warp, ins, Event::kWrite).touch(place, 8);
    std::fill_n(&place.memory.history[place.offset], 8, kMbarrierBytes);
    Event event = Access::by(warp, ins, Event::kWrite, kThread, warp.now);
    warp.block.mbarriers[place.offset] = {warp.block.agents++, event, count, count};
  }
  return true;
}

HANDLER(mbarrier_inval) {
  FOR_LANES (lane, lanes) {
    u64 at = address(warp, ins, 0, lane);
    Mbarrier* barrier = &find_mbarrier(warp, ins, at).barrier;
    for (auto& completion : warp.block.cluster.in_flight)
      if (completion.barrier == barrier) throw Fault{"wait", "a copy has yet to complete on the mbarrier"};
    Place place = locate(warp, ins.space, at, 8, 8);
    std::fill_n(&place.memory.history[place.offset], 8, kUntouched);
    std::fill_n(place.memory.undefined + place.offset, 8, 0xFF);
    warp.block.mbarriers.erase(place.offset);
  }
  return true;
}

// in: the address, the arrivals and the bytes to expect. out: the phase. mode: 1 if it may not end the phase.
HANDLER(mbarrier_arrive) {
  Mbarrier* last = nullptr;
  FOR_LANES (lane, lanes) {
    auto [block, barrier] = find_mbarrier(warp, ins, address(warp, ins, 0, lane));
    if (&block != &warp.block && ins.space == kShared)
      throw Fault{"bounds", "the mbarrier is another block's"};
    s64 arrivals = warp.registers.defined(ins.in[1], lane, "the count");
    s64 bytes = warp.registers.defined(ins.in[2], lane, "the byte count");
    u32 phase = barrier.phase;
    if (arrivals && &barrier != last) release(warp, ins, (last = &barrier)->gathered);
    update(warp.launch, block.cluster, barrier, arrivals, bytes);
    if (ins.mode && barrier.phase != phase) throw Fault{"mbarrier", "a noComplete arrival ends the phase"};
    if (!ins.out.empty()) warp.registers.set(ins.out[0], lane, {phase});
  }
  return warp.yields = true;
}

// in: the address, and the phase or its parity. mode: 1 to block until it ends.
HANDLER(mbarrier_wait) {
  Mbarrier *barriers[32], *last = nullptr;
  Mask ended = 0;
  u64 at = 0;
  FOR_LANES (lane, lanes) {
    u64 here = address(warp, ins, 0, lane);
    if (!last || here != at) last = &find_mbarrier(warp, ins, at = here).barrier;
    barriers[lane] = last;
    ended |= ((last->phase ^ warp.registers.defined(ins.in[1], lane, "the phase")) & 1) << lane;
    if (ins.mode && !(ended >> lane & 1)) return false;
  }
  if (&block_at(warp, u32(at)) != &warp.block) throw Fault{"bounds", "the mbarrier is another block's"};
  last = nullptr;
  FOR_LANES (lane, ended) {
    if (barriers[lane] == last) continue;
    last = barriers[lane], last->seen = last->phase;
    acquire(warp, ins, last->completed);
    (ins.acquire ? warp.clock : warp.observed[kBlock]).raise(last->agent, last->phase);
  }
  FOR_LANES (lane, lanes) warp.registers.set(ins.out[0], lane, {ended >> lane & 1});
  if (ended) warp.order_lanes();
  if (ended != lanes) poll(warp, ins, at);
  return true;
}

// Arrives when the warp's cp.asyncs so far are complete. mode: 1 if the barrier's count includes this
// arrival.
HANDLER(arrive_after_copies) {
  Clock clock(warp.block.id);
  clock.raise(warp.agent(kCopy), warp.copy_time++);
  clock.fence_proxy(kFencedShared);  // FlashAttention's wgmma reads such copies with no fence.
  Cluster& cluster = warp.block.cluster;
  Mbarrier* last = nullptr;
  FOR_LANES (lane, lanes) {
    Mbarrier& barrier = find_mbarrier(warp, ins, address(warp, ins, 0, lane)).barrier;
    if (!ins.mode) update(warp.launch, cluster, barrier, -1, 0);
    if (&barrier != last) cluster.in_flight.push_back({last = &barrier, 0, 0, clock});
    cluster.in_flight.back().arrivals++;
  }
  return warp.yields = true;
}
