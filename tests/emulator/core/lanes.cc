// What the lanes of a warp exchange, and the special registers that tell each where it is.
#include "machine.h"

// The last operand of each exchange is its membermask.
static Mask members(Warp& warp, const Instruction& ins, int lane) {
  Mask mask = warp.registers.defined(ins.in.back(), lane, "the membermask");
  if (!(mask >> lane & 1)) throw Fault{"divergence", "lane " + str(lane) + " is not in its own membermask"};
  return mask & warp.alive;
}

// `result` gives a lane's outputs. None is written until all are known, since an output may be an input.
template <class Result> static bool exchange(Warp& warp, const Instruction& ins, Mask lanes, Result result) {
  std::pair<Bits, Bits> results[32];
  FOR_LANES (lane, lanes) results[lane] = result(lane, members(warp, ins, lane));
  FOR_LANES (lane, lanes) {
    warp.registers.set(ins.out[0], lane, results[lane].first);
    if (ins.out.size() > 1) warp.registers.set(ins.out[1], lane, results[lane].second);
  }
  return true;
}

static u64 any_undefined(Warp& warp, int r, Mask among) {
  return warp.registers.taint[r].lanes & among ? ~0ull : 0;
}

HANDLER(shuffle) {
  enum { kUp, kDown, kButterfly, kIndex };
  Registers& registers = warp.registers;
  return exchange(warp, ins, lanes, [&](int lane, Mask among) {
    int b = registers.row(ins.in[1])[lane] & 31, c = registers.row(ins.in[2])[lane], segment = c >> 8 & 31;
    int lowest = lane & segment, bound = lowest | (c & 31 & ~segment);
    int from = ins.mode == kUp          ? lane - b
               : ins.mode == kDown      ? lane + b
               : ins.mode == kButterfly ? lane ^ b
                                        : lowest | (b & ~segment);
    bool inside = ins.mode == kUp ? from >= bound : from <= bound;
    if (!inside) from = lane;
    u64 unknown = any_undefined(warp, ins.in[1], 1u << lane) | any_undefined(warp, ins.in[2], 1u << lane);
    Bits bits = registers.get(ins.in[0], from);
    bits.undefined |= (among & lanes) >> from & 1 ? unknown : ~0ull;
    return std::pair(bits, Bits{inside, unknown});
  });
}

HANDLER(vote) {
  enum { kAll, kAny, kUniform, kBallot };
  Mask all_votes = warp.registers.nonzero(ins.in[0]), undefined = warp.registers.taint[ins.in[0]].lanes;
  return exchange(warp, ins, lanes, [&](int, Mask among) {
    Mask votes = all_votes & among;
    if (ins.mode == kBallot) return std::pair(Bits{votes, undefined & among}, Bits{});
    bool result = (ins.mode != kAny && votes == among) || (ins.mode == kAny && votes) ||
                  (ins.mode == kUniform && !votes);
    Mask deciding = (ins.mode == kAny ? votes : ins.mode == kAll ? ~votes : 0) & among & ~undefined;
    return std::pair(Bits{result, deciding ? 0 : any_undefined(warp, ins.in[0], among)}, Bits{});
  });
}

// mode: 1 for match.all.
HANDLER(match) {
  return exchange(warp, ins, lanes, [&](int lane, Mask among) {
    Mask same = 0;
    FOR_LANES (other, among)
      same |= u32(warp.registers.value(ins.in[0], other) == warp.registers.value(ins.in[0], lane)) << other;
    u64 unknown = any_undefined(warp, ins.in[0], among);
    return std::pair(Bits{ins.mode && same != among ? 0 : same, unknown}, Bits{same == among, unknown});
  });
}

HANDLER(reduce) {
  enum { kSum, kLeast, kGreatest, kEvery, kSome, kParity };
  const u32* values = warp.registers.row(ins.in[0]);
  return exchange(warp, ins, lanes, [&](int, Mask among) {
    u32 total = values[std::countr_zero(among)];
    FOR_LANES (other, among & (among - 1)) {
      u32 x = values[other];
      bool less = ins.is_signed ? s32(x) < s32(total) : x < total;
      u32 results[] = {total + x, less ? x : total, less ? total : x, total & x, total | x, total ^ x};
      total = results[ins.mode];
    }
    return std::pair(Bits{total, any_undefined(warp, ins.in[0], among)}, Bits{});
  });
}

HANDLER(elect) {
  return exchange(warp, ins, lanes, [&](int lane, Mask among) {
    return std::pair(Bits{u64(std::countr_zero(among))}, Bits{lane == std::countr_zero(among)});
  });
}

HANDLER(active_mask) {
  FOR_LANES (lane, lanes) warp.registers.set(ins.out[0], lane, {lanes});
  return true;
}

// mode: an index into SPECIAL in ../operands.py. count: the axis.
HANDLER(special) {
  const Settings& settings = warp.launch.settings;
  const Block& block = warp.block;
  int axis = ins.count;
  auto coordinate = [&](s64 flat, const s64* sizes) {
    for (int k = 0; k < axis; k++) flat /= sizes[k];
    return flat % sizes[axis];
  };
  u64 time = warp.launch.nanoseconds + warp.launch.instructions;
  auto value = [&](u32 lane) -> u64 {
    switch (ins.mode) {
      case 0: return coordinate(32 * warp.number + lane, settings.block);
      case 1: return settings.block[axis];
      case 2: return block.index[axis];
      case 3: return settings.grid[axis];
      case 4: return coordinate(block.rank, settings.cluster);
      case 5: return settings.cluster[axis];
      case 6: return block.cluster.index[axis];
      case 7: return settings.grid[axis] / settings.cluster[axis];
      case 8: return block.rank;
      case 9: return warp.launch.cluster_size();
      case 10: return lane;
      case 11: return warp.number;
      case 12: return block.id % settings.sms;
      case 13: return settings.sms;
      case 14: return settings.grid_id;
      case 15: return settings.shared_bytes;
      case 16: return 1u << lane;
      case 17: return (1u << lane) - 1;
      case 18: return (2u << lane) - 1;
      case 19: return ~((2u << lane) - 1);
      case 20: return ~((1u << lane) - 1);
      case 21: return time >> 32;
      default: return time;
    }
  };
  FOR_LANES (lane, lanes) warp.registers.set(ins.out[0], lane, {value(lane)});
  return true;
}
