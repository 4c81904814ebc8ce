// Finds what an address points to, and checks each access against those before it.
#pragma once

#include "machine.h"

inline u64 address(Warp& warp, const Instruction& ins, int operand, int lane) {
  u64 sum = warp.registers.defined(ins.in[operand], lane, "the address") + ins.offsets[operand];
  return warp.registers.wide(ins.in[operand]) ? sum : u32(sum);
}

inline Block& block_at(Warp& warp, u64 shared_address) {
  u64 rank = shared_address >> kRankShift;
  if (rank == u64(warp.block.rank)) return warp.block;
  if (rank >= warp.block.cluster.blocks.size())
    throw Fault{"bounds", "shared address " + str(shared_address) + " is in no block of the cluster"};
  Block& block = warp.block.cluster.blocks[rank];
  if (!block.alive) throw Fault{"bounds", "block " + str(block.id) + " has exited, and its memory with it"};
  return block;
}

[[noreturn]] inline void refuse(const Memory& memory, s64 offset, u64 size, u64 alignment) {
  s64 from = offset - memory.begin;
  std::string bytes = "bytes " + str(from) + " to " + str(from + size) + " of " + memory.name;
  if (offset % alignment) throw Fault{"alignment", bytes + " must start at a multiple of " + str(alignment)};
  throw Fault{"bounds", bytes + ", which has " + str(memory.end - memory.begin)};
}

inline Place place_in(Memory& memory, u64 offset, u64 size, u64 alignment) {
  if (offset < memory.begin || offset > memory.end || offset + size > memory.end || offset & (alignment - 1))
    refuse(memory, offset, size, alignment);
  return {memory, offset};
}

inline void require_grid_wait(Warp& warp) {
  for (auto [agent, time] : warp.block.grid_waits)
    warp.may_use_arrays |= time <= warp.clock.time(warp.block.id, agent, kFinished);
  if (!warp.may_use_arrays)
    throw Fault{"wait", "an access to global memory comes before griddepcontrol.wait"};
}

inline Place locate(Warp& warp, int space, u64 at, u64 size, u64 alignment) {
  if (space == kGeneric && at >> 32 == kSharedWindow >> 32) space = kSharedCluster, at = u32(at);
  if (space >= kShared) {
    Block& block = block_at(warp, u32(at));
    if (space == kShared && &block != &warp.block)
      throw Fault{"bounds", "a shared::cta address points into another block"};
    return place_in(block.shared, at & kSharedOffset, size, alignment);
  }
  u64 nearest = (at + (1ull << (kArrayShift - 1))) >> kArrayShift;
  if (nearest - 1 >= warp.launch.arrays.size())
    throw Fault{"bounds", "global address " + str(at) + " is in no array"};
  if (nearest > 1 && !warp.may_use_arrays) require_grid_wait(warp);
  return place_in(warp.launch.arrays[nearest - 1], at - (nearest << kArrayShift), size, alignment);
}

// One instruction's reads, or its writes. Neighbouring bytes mostly share a history, which is checked once.
class Access {
 public:
  // Who makes the next access. What the whole warp does, or several lanes, is ordered before each of its
  // lanes.
  static constexpr u8 kEveryLane = 32;
  u8 lane = kEveryLane;

  Access(Warp& warp, Event event) : warp_(warp), events_(warp.launch.events), event_(event) {
    event_.access = ++warp.launch.accesses;
  }

  static Event by(Warp& warp, const Instruction& ins, Event::Kind kind, Agent agent, u32 time) {
    bool async = agent != kThread && agent != kCopy;
    u8 scope = agent == kThread ? ins.scope : kWeak;
    return {u32(warp.block.id), u32(warp.agent(agent)), time, u32(ins.pc), kind, scope, async};
  }

  Access(Warp& warp, const Instruction& ins, Event::Kind kind)
      : Access(warp, by(warp, ins, kind, kThread, warp.now)) {}

  [[gnu::always_inline]] void touch(Place place, u64 size) {
    if (!place.memory.history) {
      if (event_.kind == Event::kRead) return;
      throw Fault{"bounds", "a write to " + place.memory.name + ", which is an input"};
    }
    u32* history = &place.memory.history[place.offset];
    u8* lanes = &place.memory.lanes[place.offset];
    u32 differs = 0;
    for (u64 k = 1; k < size; k++) differs |= history[k] ^ history[0];
    if (differs) {
      for (u64 k = 0; k < size; k++) touch_alike({place.memory, place.offset + k}, history + k, lanes + k, 1);
    } else {
      touch_alike(place, history, lanes, size);
    }
  }

