// Runs one warp until it waits or yields. Of lanes that have diverged, those at the earliest instruction go
// first.
#pragma once

#include "meter.h"

inline void leave(Warp& warp) {
  Block& block = warp.block;
  if (warp.stores.complete < warp.stores.last_used)
    throw Fault{"wait", "the warp exits before a bulk store is known to have read shared memory"};
  block.cluster.events++, block.cluster.alive--;
  if (--block.alive) return;
  if (auto& memory = block.tensor_memory; memory && !memory->allocations.empty())
    throw Fault{"tensor memory",
                "the block exits without freeing an allocation (@" + str(memory->allocation_pc) + ")"};
  for (auto& [offset, barrier] : block.mbarriers) {
    if (barrier.seen < barrier.loaded)
      throw Fault{"wait", "the block exits without a wait for a load (@" + str(barrier.load_pc) + ")"};
    for (const Completion& each : block.cluster.in_flight)
      if (each.barrier == &barrier && each.committer && &each.committer->block != &block)
        throw Fault{"wait", "the block exits without a wait for another's tcgen05.commit"};
  }
}

// Leaves the warp's path with only `lanes`; the rest go on to the next instruction.
inline void split(Warp& warp, Mask lanes) {
  if (Mask rest = warp.path.lanes & ~lanes) warp.other_paths.push_back({warp.path.pc, rest});
  warp.path.lanes = lanes;
}

HANDLER(branch) {
  if (ins.mode && lanes != warp.path.lanes) throw Fault{"divergence", "the lanes disagree at bra.uni"};
  split(warp, lanes), warp.path.pc = ins.target;
  return true;
}

// in: the index. offsets: after the index's own, the targets.
HANDLER(branch_by_index) {
  split(warp, lanes);
  FOR_LANES (lane, lanes) {
    u64 index = warp.registers.defined(ins.in[0], lane, "the branch");
    if (index + 1 >= ins.offsets.size()) throw Fault{"bounds", "branch target " + str(index)};
    warp.other_paths.push_back({int(ins.offsets[index + 1]), 1u << lane});
  }
  warp.path.lanes = 0;
  return true;
}

HANDLER(exit) {
  split(warp, lanes), warp.path.lanes = 0;
  if (!(warp.alive &= ~lanes)) leave(warp);
  return true;
}

HANDLER(trap) { throw Fault{"trap", "the kernel trapped"}; }

HANDLER(nothing) { return true; }

HANDLER(sleep) {
  warp.launch.nanoseconds += warp.registers.defined(ins.in[0], std::countr_zero(lanes), "the time");
  return warp.yields = true;
}

// The lanes that a collective instruction needs, beyond those that are at it.
inline Mask missing(Warp& warp, const Instruction& ins, Mask lanes) {
  if (ins.collective == kAlone || lanes == warp.alive) return 0;
  Mask needed = ins.collective == kWholeWarp ? kAllLanes : 0;
  if (!needed)
    FOR_LANES (lane, lanes) needed |= warp.registers.defined(ins.in.back(), lane, "the membermask");
  return needed & warp.alive & ~lanes;
}

inline Mask guarded(Warp& warp, const Instruction& ins, Mask lanes) {
  if (ins.guard < 0) return lanes;
  warp.registers.require_defined(ins.guard, lanes, "the predicate");
  return lanes & (warp.registers.nonzero(ins.guard) ^ (ins.negated ? kAllLanes : 0));
}

// Returns false if every path that could go on has stalled.
inline bool choose_path(Warp& warp) {
  auto& paths = warp.other_paths;
  if (warp.path.lanes) paths.push_back(warp.path);
  std::sort(paths.begin(), paths.end(), [](Path a, Path b) { return a.pc < b.pc; });
  for (size_t k = paths.size(); k-- > 1;)
    if (paths[k].pc == paths[k - 1].pc) paths[k - 1].lanes |= paths[k].lanes, paths.erase(paths.begin() + k);
  auto chosen = std::find_if(paths.begin(), paths.end(), [&](Path path) {
    const Instruction& ins = warp.launch.program.code[path.pc];
    Mask lanes = ins.collective ? guarded(warp, ins, path.lanes) : 0;
    return !path.stalled && !(lanes && missing(warp, ins, lanes));
  });
  if (chosen == paths.end())
    chosen = std::find_if(paths.begin(), paths.end(), [](Path path) { return path.stalled; });
  if (chosen == paths.end())
    throw Fault{"divergence",
                "some lanes wait at @" + str(paths[0].pc) + " and others at @" + str(paths.back().pc)};
  warp.path = *chosen, paths.erase(chosen);
  return !warp.path.stalled;
}

inline void run_warp(Warp& warp, Meter* meter) {
  Launch& launch = warp.launch;
  Meter::BlockState* metered = meter ? &meter->state_of(warp.block) : nullptr;
  const Instruction* code = launch.program.code.data();
  bool spinning = false;
  warp.state = Warp::kReady, warp.path.stalled = false;
  for (Path& path : warp.other_paths) path.stalled = false;
  int pc = warp.path.pc;
  try {
    for (int quantum = 0; quantum < 4096 && warp.alive; quantum++) {
      if (warp.other_paths.empty() ? warp.path.stalled : !choose_path(warp)) {
        warp.state = spinning ? Warp::kSpinning : Warp::kBlocked;
        warp.slept_at = spinning ? launch.changes : warp.block.cluster.events;
        return;
      }
      const Instruction& ins = code[pc = warp.path.pc++];
      Mask lanes = guarded(warp, ins, warp.path.lanes);
      if (lanes && missing(warp, ins, lanes))
        throw Fault{"divergence", "only some of the lanes execute a collective instruction"};
      if (lanes && ins.watched) watch_registers(warp, ins);
      if (meter ? !meter->run(*metered, warp, ins, lanes) : lanes && !ins.run(warp, ins, lanes)) {
        warp.path.pc = pc, warp.path.stalled = true;
        continue;
      }
      launch.executed[pc]++, launch.instructions++;
      if (!warp.yields) continue;
      warp.yields = false;
      if (!warp.spins) return;
      warp.spins = false, warp.path.stalled = spinning = true;
    }
  } catch (Fault& fault) {
    fault.text += "\nin warp " + str(warp.number) + " of block " + str(warp.block.id) + ": @" + str(pc);
    throw;
  }
}
