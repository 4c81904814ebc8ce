// mma and wgmma. Both are built from one warp's product of 16 x 16 by 16 x 8, accumulated in float.
#include "access.h"
#include "formats.h"

// How to read 16 bits of an operand. FP8 operands lie as 16-bit ones do, with two values along k in each
// place, so their product is that of the low bytes plus that of the high bytes.
enum { kFloat16, kBfloat16, kE4m3, kE5m2, kHighByte };

static void widen(int mode, const u16* __restrict bits, float* __restrict values, int count) {
  int shift = mode & kHighByte ? 8 : 0;
  if (mode == kBfloat16)
    for (int k = 0; k < count; k++) values[k] = Bfloat16::widen(bits[k]);
  else if (mode == kFloat16)
    for (int k = 0; k < count; k++) values[k] = Float16::widen(bits[k]);
  else if ((mode & ~kHighByte) == kE4m3)
    for (int k = 0; k < count; k++) values[k] = E4m3::widen(bits[k] >> shift);
  else
    for (int k = 0; k < count; k++) values[k] = E5m2::widen(bits[k] >> shift);
}

// 8 rows of A or 8 columns of B: two 8 x 8 halves along k.
struct Panel {
  alignas(64) float values[2][8][8] = {};
  bool k_is_outer = false;  // values is [half][k][row], not [half][row][k]
  u32 undefined = 0;        // a bit for each row

  void take(Registers& registers, int mode, int half, int r) {
    u16 bits[64];
    memcpy(bits, registers.row(r), sizeof bits);
    widen(mode, bits, &values[half][0][0], 64);
    FOR_LANES (lane, registers.taint[r].lanes) undefined |= 1 << lane / 4;
  }

  void arrange(bool k_outer) {
    if (k_outer == k_is_outer) return;
    k_is_outer = k_outer;
    for (auto& half : values) {
      float old[64];
      memcpy(old, half, sizeof old);
      for (int k = 0; k < 64; k++) half[k / 8][k % 8] = old[k % 8 * 8 + k / 8];
    }
  }
};

// An accumulator's two registers for 8 rows and 8 columns: lane l has row l / 4, and columns 2 (l % 4) and
// the next. `from` is null to start at zero.
static void accumulate(Registers& registers, const int* to, const int* from, const Panel& a, const Panel& b) {
  using Line = float __attribute__((vector_size(32)));
  Line sums[8] = {};
  for (int half = 0; half < 2; half++)
    for (int k = 0; k < 8; k++) {
      Line line;
      memcpy(&line, b.values[half][k], sizeof line);
#pragma GCC unroll 8
      for (int row = 0; row < 8; row++) sums[row] += a.values[half][row][k] * line;
    }
  float product[64], result[2][32];
  memcpy(product, sums, sizeof product);
  for (int lane = 0; lane < 32; lane++)
    result[0][lane] = product[2 * lane], result[1][lane] = product[2 * lane + 1];
  Mask undefined[2] = {};
  FOR_LANES (row, a.undefined) undefined[0] = undefined[1] |= 0xFu << 4 * row;
  FOR_LANES (column, b.undefined) undefined[column % 2] |= 0x11111111u << column / 2;
  for (int k = 0; from && k < 2; k++) {
    const float* old = registers.row<float>(from[k]);
    for (int lane = 0; lane < 32; lane++) result[k][lane] += old[lane];
    undefined[k] |= registers.taint[from[k]].lanes;
  }
  for (int k = 0; k < 2; k++)
    memcpy(registers.row(to[k]), result[k], sizeof(Row)), registers.taint[to[k]] = {undefined[k]};
}

// in: A's 2 * count registers, B's count, and C's 4. count: k / 8.
HANDLER(mma) {
  Panel a[2], b;
  for (int half = 0; half < ins.count; half++) {
    for (int rows = 0; rows < 2; rows++)
      a[rows].take(warp.registers, ins.mode, half, ins.in[2 * half + rows]);
    b.take(warp.registers, ins.mode, half, ins.in[2 * ins.count + half]);
  }
  b.arrange(true);
  for (int rows = 0; rows < 2; rows++)
    accumulate(warp.registers, &ins.out[2 * rows], &ins.in[3 * ins.count + 2 * rows], a[rows], b);
  return true;
}