  [[gnu::always_inline]] void read(Place place, u64 size, void* data, void* undefined) {
    touch(place, size);
    memcpy(data, place.memory.data + place.offset, size);
    if (place.memory.undefined) memcpy(undefined, place.memory.undefined + place.offset, size);
    else memset(undefined, 0, size);
  }

  [[gnu::always_inline]] void write(Place place, u64 size, const void* data, const void* undefined) {
    touch(place, size);
    if (!place.memory.takes_undefined && any(undefined, size))
      throw Fault{"undefined", "byte " + str(place.offset) + " of " + place.memory.name +
                                   " gets a value that depends on memory or a register that nobody wrote"};
    memcpy(place.memory.data + place.offset, data, size);
    memcpy(place.memory.undefined + place.offset, undefined, size);
  }

  // Mosaic GPU has every warp store a value that all of them hold. Such stores commute.
  bool would_repeat(Place place, u64 size, const void* data, const void* undefined) const {
    Memory& memory = place.memory;
    if (!memory.history || memcmp(memory.data + place.offset, data, size) ||
        memcmp(memory.undefined + place.offset, undefined, size))
      return false;
    return std::all_of(&memory.history[place.offset], &memory.history[place.offset] + size, [&](u32 latest) {
      return events_[latest].write && !events_[events_[latest].write].async;
    });
  }

  static bool any(const void* bytes, u64 size) {
    u8 found = 0;
    for (u64 k = 0; k < size; k++) found |= static_cast<const u8*>(bytes)[k];
    return found;
  }

 private:
  Warp& warp_;
  std::deque<Event>& events_;
  Event event_;
  u32 from_ = ~0u, to_ = 0, written_ = 0;

  bool unordered_lanes_ = false;  // of from_

  [[gnu::always_inline]] void touch_alike(Place place, u32* history, u8* lanes, u64 size) {
    if (*history != from_) {
      to_ = follow(*history, place), from_ = *history;
      unordered_lanes_ = conflicts_within_the_warp(events_[from_]);
    }
    if (unordered_lanes_) check_lanes(place, lanes, size);
    std::fill_n(history, size, to_);
    memset(lanes, event_.kind == Event::kRepeat ? kEveryLane : lane, size);
  }

  bool conflicts_within_the_warp(const Event& last) const {
    u32 agent = last.agent - warp_.agent(kThread);
    if (last.block != u32(warp_.block.id) || (agent != kThread && agent != kCopy)) return false;
    bool conflicts =
        event_.kind == Event::kWrite || (event_.kind == Event::kRead && last.kind == Event::kWrite);
    return conflicts && last.time > warp_.shared_by_lanes[agent] && !both_strong(last);
  }

  void check_lanes(Place place, const u8* lanes, u64 size) const {
    for (u64 k = 0; k < size; k++)
      if (lanes[k] != lane && lanes[k] != kEveryLane)
        throw Fault{"race", "lane " + str(lanes[k]) + " of this warp accessed " +
                                where({place.memory, place.offset + k}) + " (@" + str(events_[from_].pc) +
                                "), and no bar.warp.sync orders that before the other lanes"};
  }

  u32 follow(u32 latest, Place place) {
    Event& last = events_[latest];
    if (last.access == event_.access) return last.successor;
    if (latest == kMbarrierBytes)
      throw Fault{"mbarrier", "an ordinary access to " + where(place) + ", an mbarrier"};
    Event next = event_;
    if (next.kind != Event::kRepeat && last.write && place.memory.checks_order)
      check_last_write(latest, place);
    if (next.kind == Event::kWrite) {
      if (place.memory.checks_order)
        for (u32 k = latest; k != last.write; k = events_[k].previous) check_earlier_use(events_[k], place);
      if (!written_) next.write = events_.size(), written_ = record(next);
      last.successor = written_;
    } else {
      if (next.kind == Event::kRead && last.write && both_strong(events_[last.write]))
        next.kind = Event::kObserved;
      next.previous = latest, next.write = last.write;
      bool same = last.block == next.block && last.agent == next.agent && last.time == next.time &&
                  last.kind == next.kind && last.scope == next.scope;
      last.successor = same ? latest : record(next);
    }
    last.access = event_.access;
    return last.successor;
  }

