// cp.async, and the bulk and tensor copies of the TMA.
//
// The bytes move when a copy starts, and only its completion comes later. No kernel can tell: until it has
// waited, any access to those bytes is a fault.
#include "access.h"

// in: the target, the source, and how many of its bytes to read. The rest are zeros.
HANDLER(copy) {
  Access source(warp, Access::by(warp, ins, Event::kRead, kCopy, warp.copy_time));
  Store target(warp, Access::by(warp, ins, Event::kWrite, kCopy, warp.copy_time));
  Traffic traffic;
  FOR_LANES (lane, lanes) {
    u8 data[16] = {}, undefined[16] = {};
    u64 size = warp.registers.defined(ins.in[2], lane, "the size");
    if (size > u64(ins.size)) throw Fault{"bounds", "a source of " + str(size) + " bytes"};
    if (size) {
      Place place = locate(warp, kGlobal, address(warp, ins, 1, lane), size, ins.size);
      source.lane = lane, traffic.add(place, size, &Memory::bytes_read);
      size == 16 ? source.read(place, 16, data, undefined) : source.read(place, size, data, undefined);
    }
    Place place = locate(warp, kShared, address(warp, ins, 0, lane), ins.size, ins.size);
    ins.size == 16 ? target.write(place, 16, data, undefined, lane)
                   : target.write(place, ins.size, data, undefined, lane);
  }
  return true;
}

HANDLER(commit_copies) {
  warp.copies.committed++, warp.copy_times.push_back(warp.copy_time++);
  return true;
}

HANDLER(wait_for_copies) {
  if (u32 groups = warp.copies.all_but(ins.count))
    warp.clock.raise(warp.agent(kCopy), warp.copy_times[groups - 1]);
  return true;
}

HANDLER(commit_stores) { return ++warp.stores.committed; }

// mode: 1 to wait only until the sources have been read.
HANDLER(wait_for_stores) {
  u32 groups = warp.stores.all_but(ins.count);
  warp.stores.complete = std::max(warp.stores.complete, groups);
  warp.clock.raise(warp.agent(kStoreRead), groups);
  if (!ins.mode) warp.clock.raise(warp.agent(kStoreWrite), groups);
  return true;
}

// What ../host.py puts in place of a CUtensorMap. The innermost axis is first.
struct TensorMap {
  u64 magic, base, sizes[5], strides[5];
  u32 item, rank, swizzle, box[5];
};
constexpr u64 kTensorMapMagic = 0x70616D726F736E65;

// 16 bytes of shared memory. Those from `first` to `end` have a counterpart, at `far + first`.
struct Chunk {
  u32 near;
  u64 far;
  int first = 0, end = 16;
};

static std::vector<Chunk> chunks_of_a_range(u32 near, u64 far, u64 size) {
  if ((near | far | size) % 16)
    throw Fault{"alignment", "a bulk copy's addresses and size must be multiples of 16"};
  if (size > 1 << 20) throw Fault{"bounds", "a bulk copy of " + str(size) + " bytes"};
  std::vector<Chunk> chunks;
  for (u32 at = 0; at < size; at += 16) chunks.push_back({near + at, far + at});
  return chunks;
}

static std::vector<Chunk> chunks_of_a_box(u32 near, const TensorMap& map, const s64* corner) {
  s64 line = map.box[0] * map.item, start = corner[0] * map.item, limit = map.sizes[0] * map.item, lines = 1;
  if (near % 128) throw Fault{"alignment", "a tensor copy's shared address must be a multiple of 128"};
  if (start % 16)
    throw Fault{"alignment", "a tensor copy must start at a multiple of 16 bytes in its innermost axis"};
  if (map.swizzle > 16 && line != map.swizzle)
    throw Fault{"unsupported", "a box that is narrower than its swizzle"};
  for (u32 axis = 1; axis < map.rank; axis++) lines *= map.box[axis];
  std::vector<Chunk> chunks;
  for (s64 k = 0; k < lines; k++) {
    u64 far = map.base + start;
    bool inside = true;
    for (s64 axis = 1, rest = k; axis < map.rank; rest /= map.box[axis++]) {
      s64 index = corner[axis] + rest % map.box[axis];
      inside &= u64(index) < map.sizes[axis], far += index * map.strides[axis];
    }
    for (s64 at = 0; at < line; at += 16) {
      int first = std::clamp<s64>(-(start + at), 0, 16), end = std::clamp<s64>(limit - start - at, first, 16);
      chunks.push_back({swizzled(near + k * line + at, map.swizzle), far + at, first, inside ? end : first});
    }
  }
  return chunks;
}

// in: the shared address; the other address; the mbarrier and the multicast mask, or two zeros; and then the
// size or, if `count` is a tensor's rank, the coordinates.
static std::vector<Chunk> chunks_of(Warp& warp, const Instruction& ins, int lane, bool storing) {
  u64 near = address(warp, ins, 0, lane), far = address(warp, ins, 1, lane);
  if (!ins.count) return chunks_of_a_range(near, far, warp.registers.defined(ins.in[4], lane, "the size"));
  TensorMap map;
  Place place = locate(warp, kGlobal, far, sizeof map, 64);
  memcpy(&map, place.memory.data + place.offset, sizeof map);
  if (map.magic != kTensorMapMagic || map.rank != u32(ins.count))
    throw Fault{"bounds", "there is no tensor map of rank " + str(ins.count) + " at that address"};
  s64 corner[5];
  for (int axis = 0; axis < ins.count; axis++) {
    corner[axis] = s32(warp.registers.defined(ins.in[4 + axis], lane, "a coordinate"));
    if (storing && corner[axis] < 0) throw Fault{"bounds", "a tensor store at a negative coordinate"};
  }
  return chunks_of_a_box(near, map, corner);
}

