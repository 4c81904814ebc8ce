// The state of a launch: its memories, clusters, blocks and warps.
#pragma once

#include "clocks.h"
#include "registers.h"
#include "tensor_memory.h"

// Global array n is at (n + 1) << 40, so that no stray offset reaches another. Array 0 is the parameters.
constexpr int kArrayShift = 40;
constexpr u64 kSharedWindow = 0x7Full << 56;  // where generic addresses see shared memory
constexpr u32 kSharedBase = 1024;             // The first KiB is the system's.
constexpr int kRankShift = 24;                // As on a card, a shared address holds its block's rank.
constexpr int kSharedBaseRows[] = {0, 1};     // These registers hold its first address, in 32 bits and in 64.
constexpr u32 kSharedOffset = (1 << kRankShift) - 1;

inline u32 in_block(u32 rank, u32 address) { return (address & kSharedOffset) | rank << kRankShift; }

struct Free {
  void operator()(void* memory) const { free(memory); }
};

struct Memory {
  std::string name;
  u8* data;
  u8* undefined;  // a bit for each of data's; null if all are defined and none may be written
  u64 begin, end;
  bool shared, takes_undefined;
  std::unique_ptr<u32[], Free> history;  // for each byte, its latest Event; null if it may not be written
  std::unique_ptr<u8[], Free> lanes;     // and the lane that made that access
  u64 bytes_read = 0, bytes_written = 0;
  bool checks_order = true;

  void keep_history() {
    history.reset(static_cast<u32*>(calloc(end + 1, sizeof(u32))));
    lanes.reset(static_cast<u8*>(calloc(end + 1, 1)));
  }
};

struct Place {
  Memory& memory;
  u64 offset;
};

enum Agent { kThread, kWgmma, kCopy, kStoreRead, kStoreWrite, kAgentsPerWarp };

// An access to memory. A byte's events are a list, from its latest back to its last write.
struct Event {
  enum Kind : u8 {
    kRead,
    kWrite,
    kRepeat,    // a write of the value that was there
    kObserved,  // a strong read of a strong write, which orders that write before the reader
  };
  u32 block, agent, time, pc;
  Kind kind;
  u8 scope;
  bool async;  // in the async proxy
  u32 previous = 0, write = 0;
  u32 access = 0, successor = 0;  // The last access to meet this event, and the event that it left.
};
constexpr u32 kUntouched = 0, kMbarrierBytes = 1;  // the first two events

struct Mbarrier {
  int agent;
  Event initialised;
  s64 count, pending, bytes = 0;
  u32 phase = 0;
  u32 seen = 0;    // the phases that some wait has seen complete
  u32 loaded = 0;  // the phases up to the last that had a bulk load
  int loads = 0;   // in flight
  int load_pc = 0;
  Mailbox gathered, completed;
};

struct NamedBarrier {
  int threads = 0, expected = 0, votes = 0, voters = 0;
  u64 arrived = 0;  // a bit for each warp
  Clock clock;
  std::vector<Warp*> waiting;
};

// A warp's asynchronous operations of one kind, in groups numbered from 1.
struct Groups {
  u32 committed = 0, complete = 0;
  u32 last_used = 0;

  u32 join_open() { return last_used = committed + 1; }
  u32 all_but(u32 pending) const { return committed > pending ? committed - pending : 0; }
};

// What the wgmma rules need to know of a register's value.
struct WgmmaUse {
  u32 result_of = 0, operand_of = 0;  // groups
  u32 touched = 0;                    // 1 + the fences before its last ordinary access
  int shape = 0;
  u32 loaded_by = 0;  // a load from tensor memory
};

struct Path {
  int pc;
  Mask lanes;
  bool stalled = false;
};

struct Block;
struct Cluster;
struct Launch;

struct Warp {
  Launch& launch;
  Block& block;
  int number;  // in the block
  std::unique_ptr<Registers> storage;
  Registers& registers;

  Path path{0, kAllLanes};
  std::vector<Path> other_paths;
  Mask alive = kAllLanes;
  u32 priority = 1;
  enum { kReady, kBlocked, kSpinning } state = kReady;
  u64 slept_at = 0;
  bool yields = false, spins = false;  // A handler's requests to the scheduler.
  std::vector<u64> polls;              // since launch.changes was polled_at
  u64 polled_at = 0;

