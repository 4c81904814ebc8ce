// tcgen05: tensor memory's allocation, loads and stores, and the products that accumulate in it.
//
// As with a copy, the values move when an operation starts, and any access that could tell is a fault.
// An instruction's `size` is its cta_group. The two blocks of a pair have ranks that differ in the lowest
// bit. The core is one unit, so this file sees Described in tensor_cores.cc.
#include "access.h"

static TensorAgents& tensor_agents(Warp& warp) {
  if (warp.tensor.first < 0)
    warp.tensor.first = warp.block.agents, warp.block.agents += 2 * kTensorOperations;
  return warp.tensor;
}

void complete_tensor_operations(Warp& warp, TensorOperation operation, u32 time) {
  TensorAgents& agents = tensor_agents(warp);
  agents.complete[operation] = std::max(agents.complete[operation], time);
  warp.clock.raise(agents.waited(operation), time);
}

static Block& of_the_pair(Warp& warp, u32 member) {
  return block_at(warp, ((warp.block.rank & ~1) + member) << kRankShift);
}

static TensorMemory& tensor_memory(Warp& warp, const Instruction& ins) {
  auto& memory = warp.block.tensor_memory;
  if (!memory) memory = std::make_unique<TensorMemory>(), memory->blocks = ins.size;
  if (memory->blocks != ins.size) throw Fault{"tensor memory", "the kernel uses both kinds of cta_group"};
  if (warp.launch.cluster_size() % ins.size) throw Fault{"launch", "cta_group::2 needs a cluster of pairs"};
  return *memory;
}

// One instruction's use of tensor memory.
class TensorAccess {
 public:
  TensorUse use;
  Block* block;  // whose memory

  TensorAccess(Warp& warp, const Instruction& ins, TensorOperation operation)
      : use{&warp, operation, ++tensor_agents(warp).issued[operation], u32(ins.pc)},
        block(&warp.block),
        warp_(warp) {}

  // An address has its lane in the high half, and its column in the low one.
  void require_allocated(u32 address, u32 columns) const {
    u32 first = address & 0xFFFF;
    if (TensorMemory* memory = block->tensor_memory.get())
      for (auto [start, width] : memory->allocations)
        if (start <= first && first + columns <= start + width) return;
    throw Fault{"tensor memory",
                "columns " + str(first) + " to " + str(first + columns) + " are not allocated"};
  }

  Access of_shared_memory() const {
    u32 block = warp_.block.id, agent = warp_.tensor.waited(use.operation);
    return {warp_, {block, agent, use.time, use.pc, Event::kRead, kWeak, true}};
  }

  TensorMemory::Cell& cell(u32 address, bool writing, bool needs_fences = true) {
    auto& cell = block->tensor_memory->cells[address & 0xFFFF][(address >> 16) / kLaneGroup];
    check(cell.write, address, needs_fences);
    if (writing) {
      for (const TensorUse& read : cell.reads) check(read, address, needs_fences);
      cell.write = use, cell.reads.clear();
    } else {
      auto own = std::ranges::find_if(
          cell.reads, [&](auto& read) { return read.warp == use.warp && read.operation == use.operation; });
      (own == cell.reads.end() ? cell.reads.emplace_back() : *own) = use;
    }
    return cell;
  }

 private:
  Warp& warp_;

  void check(const TensorUse& other, u32 address, bool needs_fences) const {
    if (!other.warp) return;
    bool own = other.warp == &warp_, product = other.operation == kProduct;
    // FlashAttention-4 overwrites a product's operand with the next product, with no wait between them.
    if (own && product && use.operation == kProduct) return;
    const TensorAgents& agents = other.warp->tensor;
    auto knows = [&](const Clock& clock, int agent) {
      return other.time <= clock.time(other.warp->block.id, agent, kFinished);
    };
    auto fault = [&](const char* kind, const char* lack) {
      return Fault{kind, "the use of column " + str(address & 0xFFFF) + " of tensor memory, at lane " +
                             str(address >> 16) + ", follows one by warp " + str(other.warp->number) +
                             " of block " + str(other.warp->block.id) + " (@" + str(other.pc) + "), and " +
                             lack};
    };
    if (!knows(warp_.clock, agents.waited(other.operation))) {
      if (!product && other.time <= agents.complete[other.operation])
        throw fault("race", "nothing orders them");
      throw fault("wait", product ? "no wait for its tcgen05.commit comes before it"
                                  : "no tcgen05.wait for it comes before it");
    }
    if ((own && !product) || !needs_fences || !warp_.launch.settings.strict) return;
    if (!product && !knows(warp_.clock, agents.fenced(other.operation)))
      throw fault("tcgen05 fence", "no tcgen05.fence::before_thread_sync comes between them");
    if (!knows(warp_.at_tensor_fence, agents.waited(other.operation)))
      throw fault("tcgen05 fence", "no tcgen05.fence::after_thread_sync comes between them");
  }
};

