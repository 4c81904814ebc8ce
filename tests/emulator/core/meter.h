// Counts what a launch asks of the hardware. ../meter.py says what each count means.
//
// A value's level is the number of trips to global memory that it has waited for, one after another. The
// assembler moves a load up within its basic block and no further, so at a branch, a barrier or a wait a warp
// rises to the highest level that it has used. All that a block does at one level is a round.
// A plain load of sectors that its block has loaded before is no trip, because L1 has them.
#pragma once

#include <unordered_map>

#include "machine.h"

// The order of each one's fields is in ../meter.py.
struct Weights {
  u64 issue, special, tensor;
};
struct Accesses {
  u64 wavefronts, ideal_wavefronts, sectors, bytes_used, tensor;
};
struct Round {
  u64 block, load_pc, loaded, stored, wavefronts, issue, special, tensor, serial;
};

class Meter {
 public:
  enum Kind : u8 {
    kOther,
    kLoad,  // or an atomic
    kStore,
    kMatrices,
    kCopy,
    kBulkLoad,
    kBulkStore,
    kWgmma,
    kTensorProduct,
    kCommitCopies,
    kWaitForCopies,
    kArriveAfterCopies,
    kMbarrierInit,
    kMbarrierArrive,
    kMbarrierWait,
    kTensorCommit,
    kBarrier,
    kClusterArrive,
    kClusterWait,
    kFence,
    kBranch,
  };

  struct WarpState {
    std::vector<u32> levels;  // by register
    u32 floor = 0, used = 0, copied = 0;
    std::vector<u32> copy_groups;
    std::vector<u64> issued;  // by level
  };

  struct BlockState {
    std::vector<WarpState> warps;
    std::vector<Round> rounds;
    std::unordered_map<u64, u32> cached;  // the level at which each sector arrives
    struct {
      u32 level = 0;
      std::vector<WarpState*> waiting;
    } barriers[16];
  };

  std::vector<Round> rounds;  // of the blocks that have ended

  // `weights` and `accesses` are by instruction.
  Meter(const Program&, const Weights* weights, Accesses* accesses);

  BlockState& state_of(const Block&);
  void finish(const Block&);

  // Executes the instruction, as its handler does, and counts it. `lanes` may be none.
  bool run(BlockState&, Warp&, const Instruction&, Mask lanes);

 private:
  const Program& program_;
  const Weights* weights_;
  Accesses* accesses_;
  std::vector<Kind> kinds_;
  std::map<int, BlockState> blocks_;
  std::map<const Mbarrier*, std::vector<u32>> phases_;  // the level of each
  std::map<int, u32> cluster_levels_;                   // at each cluster's barrier

  Round& add(BlockState&, const Instruction&, u32 level, const Accesses&);
  bool run_with_addresses(BlockState&, Warp&, const Instruction&, Mask, u32& level);
  bool run_with_waits(BlockState&, Warp&, const Instruction&, Mask, u32 level);
  bool run_barrier(BlockState&, Warp&, const Instruction&, Mask);
  void post(const Mbarrier&, u32 phase, u32 level);
};
