// The rules around wgmma: its fence, its groups, and the registers that are its own while it is in flight.
//
// LLVM copies an accumulator between virtual registers at will, and ptxas removes the copies. So the rules
// follow a value through moves.
#include "machine.h"

// The four warps of a warpgroup must execute the same instructions of this kind, on the same descriptors.
void keep_step(Warp& warp, const Instruction& ins, u64 operand) {
  if (size_t(warp.number | 3) >= warp.block.warps.size())
    throw Fault{"divergence", "the warpgroup is not whole"};
  auto& steps = warp.block.warpgroup_steps[warp.number / 4];
  u64 step = operand << 20 ^ (operand >> 44) << 20 ^ ins.pc;
  if (warp.warpgroup_steps == steps.size()) steps.push_back(step);
  u64 first = steps[warp.warpgroup_steps++];
  if (first != step)
    throw Fault{"divergence", "another warp of the warpgroup executed @" + str(first & 0xFFFFF) +
                                  " here, or had other descriptors"};
}

static void require_complete(Warp& warp, u32 group, const char* what) {
  if (group > warp.wgmmas.complete)
    throw Fault{"wgmma wait", std::string(what) + " before the wait for its wgmma"};
}

void watch_registers(Warp& warp, const Instruction& ins) {
  auto& uses = warp.wgmma_uses;
  if (ins.renames) {
    WgmmaUse moved;
    for (int r : ins.in) {
      if (uses[r].result_of >= moved.result_of)
        moved.result_of = uses[r].result_of, moved.shape = uses[r].shape;
      moved.touched = std::max(moved.touched, uses[r].touched);
      moved.loaded_by = std::max(moved.loaded_by, uses[r].loaded_by);
    }
    int to = ins.out[0];
    bool same =
        ins.in.size() == 1 && !memcmp(warp.registers.row(to), warp.registers.row(ins.in[0]), sizeof(Row));
    if (same) moved.operand_of = uses[to].operand_of;
    else require_complete(warp, uses[to].operand_of, "a register of A is overwritten");
    uses[to] = moved;
    return;
  }
  for (int r : ins.in) {
    require_complete(warp, uses[r].result_of, "an accumulator is read");
    if (uses[r].result_of) uses[r].touched = warp.wgmma_fences + 1;
    // The use of a register waits for its load, and FlashAttention-4 has no other wait for one.
    if (uses[r].loaded_by > warp.tensor.complete[kTensorLoad])
      complete_tensor_operations(warp, kTensorLoad, uses[r].loaded_by);
  }
  for (int r : ins.out) {
    require_complete(warp, uses[r].result_of, "an accumulator is overwritten");
    require_complete(warp, uses[r].operand_of, "a register of A is overwritten");
    uses[r] = {.touched = warp.wgmma_fences + 1};
  }
}

void start_wgmma(Warp& warp, const Instruction& ins) {
  auto fenced = [&](int r, const char* what) -> WgmmaUse& {
    if (!warp.wgmma_fences || warp.wgmma_uses[r].touched > warp.wgmma_fences)
      throw Fault{"wgmma fence", std::string("no wgmma.fence since the last access to ") + what};
    return warp.wgmma_uses[r];
  };
  u32 group = warp.wgmmas.join_open();
  for (size_t k = 2; ins.in.size() == 6 && k < 6; k++) {
    WgmmaUse& use = fenced(ins.in[k], "a register of A");
    require_complete(warp, use.result_of, "an accumulator is read");
    use.operand_of = group;
  }
  for (int r : ins.out) {
    WgmmaUse& use = fenced(r, "the accumulator");
    if (use.shape != int(ins.out.size()))
      require_complete(warp, use.result_of, "an accumulator changes shape");
    use.result_of = group, use.shape = ins.out.size();
  }
}

HANDLER(wgmma_fence) {
  keep_step(warp, ins);
  return ++warp.wgmma_fences;
}

HANDLER(wgmma_commit) {
  keep_step(warp, ins);
  warp.block.cluster.events++;
  return ++warp.wgmmas.committed;
}

// A group is the warpgroup's, so one warp's wait covers what all four read.
HANDLER(wgmma_wait) {
  u32 groups = warp.wgmmas.all_but(ins.count);
  size_t first = warp.number & ~3, end = std::min(first + 4, warp.block.warps.size());
  for (size_t k = first; k < end; k++)
    if (warp.block.warps[k].wgmmas.committed < groups) return false;
  keep_step(warp, ins);
  for (size_t k = first; k < end; k++) warp.clock.raise(warp.block.warps[k].agent(kWgmma), groups);
  warp.wgmmas.complete = std::max(warp.wgmmas.complete, groups);
  return true;
}