// in: where to put the address, and the columns. The seed says from which end they are taken.
HANDLER(tensor_allocate) {
  u32 width = uniform(warp, ins.in[1], "the number of columns");
  TensorMemory& memory = tensor_memory(warp, ins);
  if (!memory.may_allocate) throw Fault{"tensor memory", "the block has given up its right to allocate"};
  if (width < 32 || width > memory.last_width || !std::has_single_bit(width))
    throw Fault{"tensor memory", "an allocation of " + str(width) +
                                     " columns, where a power of 2 from 32 to " + str(memory.last_width) +
                                     " is needed"};
  for (u32 step = 0; step < kTensorColumns; step += width) {
    u32 first = warp.launch.settings.seed % 2 ? kTensorColumns - width - step : step, defined = 0;
    auto overlaps = [&](auto each) { return each.first < first + width && first < each.first + each.second; };
    if (std::ranges::any_of(memory.allocations, overlaps)) continue;
    memory.allocations[first] = memory.last_width = width, memory.allocation_pc = ins.pc;
    for (u32 column = first; column < first + width; column++)
      for (auto& cell : memory.cells[column])
        cell = {}, cell.undefined = 0xFFFF, memset(cell.values, 0xFF, 64);
    Place place = locate(warp, ins.space, address(warp, ins, 0, 0), 4, 4);
    Access(warp, ins, Event::kWrite).write(place, 4, &first, &defined);
    return true;
  }
  return false;
}

HANDLER(tensor_relinquish) {
  tensor_memory(warp, ins).may_allocate = false;
  return true;
}

// in: the address and the columns.
HANDLER(tensor_free) {
  u32 first = uniform(warp, ins.in[0], "the address"),
      width = uniform(warp, ins.in[1], "the number of columns");
  TensorMemory& memory = tensor_memory(warp, ins);
  if (!memory.allocations.contains(first) || memory.allocations[first] != width)
    throw Fault{"tensor memory", "there is no allocation of " + str(width) + " columns at " + str(first)};
  TensorAccess access(warp, ins, kTensorStore);
  auto end_uses = [&](Block& block) {
    access.block = &block;
    for (u32 column = first; column < first + width; column++)
      for (u32 lane = 0; lane < kTensorLanes; lane += kLaneGroup)
        access.cell(lane << 16 | column, true, false);
  };
  // A pair's memory goes as one, so the first of its blocks to get here ends the uses of both.
  Block& other = warp.block.cluster.blocks[warp.block.rank ^ (ins.size - 1)];
  if (other.tensor_memory && other.tensor_memory->allocations.contains(first)) {
    end_uses(warp.block);
    if (ins.size == 2) end_uses(other);
  }
  memory.allocations.erase(first);
  return ++warp.block.cluster.events;
}

enum TensorShape { k32x32b, k16x256b };  // an instruction's mode

// Calls `visit` with each register's number, a thread, and the cell and the lane in it that they stand for.
template <class Visit> static u32 each_tensor_word(Warp& warp, const Instruction& ins, u32 words,
                                                   TensorOperation operation, Visit visit) {
  u32 at = uniform(warp, ins.in[0], "the address") + ins.offsets[0], lane = at >> 16;
  // Mosaic GPU gives each warp an address among the first warp's lanes, and it gets its own.
  if (lane < 32) at += warp.number % 4 * 32 << 16;
  if (at >> 21 != u32(warp.number % 4) || lane % (ins.mode == k32x32b ? 32 : 16))
    throw Fault{"tensor memory", "the warp cannot start at lane " + str(lane)};
  TensorAccess access(warp, ins, operation);
  access.require_allocated(at, ins.mode == k16x256b ? 2 * words : words);
  auto cell = [&](u32 offset) -> auto& { return access.cell(at + offset, operation == kTensorStore); };
  for (u32 word = 0; word < words; word++) {
    if (ins.mode == k16x256b) {
      for (u32 pair = 0; pair < 4; pair++) {
        auto& own = cell(word / 4 * 8 + 2 * pair + word % 2);
        for (u32 row = 0; row < 8; row++) visit(word, 4 * row + pair, own, row + word / 2 % 2 * 8);
      }
    } else {
      for (u32 half = 0; half < 2; half++) {
        auto& own = cell(word + (half * kLaneGroup << 16));
        for (u32 row = 0; row < kLaneGroup; row++) visit(word, kLaneGroup * half + row, own, row);
      }
    }
  }
  return access.use.time;
}

