// What moves between registers and memory at once: ld, st, atomics, ldmatrix and stmatrix.
#include "access.h"

static u64 extended(u64 value, int size, bool is_signed) {
  int unused = 64 - 8 * size;
  return is_signed ? u64(s64(value << unused) >> unused) : value << unused >> unused;
}

static u32 last_write(Warp& warp, Place place) {
  return place.memory.history ? warp.launch.events[place.memory.history[place.offset]].write : 0;
}

// What was released through the value that is there now.
static Launch::Flag& flag_at(Warp& warp, Place place) {
  Launch::Flag& flag = warp.launch.flags[place.memory.data + place.offset];
  if (flag.write != last_write(warp, place)) flag = {last_write(warp, place)};
  return flag;
}

// A strong read is how a kernel looks at a word that may be stale. It sees the garbage that is there.
static void adopt_garbage(Warp& warp, Place place, u64 size) {
  if (!place.memory.shared && place.memory.history && !last_write(warp, place))
    memset(place.memory.undefined + place.offset, 0, size);
}

// in: the address. mode: 1 for ld.global.nc.
HANDLER(load) {
  Access access(warp, ins, Event::kRead);
  Traffic traffic;
  u64 size = ins.size * ins.out.size(), last = 0;
  bool constant =
      false;  // The last lane read an input, and what it read serves any lane at the same address.
  u8 data[40], undefined[40];
  FOR_LANES (lane, lanes) {
    if (u64 at = address(warp, ins, 0, lane); at != last || !constant) {
      Place place = locate(warp, ins.space, last = at, size, size);
      if (ins.mode && last_write(warp, place))
        throw Fault{"race", "ld.global.nc of what this launch has written"};
      if (ins.scope) adopt_garbage(warp, place, size);
      constant = !place.memory.history, access.lane = lane;
      access.read(place, size, data, undefined);
      traffic.add(place, size, &Memory::bytes_read);
      if (ins.scope && traffic.was_new) acquire(warp, ins, flag_at(warp, place).mailbox);
    }
    for (size_t k = 0; k < ins.out.size(); k++) {
      Bits bits;
      memcpy(&bits.value, data + k * ins.size, 8), memcpy(&bits.undefined, undefined + k * ins.size, 8);
      warp.registers.set(
          ins.out[k], lane,
          {extended(bits.value, ins.size, ins.is_signed), extended(bits.undefined, ins.size, ins.is_signed)});
    }
  }
  if (ins.scope) poll(warp, ins, last);
  return true;
}

// Releases through a strong write that has just been made. It continues what `flag` held.
static void publish(Warp& warp, const Instruction& ins, Place place, Launch::Flag& flag) {
  flag.write = last_write(warp, place);
  release(warp, ins, flag.mailbox);
  warp.yields = true;
}

// in: the address, and then the values.
HANDLER(store) {
  Store store(warp, Access::by(warp, ins, Event::kWrite, kThread, warp.now));
  Traffic traffic;
  u64 size = ins.size * (ins.in.size() - 1);
  FOR_LANES (lane, lanes) {
    u8 data[40], undefined[40];
    for (size_t k = 1; k < ins.in.size(); k++) {
      Bits bits = warp.registers.get(ins.in[k], lane);
      memcpy(data + (k - 1) * ins.size, &bits.value, 8),
          memcpy(undefined + (k - 1) * ins.size, &bits.undefined, 8);
    }
    Place place = locate(warp, ins.space, address(warp, ins, 0, lane), size, size);
    store.write(place, size, data, undefined, lane);
    traffic.add(place, size, &Memory::bytes_written);
    if (ins.scope) publish(warp, ins, place, flag_at(warp, place)), warp.launch.changes++;
  }
  return true;
}

enum AtomicMode {
  kAdd,
  kAddFloat,
  kMin,
  kMax,
  kAnd,
  kOr,
  kXor,
  kIncrement,
  kDecrement,
  kExchange,
  kCompareAndSwap
};

static u64 combined(const Instruction& ins, u64 old, u64 a, u64 b) {
  bool less = ins.is_signed ? s64(old) < s64(a) : old < a;
  switch (ins.mode) {
    case kAdd: return old + a;
    case kAddFloat: return std::bit_cast<u32>(std::bit_cast<float>(u32(old)) + std::bit_cast<float>(u32(a)));
    case kMin: return less ? old : a;
    case kMax: return less ? a : old;
    case kAnd: return old & a;
    case kOr: return old | a;
    case kXor: return old ^ a;
    case kIncrement: return old >= a ? 0 : old + 1;
    case kDecrement: return old == 0 || old > a ? a : old - 1;
    case kExchange: return a;
    default: return old == a ? b : old;
  }
}