  u32 record(Event event) {
    event.successor = events_.size();
    events_.push_back(event);
    return event.successor;
  }

  bool both_strong(const Event& other) const {
    return other.scope &&
           std::min(other.scope, event_.scope) >= warp_.launch.distance(other.block, warp_.block.id);
  }

  bool knows(const Event& other, Knowledge knowledge) const {
    return other.time <= warp_.clock.time(other.block, other.agent, knowledge);
  }

  Knowledge needed(const Event& other, const Memory& memory, Knowledge within_a_proxy) const {
    return event_.async && !other.async ? memory.shared ? kFencedShared : kFencedGlobal : within_a_proxy;
  }

  void check_last_write(u32 latest, Place place) const {
    u32 first = events_[latest].write;
    const Event& write = events_[first];
    // A load that has landed may be overwritten, even by a block that could not read it.
    bool is_load = write.async || write.agent % kAgentsPerWarp == kCopy;
    bool landed = is_load && place.memory.shared && event_.kind == Event::kWrite;
    Knowledge need = needed(write, place.memory, landed ? kFinished : kVisible);
    if (knows(write, need) || both_strong(write)) return;
    for (u32 k = latest; k != first; k = events_[k].previous) {
      auto kind = events_[k].kind;
      bool stands_in = kind == Event::kObserved || (kind == Event::kRepeat && event_.kind == Event::kRead);
      if (stands_in && knows(events_[k], need)) return;
    }
    report(write, place, kVisible);
  }

  void check_earlier_use(const Event& use, Place place) const {
    if (!knows(use, needed(use, place.memory, kFinished)) && !both_strong(use)) report(use, place, kFinished);
  }

  static std::string where(Place place) {
    return "byte " + str(place.offset - place.memory.begin) + " of " + place.memory.name;
  }

  [[noreturn]] void report(const Event& other, Place place, Knowledge within_a_proxy) const {
    u32 number = other.agent / kAgentsPerWarp;
    bool load = number >= warp_.block.warps.size();
    bool wrote = other.kind == Event::kWrite || other.kind == Event::kRepeat;
    std::string text = std::string(event_.kind == Event::kRead ? "the read of " : "the write of ") +
                       where(place) + (wrote ? " follows a write by " : " follows a read by ") +
                       (load ? wrote || !place.memory.shared ? "a load to" : "a product of"
                             : "warp " + str(number) + " of") +
                       " block " + str(other.block) + " (@" + str(other.pc) + ")";
    if (knows(other, within_a_proxy))
      throw Fault{"proxy fence", text + " with no fence.proxy.async between them"};
    if (knows(other, kFinished))
      throw Fault{"scope", text + " with no release and acquire at a scope that holds both"};
    if (load || other.agent % kAgentsPerWarp != kThread)
      throw Fault{"wait", text + ", and no wait for that asynchronous operation comes before it"};
    throw Fault{"race", text + ", and nothing orders them"};
  }
};

// A write in the generic proxy, which may repeat what is there.
class Store {
 public:
  Store(Warp& warp, Event event)
      : fresh_(warp, event), repeat_(warp, as_repeat(event)), weak_(!event.scope) {}

  [[gnu::always_inline]] void write(Place place, u64 size, const void* data, const void* undefined,
                                    int lane = Access::kEveryLane) {
    fresh_.lane = lane;
    bool repeats = weak_ && fresh_.would_repeat(place, size, data, undefined);
    (repeats ? repeat_ : fresh_).write(place, size, data, undefined);
  }

 private:
  Access fresh_, repeat_;
  bool weak_;

  static Event as_repeat(Event event) { return event.kind = Event::kRepeat, event; }
};

// Counts each address once, however many lanes of the instruction name it.
class Traffic {
 public:
  bool was_new = false;

  void add(Place place, u64 size, u64 Memory::* counter) {
    const u8* at = place.memory.data + place.offset;
    was_new = at > highest_ || std::find(seen_, seen_ + count_, at) == seen_ + count_;
    if (was_new) seen_[count_++] = at, highest_ = std::max(highest_, at), place.memory.*counter += size;
  }

 private:
  const u8 *seen_[32], *highest_ = nullptr;
  int count_ = 0;
};

// Permutes the 16-byte chunks of a line of `span` bytes, by the address and not by the offset in a buffer.
inline u32 swizzled(u32 address, u32 span) { return address ^ ((address >> 7) & (span / 16 - 1)) << 4; }
