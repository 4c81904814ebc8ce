// A warp's registers, and which of their bits are undefined: computed from something that nobody wrote.
#pragma once

#include "program.h"

// A register of up to 32 bits is one row, and a 64-bit one is two. A predicate is 0 or 1.
struct alignas(64) Row {
  u32 lane[32];
};

struct Taint {
  Mask lanes;    // with an undefined bit
  Mask partial;  // those whose bits the shadow gives; the others are wholly undefined
};

// A value and its undefined bits.
struct Bits {
  u64 value, undefined = 0;
};

class Registers {
 public:
  std::vector<Taint> taint;

  explicit Registers(const Program& program)
      : program_(program), values_(new Row[program.wide.size()]), shadows_(new Row[program.wide.size()]) {}

  void reset() {
    taint.assign(program_.wide.size(), {kAllLanes, 0});
    for (auto [r, value] : program_.constants) {
      if (wide(r)) std::fill_n(row<u64>(r), 32, value);
      else std::fill_n(row<u32>(r), 32, value);
      taint[r] = {};
    }
  }

  bool wide(int r) const { return program_.wide[r]; }
  template <class T = u32> T* row(int r) { return reinterpret_cast<T*>(&values_[r]); }
  template <class T = u32> T* shadow(int r) { return reinterpret_cast<T*>(&shadows_[r]); }

  u64 value(int r, int lane) { return wide(r) ? row<u64>(r)[lane] : row(r)[lane]; }

  u64 undefined(int r, int lane) {
    if (!(taint[r].lanes >> lane & 1)) return 0;
    if (!(taint[r].partial >> lane & 1)) return ~0ull;
    return wide(r) ? shadow<u64>(r)[lane] : shadow(r)[lane];
  }

  Bits get(int r, int lane) { return {value(r, lane), undefined(r, lane)}; }

  void set(int r, int lane, Bits bits) {
    if (wide(r)) row<u64>(r)[lane] = bits.value;
    else row(r)[lane] = bits.value;
    set_undefined(r, lane, bits.undefined);
  }

  void set_undefined(int r, int lane, u64 bits) {
    Mask bit = 1u << lane;
    set_taint(r, bit, 0);
    if (!(wide(r) ? bits : u32(bits))) return;
    taint[r].lanes |= bit, taint[r].partial |= bit;
    if (wide(r)) shadow<u64>(r)[lane] = bits;
    else shadow(r)[lane] = bits;
  }

  // Of `lanes`, those in `undefined` become wholly undefined and the others defined.
  void set_taint(int r, Mask lanes, Mask undefined) {
    taint[r] = {(taint[r].lanes & ~lanes) | (undefined & lanes), taint[r].partial & ~lanes};
  }

  Mask nonzero(int r) {
    Mask found = 0;
    for (u32 lane = 0; lane < 32; lane++) found |= u32(row(r)[lane] != 0) << lane;
    return found;
  }

  void require_defined(int r, Mask lanes, const char* use) {
    if (Mask bad = taint[r].lanes & lanes)
      throw Fault{"undefined", std::string(use) + " of lane " + str(std::countr_zero(bad)) +
                                   " depends on memory or a register that nobody wrote"};
  }

  u64 defined(int r, int lane, const char* use) {
    require_defined(r, 1u << lane, use);
    return value(r, lane);
  }

 private:
  const Program& program_;
  std::unique_ptr<Row[]> values_, shadows_;
};