// in: the address and one or two operands. out: the old value, except for red, which acquires nothing.
HANDLER(atomic) {
  FOR_LANES (lane, lanes) {
    u64 at = address(warp, ins, 0, lane);
    Place place = locate(warp, ins.space, at, ins.size, ins.size);
    Bits old{0}, a = warp.registers.get(ins.in[1], lane), b = warp.registers.get(ins.in.back(), lane);
    Launch::Flag& flag = flag_at(warp, place);
    adopt_garbage(warp, place, ins.size);
    if (!ins.out.empty()) acquire(warp, ins, flag.mailbox);
    Access reading(warp, ins, Event::kRead), writing(warp, ins, Event::kWrite);
    reading.lane = writing.lane = lane;
    reading.read(place, ins.size, &old.value, &old.undefined);
    auto number = [&](Bits bits) { return extended(bits.value, ins.size, ins.is_signed); };
    u64 value = combined(ins, number(old), number(a), number(b));
    u64 undefined = (ins.mode != kExchange && old.undefined) || a.undefined || b.undefined ? ~0ull : 0;
    writing.write(place, ins.size, &value, &undefined);
    place.memory.bytes_read += ins.size, place.memory.bytes_written += ins.size;
    publish(warp, ins, place, flag);
    if (!ins.out.empty()) warp.registers.set(ins.out[0], lane, old);
    if (memcmp(&value, &old.value, ins.size)) warp.launch.changes++;
    else if (!ins.out.empty()) poll(warp, ins, at);
  }
  return true;
}

// An 8 x 8 matrix of 16-bit elements. In a register, lane l holds elements 2l and 2l + 1.
struct Fragment {
  alignas(64) u16 data[8][8], undefined[8][8];

  void transpose() {
    for (int row = 0; row < 8; row++)
      for (int column = 0; column < row; column++)
        std::swap(data[row][column], data[column][row]),
            std::swap(undefined[row][column], undefined[column][row]);
  }

  void take(Registers& registers, int r) {
    memcpy(data, registers.row(r), sizeof data);
    u32 bits[32] = {};
    FOR_LANES (lane, registers.taint[r].lanes) bits[lane] = registers.undefined(r, lane);
    memcpy(undefined, bits, sizeof bits);
  }

  void give(Registers& registers, int r) const {
    memcpy(registers.row(r), data, sizeof data), memcpy(registers.shadow(r), undefined, sizeof data);
    Mask lanes = 0;
    for (u32 lane = 0; lane < 32; lane++) lanes |= u32(registers.shadow(r)[lane] != 0) << lane;
    registers.taint[r] = {lanes, lanes};
  }
};

HANDLER(load_matrices) {
  Access access(warp, ins, Event::kRead);
  Fragment matrices[4];
  for (size_t lane = 0; lane < 8 * ins.out.size(); lane++) {
    Place place = locate(warp, ins.space, address(warp, ins, 0, lane), 16, 16);
    access.read(place, 16, matrices[lane / 8].data[lane % 8], matrices[lane / 8].undefined[lane % 8]);
  }
  for (size_t k = 0; k < ins.out.size(); k++) {
    if (ins.transposed) matrices[k].transpose();
    matrices[k].give(warp.registers, ins.out[k]);
  }
  return true;
}

HANDLER(store_matrices) {
  Store store(warp, Access::by(warp, ins, Event::kWrite, kThread, warp.now));
  for (size_t k = 0; k + 1 < ins.in.size(); k++) {
    Fragment matrix;
    matrix.take(warp.registers, ins.in[k + 1]);
    if (ins.transposed) matrix.transpose();
    for (int row = 0; row < 8; row++)
      store.write(locate(warp, ins.space, address(warp, ins, 0, 8 * k + row), 16, 16), 16, matrix.data[row],
                  matrix.undefined[row]);
  }
  return true;
}

HANDLER(transpose_matrix) {
  Fragment matrix;
  matrix.take(warp.registers, ins.in[0]), matrix.transpose(), matrix.give(warp.registers, ins.out[0]);
  return true;
}