// in: the address.
HANDLER(tensor_load) {
  Registers& registers = warp.registers;
  for (int r : ins.out) registers.taint[r] = {};
  u32 time = each_tensor_word(warp, ins, ins.out.size(), kTensorLoad,
                              [&](u32 word, u32 thread, auto& cell, u32 row) {
                                registers.row(ins.out[word])[thread] = cell.values[row];
                                registers.taint[ins.out[word]].lanes |= (cell.undefined >> row & 1) << thread;
                              });
  for (int r : ins.out) warp.wgmma_uses[r].loaded_by = time;
  return true;
}

// in: the address and the values.
HANDLER(tensor_store) {
  Registers& registers = warp.registers;
  each_tensor_word(warp, ins, ins.in.size() - 1, kTensorStore,
                   [&](u32 word, u32 thread, auto& cell, u32 row) {
                     int r = ins.in[word + 1];
                     cell.set(row, registers.row(r)[thread], registers.taint[r].lanes >> thread & 1);
                   });
  return true;
}

// mode: the TensorOperation.
HANDLER(tensor_wait) {
  complete_tensor_operations(warp, TensorOperation(ins.mode), warp.tensor.issued[ins.mode]);
  return true;
}

// mode: 1 for after_thread_sync.
HANDLER(tensor_fence) {
  if (ins.mode) warp.at_tensor_fence = warp.clock;
  else
    for (auto operation : {kTensorLoad, kTensorStore})
      warp.clock.raise(tensor_agents(warp).fenced(operation), warp.tensor.complete[operation]);
  return true;
}

static Described described_for_tcgen05(u64 descriptor, bool transposed) {
  // The ISA asks for bit 46, which Mosaic GPU does not set.
  if (descriptor >> 47 & 0x7FFF) throw Fault{"unsupported", "a matrix descriptor of another version or mode"};
  return {descriptor, transposed};
}

static u64 issued_operand(Warp& warp, const Instruction& ins, Mask lanes, int k) {
  if (!std::has_single_bit(lanes)) throw Fault{"divergence", "several lanes issue what is for one thread"};
  return warp.registers.defined(ins.in[k], std::countr_zero(lanes), "an operand") + ins.offsets[k];
}

// 128 rows of 32 bytes, in the same order as the products. in: the address and the descriptor.
HANDLER(tensor_copy) {
  u32 to = issued_operand(warp, ins, lanes, 0);
  Described matrix = described_for_tcgen05(issued_operand(warp, ins, lanes, 1), false);
  if (to >> 16) throw Fault{"tensor memory", "a copy must start at lane 0"};
  TensorAccess tensor(warp, ins, kProduct);
  tensor.require_allocated(to, 8);
  Access access = tensor.of_shared_memory();
  for (u32 lane = 0; lane < kTensorLanes; lane++)
    for (u32 half = 0; half < 2; half++) {
      u32 words[4], undefined[4], row = lane % kLaneGroup;
      access.read(place_in(warp.block.shared, matrix.address(lane / 8, half, lane % 8), 16, 16), 16, words,
                  undefined);
      for (u32 k = 0; k < 4; k++)
        tensor.cell(to + (lane << 16) + 4 * half + k, true).set(row, words[k], undefined[k]);
    }
  return true;
}

