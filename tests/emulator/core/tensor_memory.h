// Blackwell's tensor memory: 512 columns of 32 bits in each of 128 lanes, and who has used them.
#pragma once

#include "program.h"

constexpr u32 kTensorLanes = 128, kTensorColumns = 512;
constexpr u32 kLaneGroup = 16;  // No instruction touches fewer lanes of a column.

enum TensorOperation { kTensorLoad, kTensorStore, kProduct, kTensorOperations };

struct TensorUse {
  const Warp* warp = nullptr;
  TensorOperation operation;
  u32 time, pc;
};

struct TensorMemory {
  struct Cell {
    u32 values[kLaneGroup];
    Mask undefined;
    TensorUse write;
    std::vector<TensorUse> reads;  // since that: each warp's latest of each kind

    void set(u32 row, u32 value, bool is_undefined) {
      values[row] = value, undefined = (undefined & ~(1u << row)) | is_undefined << row;
    }
  };
  Cell cells[kTensorColumns][kTensorLanes / kLaneGroup];
  std::map<u32, u32> allocations;  // the first column of each, and its width
  u32 last_width = kTensorColumns;
  bool may_allocate = true;
  int allocation_pc = 0, blocks = 0;  // the latter as in its cta_group
};

// One warp's operations on it. Each kind has an agent, whose time the wait for them raises, and then another,
// whose time tcgen05.fence::before_thread_sync raises.
struct TensorAgents {
  int first = -1;
  u32 issued[kTensorOperations] = {}, complete[kTensorOperations] = {}, commits = 0;

  int waited(TensorOperation operation) const { return first + 2 * operation; }
  int fenced(TensorOperation operation) const { return waited(operation) + 1; }
};

// The instruction descriptor of a dense tcgen05.mma of kind f16. Each block has 128 rows, or 64 if the
// product is weight-stationary or of two blocks. Each of those holds half of B's columns.
struct ProductShape {
  u32 rows, columns;  // The rows are one block's.
  int a, b;           // 0 for float16 and 1 for bfloat16
  bool a_transposed, b_transposed, negated, is_known;

  ProductShape(u32 bits, bool stationary, u32 blocks)
      : rows((bits >> 24 & 31) * 16 / blocks),
        columns((bits >> 17 & 63) * 8),
        a(bits >> 7 & 7),
        b(bits >> 10 & 7),
        a_transposed(bits >> 15 & 1),
        b_transposed(bits >> 16 & 1),
        negated((bits >> 13 ^ bits >> 14) & 1) {
    bool known_rows = rows == (stationary ? 64 : 128) || (blocks == 2 && rows == 64);
    bool known_columns =
        stationary ? columns >= 64 && std::has_single_bit(columns) : columns && columns % (16 * blocks) == 0;
    is_known =
        (bits & 0xE080007F) == 0x10 && a == b && a < 2 && known_rows && known_columns && columns <= 256;
  }
};
