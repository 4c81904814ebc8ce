// A decoded kernel. ../decode/ writes the instructions, and names each one's handler.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using s8 = int8_t;
using s16 = int16_t;
using s32 = int32_t;
using s64 = int64_t;

using Mask = u32;  // a bit for each lane
constexpr Mask kAllLanes = ~0u;
#define FOR_LANES(lane, mask) \
  for (Mask rest_ = (mask), lane; rest_ && (lane = std::countr_zero(rest_), true); rest_ &= rest_ - 1)

enum Scope { kWeak, kBlock, kCluster, kGpu };
enum Space { kGeneric, kGlobal, kShared, kSharedCluster };
enum Collective { kAlone, kWholeWarp, kMembers };  // The members are the last operand.

// In the text, "@12" stands for instruction 12.
struct Fault {
  std::string kind, text;
};

inline std::string str(s64 number) { return std::to_string(number); }

struct Warp;
struct Instruction;
struct Operation;

// Returns false if the lanes must wait, and is then called again.
using Handler = bool (*)(Warp&, const Instruction&, Mask);

struct Instruction {
  Handler run;
  const Operation* operation;  // of arithmetic
  std::vector<int> out, in;    // registers; a constant is a register that nothing writes
  std::vector<s64> offsets;    // of those of `in` that are addresses
  int pc;
  // The order of these is FIELDS in ../program.py.
  int guard, negated;
  int collective;
  int watched;  // touches a register of some wgmma or tcgen05.ld
  int renames;  // is a move that the assembler removes
  int space, size, is_signed, acquire, release, scope;
  int mode, count, transposed, target;
};

struct Program {
  std::vector<Instruction> code;
  std::vector<u8> wide;  // for each row of the register file: whether a 64-bit register starts there
  std::vector<std::pair<int, u64>> constants;
  bool waits_for_grid = false;
};

inline std::map<std::string, Handler>& handlers() {
  static std::map<std::string, Handler> table;
  return table;
}

#define HANDLER(name)                                                         \
  static bool do_##name(Warp&, const Instruction&, Mask);                     \
  static const bool has_##name = handlers().emplace(#name, do_##name).second; \
  static bool do_##name(Warp& warp, const Instruction& ins, Mask lanes)
