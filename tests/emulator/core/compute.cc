// Applies an operation, and works out which bits of its result are undefined.
#include "machine.h"
#include "operation.h"

union alignas(64) Lanes {
  u32 narrow[32];
  u64 wide[32];
};

static void undefined_bits(Registers& registers, int r, Lanes& bits) {
  auto [lanes, partial] = registers.taint[r];
  auto fill = [&]<class T>(T* to, const T* shadow) {
    for (u32 lane = 0; lane < 32; lane++) {
      T part = shadow[lane], whole = -T(lanes >> lane & 1);
      to[lane] = partial >> lane & 1 ? part : whole;
    }
  };
  if (registers.wide(r)) fill(bits.wide, registers.shadow<u64>(r));
  else fill(bits.narrow, registers.shadow(r));
}

// A bit of a bitwise operation is undefined if it changes as each operand's undefined bits are all cleared or
// set.
static void try_every_corner(Registers& registers, const Instruction& ins, const Lanes* bits,
                             const Lanes& result, Lanes& found) {
  u32 tainted = 0;
  for (int k = 0; k < ins.operation->bitwise; k++) tainted |= (registers.taint[ins.in[k]].lanes != 0) << k;
  found = {};
  for (u32 corner = tainted;; corner = (corner - 1) & tainted) {
    Lanes changed[4], other;
    const void* operands[4];
    for (size_t k = 0; k < ins.in.size(); k++) {
      const u64* value = registers.row<u64>(ins.in[k]);
      operands[k] = value;
      if (!(tainted >> k & 1)) continue;
      u64 set = -u64(corner >> k & 1);
      for (int at = 0, end = registers.wide(ins.in[k]) ? 32 : 16; at < end; at++)
        changed[k].wide[at] = (value[at] & ~bits[k].wide[at]) | (set & bits[k].wide[at]);
      operands[k] = &changed[k];
    }
    ins.operation->function(&other, operands);
    for (int at = 0; at < 32; at++) found.wide[at] |= other.wide[at] ^ result.wide[at];
    if (!corner) return;
  }
}

static void spread_precisely(Registers& registers, const Instruction& ins, Mask lanes, const Lanes& result) {
  Lanes bits[4], found;
  const void* operands[4];
  Mask whole = 0;
  for (size_t k = 0; k < ins.in.size(); k++) {
    undefined_bits(registers, ins.in[k], bits[k]), operands[k] = &bits[k];
    if (!ins.operation->spread && int(k) >= ins.operation->bitwise) whole |= registers.taint[ins.in[k]].lanes;
  }
  if (ins.operation->spread) ins.operation->spread(&found, operands);
  else try_every_corner(registers, ins, bits, result, found);
  int r = ins.out[0];
  if (lanes != kAllLanes || whole || registers.wide(r)) {
    FOR_LANES (lane, lanes)
      registers.set_undefined(r, lane,
                              whole >> lane & 1   ? ~0ull
                              : registers.wide(r) ? found.wide[lane]
                                                  : found.narrow[lane]);
    return;
  }
  Mask some = 0, all = 0;
  for (u32 lane = 0; lane < 32; lane++)
    some |= u32(found.narrow[lane] != 0) << lane, all |= u32(found.narrow[lane] == ~0u) << lane;
  memcpy(registers.shadow(r), &found, sizeof(Row)), registers.taint[r] = {some, some & ~all};
}

HANDLER(compute) {
  Registers& registers = warp.registers;
  const Operation& operation = *ins.operation;
  const void* operands[4];
  Mask undefined = 0;
  for (int k = 0; k < operation.operands; k++)
    operands[k] = registers.row(ins.in[k]), undefined |= registers.taint[ins.in[k]].lanes;
  Lanes result;
  operation.function(&result, operands);
  int r = ins.out[0];
  bool plain_move = ins.renames && operation.operands == 1 && !registers.taint[ins.in[0]].partial;
  if (undefined & lanes && !plain_move && (operation.bitwise || operation.spread))
    spread_precisely(registers, ins, lanes, result);
  else registers.set_taint(r, lanes, undefined);
  if (lanes == kAllLanes && registers.wide(r)) memcpy(registers.row(r), &result, 2 * sizeof(Row));
  else if (lanes == kAllLanes) memcpy(registers.row(r), &result, sizeof(Row));
  else if (registers.wide(r))
    FOR_LANES (lane, lanes) registers.row<u64>(r)[lane] = result.wide[lane];
  else
    FOR_LANES (lane, lanes) registers.row(r)[lane] = result.narrow[lane];
  return true;
}