// To the block of that `rank`, at the chunks' offsets.
static void load_into(Warp& warp, const Instruction& ins, const std::vector<Chunk>& chunks, u32 rank,
                      u32 barrier_at, int lane, bool counted) {
  auto [block, barrier] = find_mbarrier(warp, ins, barrier_at);
  Memory& shared = block_at(warp, rank << kRankShift).shared;
  Event event{u32(block.id), u32(barrier.agent), barrier.phase + 1, u32(ins.pc), Event::kRead, kWeak, true};
  Access source(warp, event);
  event.kind = Event::kWrite;
  Access target(warp, event);
  source.lane = target.lane = lane;
  for (const Chunk& chunk : chunks) {
    u8 data[16] = {}, undefined[16] = {};
    if (int size = chunk.end - chunk.first) {
      Place place = locate(warp, ins.space, chunk.far + chunk.first, size, 1);
      size == 16 ? source.read(place, 16, data, undefined)
                 : source.read(place, size, data + chunk.first, undefined + chunk.first);
      place.memory.bytes_read += counted * size;
    }
    target.write(place_in(shared, chunk.near & kSharedOffset, 16, 16), 16, data, undefined);
  }
  barrier.loads++, barrier.loaded = barrier.phase + 1, barrier.load_pc = ins.pc;
  block.cluster.in_flight.push_back({&barrier, 0, int(16 * chunks.size())});
}

enum LoadMode { kOneBlock, kMulticast, kForThePair };  // The last may tell the other block's mbarrier.

// space: the source's.
HANDLER(bulk_load) {
  FOR_LANES (lane, lanes) {
    auto chunks = chunks_of(warp, ins, lane, false);
    u32 near = address(warp, ins, 0, lane), barrier_at = address(warp, ins, 2, lane);
    if ((near ^ barrier_at) >> kRankShift > u32(ins.mode == kForThePair))
      throw Fault{"mbarrier", "the mbarrier is not in the block that the copy goes to"};
    if (ins.mode != kMulticast) load_into(warp, ins, chunks, near >> kRankShift, barrier_at, lane, true);
    Mask ranks = u16(warp.registers.defined(ins.in[3], lane, "the multicast mask"));
    FOR_LANES (rank, ranks)
      load_into(warp, ins, chunks, rank, in_block(rank, barrier_at), lane,
                int(rank) == std::countr_zero(ranks));
  }
  return warp.yields = true;
}

// It always fails, as it may on a card, so each cluster does its own work. Zeros are the answer that says so.
// in: the answer's address and the mbarrier's. mode: 1 if every block of the cluster gets it.
HANDLER(try_cancel) {
  FOR_LANES (lane, lanes) {
    u32 near = address(warp, ins, 0, lane), barrier_at = address(warp, ins, 1, lane);
    FOR_LANES (rank, ins.mode ? (1u << warp.launch.cluster_size()) - 1 : 1u << warp.block.rank)
      load_into(warp, ins, {{near, 0, 0, 0}}, rank, in_block(rank, barrier_at), lane, false);
  }
  return warp.yields = true;
}

// FlashAttention-4 has a whole warp issue one store. That is taken as a single copy.
HANDLER(bulk_store) {
  int first = std::countr_zero(lanes);
  FOR_LANES (lane, lanes) {
    auto as_in_first = [&](int r) {
      return warp.registers.defined(r, lane, "an operand") == warp.registers.value(r, first);
    };
    if (int(lane) != first && std::all_of(ins.in.begin(), ins.in.end(), as_in_first)) continue;
    u32 group = warp.stores.join_open();
    Access source(warp, Access::by(warp, ins, Event::kRead, kStoreRead, group));
    Access target(warp, Access::by(warp, ins, Event::kWrite, kStoreWrite, group));
    source.lane = target.lane = lane;
    for (const Chunk& chunk : chunks_of(warp, ins, lane, true)) {
      u8 data[16], undefined[16];
      int size = chunk.end - chunk.first;
      Place near = locate(warp, kShared, chunk.near, 16, 16);
      if (!size) continue;
      source.read(near, 16, data, undefined);
      Place far = locate(warp, kGlobal, chunk.far + chunk.first, size, 1);
      target.write(far, size, data + chunk.first, undefined + chunk.first);
      far.memory.bytes_written += size;
    }
  }
  return true;
}

// in: the address and the size.
HANDLER(bulk_prefetch) {
  FOR_LANES (lane, lanes) {
    u64 size = warp.registers.defined(ins.in[1], lane, "the size");
    if (size % 16) throw Fault{"alignment", "a bulk prefetch's size must be a multiple of 16"};
    locate(warp, kGlobal, address(warp, ins, 0, lane), size, 16);
  }
  return true;
}