  Clock clock;
  u32 now = 1;
  u32 shared_by_lanes[kAgentsPerWarp] =
      {};                      // Each lane knows its own accesses, and the others' until these times.
  bool may_use_arrays = true;  // is false until griddepcontrol.wait, in a kernel that has one
  Clock fenced[kGpu + 1];      // at the last releasing fence of each scope
  Clock observed[kGpu + 1];    // what an acquiring fence of each scope would add

  enum { kAway, kWaiting, kReleased } at_barrier = kAway;
  u32 barrier_result = 0;
  u32 cluster_arrivals = 0, cluster_waits = 0;
  int register_budget = 0;

  Groups wgmmas, copies, stores;
  u32 copy_time = 1;
  std::vector<u32> copy_times;  // at the end of each group
  u32 wgmma_fences = 0, warpgroup_steps = 0;
  std::vector<WgmmaUse> wgmma_uses;
  TensorAgents tensor;
  Clock at_tensor_fence;  // the last tcgen05.fence::after_thread_sync

  int agent(Agent kind) const { return number * kAgentsPerWarp + kind; }
  void tick() { clock.raise(agent(kThread), ++now); }  // What follows is not part of what was just released.

  void order_lanes() {
    shared_by_lanes[kThread] = now, shared_by_lanes[kCopy] = clock.time(clock.block, agent(kCopy), kVisible);
    tick();
  }
};

struct Block {
  Cluster& cluster;
  int id, rank, index[3];
  std::vector<u8> bytes;  // shared memory, and then its undefined bits
  Memory shared;
  std::deque<Warp> warps;
  std::vector<std::pair<int, u32>> grid_waits;  // the agent and the time of each griddepcontrol.wait
  int alive = 0, agents = 0, free_registers = 0;
  std::map<u32, Mbarrier> mbarriers;
  NamedBarrier barriers[16];
  std::vector<std::vector<u64>> warpgroup_steps;  // what the first warp to get there executed
  std::unique_ptr<TensorMemory> tensor_memory;
};

// The end of an asynchronous copy, which an mbarrier hears of at a random time.
struct Completion {
  Mbarrier* barrier;
  int arrivals, bytes;
  Clock clock;
  const Warp* committer = nullptr;  // of products. One warp's commits end in their order.
  u32 commit = 0;
};

struct Cluster {
  int index[3];
  std::deque<Block> blocks;
  std::vector<Completion> in_flight;
  std::deque<Mailbox> meetings;  // of barrier.cluster
  u64 events = 0;                // A blocked warp looks again when this changes.
  int alive = 0;
};

// The order of these is SETTINGS in ../native.py.
struct Settings {
  s64 grid[3], cluster[3], block[3];
  s64 shared_bytes, registers, resident_blocks, sms, seed, grid_id, instruction_limit, abort_after;
  s64 strict;
};

struct Launch {
  const Program& program;
  Settings settings;
  u64* executed;  // by instruction
  std::vector<Memory> arrays;

  std::deque<Event> events{2};
  u32 accesses = 0;
  struct Flag {
    u32 write;
    Mailbox mailbox;
  };
  std::map<const u8*, Flag> flags;
  u64 changes = 0;  // of anything that a warp can spin on
  u64 instructions = 0, nanoseconds = 0;

  int cluster_size() const { return settings.cluster[0] * settings.cluster[1] * settings.cluster[2]; }
  Scope distance(int a, int b) const {
    return a == b ? kBlock : a / cluster_size() == b / cluster_size() ? kCluster : kGpu;
  }
};

// ordering.cc
void release(Warp&, const Instruction&, Mailbox&);
void acquire(Warp&, const Instruction&, const Mailbox&);
void poll(Warp&, const Instruction&, u64 address);

// mbarriers.cc
struct MbarrierAt {
  Block& block;
  Mbarrier& barrier;
};
MbarrierAt find_mbarrier(Warp&, const Instruction&, u64 shared_address);
void complete(Launch&, Cluster&, const Completion&);

// tensor_memory.cc
void complete_tensor_operations(Warp&, TensorOperation, u32 time);

// warpgroups.cc
void start_wgmma(Warp&, const Instruction&);
void watch_registers(Warp&, const Instruction&);
void keep_step(Warp&, const Instruction&, u64 operand = 0);