// One block's rows. Of 64, lanes 0 to 63 get the left half and the others the right half. Each lane takes its
// row of A from its own tensor memory.
static void multiply(TensorAccess& tensor, Access& access, const ProductShape& shape, u32 to, u64 a_at,
                     bool a_in_tensor_memory, const Panel* b, bool keep) {
  u32 width = shape.columns * shape.rows / kTensorLanes, row_groups = shape.rows / kLaneGroup;
  tensor.require_allocated(to, width);
  if (a_in_tensor_memory) tensor.require_allocated(a_at, 8);
  for (u32 group = 0; group < kTensorLanes / kLaneGroup; group++) {
    using Line = float __attribute__((vector_size(4 * kLaneGroup)));
    alignas(64) float a[16][kLaneGroup];
    u32 lane = group * kLaneGroup << 16;
    Mask undefined = 0;
    for (u32 pair = 0; a_in_tensor_memory && pair < 8; pair++) {
      auto& cell = tensor.cell(a_at + lane + pair, false);
      u16 bits[2][kLaneGroup];
      for (u32 row = 0; row < kLaneGroup; row++)
        bits[0][row] = cell.values[row], bits[1][row] = cell.values[row] >> 16;
      widen(shape.a, bits[0], a[2 * pair], 2 * kLaneGroup), undefined |= cell.undefined;
    }
    for (u32 half = 0; !a_in_tensor_memory && half < 2; half++) {
      Panel panel = described_for_tcgen05(a_at, shape.a_transposed)
                        .read(access, tensor.block->shared, shape.a, group % row_groups * 2 + half);
      panel.arrange(true), undefined |= panel.undefined << 8 * half;
      for (int k = 0; k < 16; k++) memcpy(&a[k][8 * half], panel.values[k / 8][k % 8], 32);
    }
    for (u32 column = 0; column < width; column++) {
      const Panel& panel = b[(group / row_groups * width + column) / 8];
      Line halves[2] = {}, old = {};
      for (int k = 0; k < 8; k++)
        for (int half = 0; half < 2; half++)
          halves[half] += *reinterpret_cast<Line*>(a[8 * half + k]) * panel.values[half][column % 8][k];
      auto& cell = tensor.cell(to + lane + column, true);
      if (keep) memcpy(&old, cell.values, sizeof old);
      Line sum = shape.negated ? old - (halves[0] + halves[1]) : old + (halves[0] + halves[1]);
      memcpy(cell.values, &sum, sizeof sum);
      cell.undefined = (keep ? cell.undefined : 0) | (panel.undefined >> column % 8 & 1 ? 0xFFFF : undefined);
    }
  }
}

// in: the accumulator's address, A's address or descriptor, B's descriptor, the instruction's descriptor, and
// whether to accumulate. mode: 1 if A is in tensor memory. count: 1 if it is weight-stationary.
HANDLER(tensor_product) {
  auto operand = [&](int k) { return issued_operand(warp, ins, lanes, k); };
  u32 to = operand(0), blocks = tensor_memory(warp, ins).blocks;
  ProductShape shape(operand(3), ins.count, blocks);
  if (!shape.is_known || (ins.mode && shape.a_transposed))
    throw Fault{"unsupported", "the instruction descriptor " + str(operand(3))};
  if (to >> 16 || (ins.mode && operand(1) >> 16))
    throw Fault{"tensor memory", "a product's matrices must start at lane 0"};
  if (warp.block.rank % blocks) throw Fault{"unsupported", "a product that a pair's second block starts"};
  auto member = [&](u32 number) -> Block& { return blocks == 1 ? warp.block : of_the_pair(warp, number); };
  TensorAccess tensor(warp, ins, kProduct);
  Access access = tensor.of_shared_memory();

  Panel b[32];
  for (u32 panel = 0, each = shape.columns / 8 / blocks; panel < shape.columns / 8; panel++) {
    b[panel] = described_for_tcgen05(operand(2), shape.b_transposed)
                   .read(access, member(panel / each).shared, shape.b, panel % each);
    b[panel].arrange(false);
  }
  for (u32 number = 0; number < blocks; number++) {
    tensor.block = &member(number);
    multiply(tensor, access, shape, to, operand(1), ins.mode, b, operand(4));
  }
  return true;
}

// Arrives at an mbarrier when the warp's products so far are complete. in: its address, and perhaps a mask of
// the blocks that hear of it there.
HANDLER(tensor_commit) {
  tensor_memory(warp, ins);
  FOR_LANES (lane, lanes) {
    u32 at = address(warp, ins, 0, lane), number = ++warp.tensor.commits;
    if (&block_at(warp, at) != &warp.block) throw Fault{"bounds", "the mbarrier is another block's"};
    Mask ranks = ins.in.size() > 1 ? u16(warp.registers.defined(ins.in[1], lane, "the multicast mask"))
                                   : 1 << warp.block.rank;
    Clock clock = warp.clock;
    clock.raise(tensor_agents(warp).waited(kProduct), warp.tensor.issued[kProduct]), warp.tick();
    FOR_LANES (rank, ranks)
      warp.block.cluster.in_flight.push_back(
          {&find_mbarrier(warp, ins, in_block(rank, at)).barrier, 1, 0, clock, &warp, number});
  }
  return warp.yields = true;
}