// A matrix in shared memory, in one of the ISA's canonical layouts.
struct Described {
  u32 start, leading, stride, span;
  bool transposed;

  Described(u64 descriptor, bool transposed)
      : start((descriptor & 0x3FFF) << 4),
        leading((descriptor >> 16 & 0x3FFF) << 4),
        stride((descriptor >> 32 & 0x3FFF) << 4),
        span(descriptor >> 62 ? 256 >> (descriptor >> 62) : 16),
        transposed(transposed) {
    if (descriptor >> 49 & 7) throw Fault{"unsupported", "a matrix descriptor with a base offset"};
  }

  // The 16 bytes that are line `line` of an 8 x 8 core matrix.
  u32 address(u32 panel, u32 half, u32 line) const {
    u32 offset = span == 16   ? panel * stride + half * leading
                 : transposed ? panel * 16 / span * leading + panel * 16 % span + half * stride
                              : panel * stride + half * 16;
    return swizzled(start + offset + line * span, span);
  }

  Panel read(Access& access, Memory& shared, int mode, u32 panel) const {
    Panel result;
    u16 bits[16][8], undefined[16][8], any = 0;
    for (u32 line = 0; line < 16; line++)
      access.read(place_in(shared, address(panel, line / 8, line % 8), 16, 16), 16, bits[line],
                  undefined[line]);
    widen(mode, &bits[0][0], &result.values[0][0][0], 128);
    for (int k = 0; k < 128; k++) any |= (&undefined[0][0])[k];
    for (int k = 0; any && k < 128; k++)
      result.undefined |= (undefined[k / 8][k % 8] != 0) << (transposed ? k : k / 8) % 8;
    result.k_is_outer = transposed;
    return result;
  }
};

static u64 uniform(Warp& warp, int r, const char* use) {
  warp.registers.require_defined(r, kAllLanes, use);
  for (int lane = 1; lane < 32; lane++)
    if (warp.registers.value(r, lane) != warp.registers.value(r, 0))
      throw Fault{"divergence", std::string(use) + " differs between lanes"};
  return warp.registers.value(r, 0);
}

// in: B's descriptor, whether to accumulate, and A's descriptor or four registers.
// mode: A's format, and count: B's. transposed: 1 for B, plus 2 for A. is_signed: 1 to negate the product.
HANDLER(wgmma) {
  Registers& registers = warp.registers;
  bool a_in_registers = ins.in.size() == 6, keep = uniform(warp, ins.in[1], "scale-d");
  u64 b_descriptor = uniform(warp, ins.in[0], "B's descriptor");
  u64 a_descriptor = a_in_registers ? 0 : uniform(warp, ins.in[2], "A's descriptor");
  keep_step(warp, ins, b_descriptor * 1000003 + a_descriptor);
  start_wgmma(warp, ins);
  Access access(warp, Access::by(warp, ins, Event::kRead, kWgmma, warp.wgmmas.join_open()));
  for (int byte = 0; byte <= (ins.mode >= kE4m3 ? kHighByte : 0); byte += kHighByte, keep = true) {
    Panel a[2];
    for (int rows = 0; rows < 2; rows++) {
      if (a_in_registers)
        for (int half = 0; half < 2; half++)
          a[rows].take(registers, ins.mode | byte, half, ins.in[2 + 2 * half + rows]);
      else
        a[rows] = Described(a_descriptor, ins.transposed & 2)
                      .read(access, warp.block.shared, ins.mode | byte, warp.number % 4 * 2 + rows);
      a[rows].arrange(false);
      for (int k = 0; ins.is_signed && k < 128; k++) (&a[rows].values[0][0][0])[k] *= -1;
    }
    Described matrix(b_descriptor, ins.transposed & 1);
    for (size_t panel = 0; panel < ins.out.size() / 4; panel++) {
      Panel b = matrix.read(access, warp.block.shared, ins.count | byte, panel);
      b.arrange(true);
      for (int rows = 0; rows < 2; rows++) {
        const int* accumulator = &ins.out[4 * panel + 2 * rows];
        accumulate(registers, accumulator, keep ? accumulator : nullptr, a[rows], b);
      }
    }
  }
  return true;
}
