// The core is one unit, in the order of its files' names, so this one sees chunks_of in copies.cc.
#include "meter.h"

#include <numeric>
#include <span>

#include "access.h"

constexpr u64 kSector = 32, kWavefront = 128, kBanks = 32;

// The bytes that one lane, or one part of a bulk copy, names.
struct Span {
  u64 at, size;
  auto operator<=>(const Span&) const = default;
};

// Shared memory serves as many lanes at a time as could ask for 128 bytes, and a bank gives one word a
// wavefront. Loads serve twice as many if the lanes read the same in pairs.
static void count_wavefronts(Accesses& counts, const Span* spans, Mask lanes, u64 size, bool loading) {
  auto paired = [&](int distance) {
    FOR_LANES (lane, lanes)
      if (lanes >> (lane ^ distance) & 1 && spans[lane].at != spans[lane ^ distance].at) return false;
    return true;
  };
  u32 width = std::min<u64>(32, kWavefront / size);
  if (loading && width < 32 && (paired(1) || paired(2))) width *= 2;
  for (u32 first = 0; first < 32; first += width) {
    u64 words[kBanks][32];
    u32 depths[kBanks] = {}, deepest = 0;
    FOR_LANES (lane, lanes & (kAllLanes >> (32 - width) << first)) {
      u64 word = spans[lane].at / 4, *seen = words[word % kBanks];  // Its other words conflict as this does.
      u32& depth = depths[word % kBanks];
      if (std::find(seen, seen + depth, word) == seen + depth) seen[depth++] = word;
      deepest = std::max(deepest, depth);
    }
    counts.wavefronts += deepest, counts.ideal_wavefronts += deepest > 0;
  }
}

static void count_sectors(Accesses& counts, Span* begin, Span* end) {
  std::sort(begin, end);
  u64 byte = 0, sector = 0;  // the first that are not counted yet
  for (auto [at, size] : std::span(begin, end)) {
    if (!size || at + size <= byte) continue;
    u64 end_sector = (at + size + kSector - 1) / kSector;
    counts.bytes_used += at + size - std::max(at, byte), byte = at + size;
    counts.sectors += end_sector - std::max(at / kSector, sector), sector = end_sector;
  }
}

// Checks nothing: the handler does.
static void gather(Warp& warp, const Instruction& ins, int operand, Mask lanes, u64 size, Span* spans) {
  FOR_LANES (lane, lanes) {
    u64 at = warp.registers.value(ins.in[operand], lane) + ins.offsets[operand];
    spans[lane] = {warp.registers.wide(ins.in[operand]) ? at : u32(at), size};
  }
}

static Round& round_at(Meter::BlockState& block, u32 level) {
  if (block.rounds.size() <= level) block.rounds.resize(level + 1);
  return block.rounds[level];
}

// The level at which a plain load that starts at `level` has all of its sectors.
static u32 through_cache(Meter::BlockState& block, const Span* spans, u32 level) {
  u32 arrival = level;
  for (auto [at, size] : std::span(spans, 32)) {
    if (!size) continue;
    u32& cached = block.cached.try_emplace(at / kSector, level + 1).first->second;
    arrival = std::max(arrival, cached = std::min(cached, level + 1));
  }
  return arrival;
}

Meter::Meter(const Program& program, const Weights* weights, Accesses* accesses)
    : program_(program), weights_(weights), accesses_(accesses) {
  std::map<Handler, Kind> kinds;
  for (auto [name, kind] :
       std::initializer_list<std::pair<const char*, Kind>>{{"load", kLoad},
                                                           {"atomic", kLoad},
                                                           {"store", kStore},
                                                           {"load_matrices", kMatrices},
                                                           {"store_matrices", kMatrices},
                                                           {"copy", kCopy},
                                                           {"bulk_load", kBulkLoad},
                                                           {"bulk_store", kBulkStore},
                                                           {"wgmma", kWgmma},
                                                           {"tensor_product", kTensorProduct},
                                                           {"tensor_commit", kTensorCommit},
                                                           {"commit_copies", kCommitCopies},
                                                           {"wait_for_copies", kWaitForCopies},
                                                           {"arrive_after_copies", kArriveAfterCopies},
                                                           {"mbarrier_init", kMbarrierInit},
                                                           {"mbarrier_arrive", kMbarrierArrive},
                                                           {"mbarrier_wait", kMbarrierWait},
                                                           {"barrier", kBarrier},
                                                           {"cluster_arrive", kClusterArrive},
                                                           {"cluster_wait", kClusterWait},
                                                           {"fence", kFence},
                                                           {"branch", kBranch},
                                                           {"branch_by_index", kBranch}})
    kinds[handlers().at(name)] = kind;
  for (const Instruction& ins : program.code) kinds_.push_back(kinds[ins.run]);
}

Meter::BlockState& Meter::state_of(const Block& block) {
  BlockState& state = blocks_[block.id];
  if (state.warps.empty()) state.warps.assign(block.warps.size(), {std::vector<u32>(program_.wide.size())});
  return state;
}

void Meter::finish(const Block& block) {
  BlockState& state = state_of(block);
  // From the first product to the last, warps work side by side, some a round ahead. There one is busiest.
  size_t size = state.rounds.size(), first = 0, end = size;
  while (first < end && !state.rounds[first].tensor) first++;
  while (first < end && !state.rounds[end - 1].tensor) end--;
  for (WarpState& warp : state.warps) warp.issued.resize(size);
  auto busiest = std::ranges::max_element(state.warps, {}, [&](const WarpState& warp) {
    return std::reduce(warp.issued.begin() + first, warp.issued.begin() + end);
  });
  for (const WarpState& warp : state.warps)
    for (size_t level = 0; level < size; level++)
      if (level < first || level >= end || &warp == &*busiest)
        state.rounds[level].serial = std::max(state.rounds[level].serial, warp.issued[level]);
  for (Round& round : state.rounds) round.block = block.id, rounds.push_back(round);
  blocks_.erase(block.id);
}

bool Meter::run(BlockState& block, Warp& warp, const Instruction& ins, Mask lanes) {
  WarpState& state = block.warps[warp.number];
  Kind kind = kinds_[ins.pc];
  u32 level = std::max(state.floor, ins.guard < 0 ? 0 : state.levels[ins.guard]);
  if (lanes)
    for (int r : ins.in) level = std::max(level, state.levels[r]);
  if (!ins.renames) state.used = std::max(state.used, level);
  if (kind >= kWaitForCopies) level = state.floor = state.used;
  if (lanes && ins.release && ins.scope == kGpu) level = state.floor = ++state.used;  // Stores must land.

  u32 result = level;
  if (lanes && !(kind == kOther         ? ins.run(warp, ins, lanes)
                 : kind < kCommitCopies ? run_with_addresses(block, warp, ins, lanes, result)
                                        : run_with_waits(block, warp, ins, lanes, level)))
    return false;
  if (lanes)
    for (int r : ins.out) state.levels[r] = lanes == warp.alive ? result : std::max(result, state.levels[r]);
  if (ins.acquire) state.floor = state.used = std::max(state.used, result);

  const Weights& weights = weights_[ins.pc];
  if (!weights.issue) return true;
  Round& round = round_at(block, level);
  round.issue += weights.issue;
  if (lanes) round.special += weights.special, round.tensor += weights.tensor;
  if (state.issued.size() <= level) state.issued.resize(level + 1);
  state.issued[level] += weights.issue;
  return true;
}

Round& Meter::add(BlockState& block, const Instruction& ins, u32 level, const Accesses& counts) {
  Accesses& total = accesses_[ins.pc];
  total.wavefronts += counts.wavefronts, total.ideal_wavefronts += counts.ideal_wavefronts;
  total.sectors += counts.sectors, total.bytes_used += counts.bytes_used, total.tensor += counts.tensor;
  Round& round = round_at(block, level);
  round.wavefronts += counts.wavefronts, round.tensor += counts.tensor;
  return round;
}

// Raises `level` to that of the result.
bool Meter::run_with_addresses(BlockState& block, Warp& warp, const Instruction& ins, Mask lanes,
                               u32& level) {
  Kind kind = kinds_[ins.pc];
  Accesses counts{};
  Span spans[32] = {};
  bool storing = kind == kBulkStore || (kind <= kStore && ins.out.empty());
  u64 size = kind == kMatrices ? 16 : ins.size;
  if (kind <= kStore) size *= kind == kStore ? ins.in.size() - 1 : std::max<size_t>(1, ins.out.size());
  if (kind <= kCopy) gather(warp, ins, 0, lanes, size, spans);  // A load may overwrite its own address.
  auto& in_flight = warp.block.cluster.in_flight;
  size_t earlier = in_flight.size();
  if (!ins.run(warp, ins, lanes)) return false;

  if (kind <= kStore) {
    u64 at = spans[std::countr_zero(lanes)].at;
    if (ins.space >= kShared || at >> 32 == kSharedWindow >> 32)
      count_wavefronts(counts, spans, lanes, size, !storing);
    else if (at >> kArrayShift > 1) count_sectors(counts, spans, spans + 32);  // Parameters are constants.
  } else if (kind == kMatrices) {
    size_t matrices = ins.out.size() + ins.in.size() - 1;
    count_wavefronts(counts, spans, kAllLanes >> (32 - 8 * matrices), size, false);
  } else if (kind == kCopy) {
    count_wavefronts(counts, spans, lanes, size, false);
    gather(warp, ins, 1, lanes, size, spans);
    FOR_LANES (lane, lanes) spans[lane].size = warp.registers.value(ins.in[2], lane);
    count_sectors(counts, spans, spans + 32);
  } else if (kind == kWgmma) {  // A warp reads its own rows of A, and the four read B once between them.
    u64 bytes = 2 * ins.out.size() * 32 / 4 + (ins.in.size() == 6 ? 0 : 16 * 32);
    counts.wavefronts = counts.ideal_wavefronts = (bytes + kWavefront - 1) / kWavefront;
  } else if (kind == kTensorProduct) {
    ProductShape shape(warp.registers.value(ins.in[3], std::countr_zero(lanes)), ins.count, ins.size);
    counts.wavefronts = counts.ideal_wavefronts =
        (shape.columns / ins.size + (ins.mode ? 0 : shape.rows)) * 32 / kWavefront;
    counts.tensor = 2 * shape.rows * shape.columns * 16;
    if (ins.size == 2) add(state_of(warp.block.cluster.blocks[warp.block.rank ^ 1]), ins, level, counts);
  } else {
    int first = std::countr_zero(lanes);
    FOR_LANES (lane, lanes) {
      auto same = [&](int r) { return warp.registers.value(r, lane) == warp.registers.value(r, first); };
      if (int(lane) != first && std::ranges::all_of(ins.in, same)) continue;  // as for one address
      std::vector<Span> far;
      for (const Chunk& chunk : chunks_of(warp, ins, lane, storing))
        far.push_back({chunk.far + chunk.first, u64(chunk.end - chunk.first)});
      counts.ideal_wavefronts = counts.wavefronts += (16 * far.size() + kWavefront - 1) / kWavefront;
      if (ins.space < kShared) count_sectors(counts, far.data(), far.data() + far.size());
    }
  }

  Round& round = add(block, ins, level, counts);
  if (storing) round.stored += kSector * counts.sectors;
  else if (counts.sectors && (kind != kLoad || ins.scope || through_cache(block, spans, level) > level))
    round.loaded += kSector * counts.sectors, round.load_pc = ins.pc, level++;
  WarpState& state = block.warps[warp.number];
  if (kind == kCopy) state.copied = std::max(state.copied, level);
  for (size_t k = earlier; k < in_flight.size(); k++)
    post(*in_flight[k].barrier, in_flight[k].barrier->phase, level);
  return true;
}

bool Meter::run_with_waits(BlockState& block, Warp& warp, const Instruction& ins, Mask lanes, u32 level) {
  Kind kind = kinds_[ins.pc];
  if (kind == kBarrier) return run_barrier(block, warp, ins, lanes);
  WarpState& state = block.warps[warp.number];
  auto mbarrier = [&](int lane) -> Mbarrier& {
    return find_mbarrier(warp, ins, address(warp, ins, 0, lane)).barrier;
  };
  if (kind == kMbarrierArrive || kind == kArriveAfterCopies)
    FOR_LANES (lane, lanes) {
      Mbarrier& barrier = mbarrier(lane);
      post(barrier, barrier.phase, kind == kMbarrierArrive ? level : std::max(level, state.copied));
    }
  auto& in_flight = warp.block.cluster.in_flight;
  size_t earlier = in_flight.size();
  if (!ins.run(warp, ins, lanes)) return false;

  int first = std::countr_zero(lanes);
  for (size_t k = earlier; kind == kTensorCommit && k < in_flight.size(); k++)
    post(*in_flight[k].barrier, in_flight[k].barrier->phase, level);
  if (kind == kClusterArrive || kind == kClusterWait) {
    u32& highest = cluster_levels_[warp.block.id / warp.launch.cluster_size()];
    highest = std::max(highest, level);
    if (kind == kClusterWait) level = highest;
  }
  if (kind == kCommitCopies) state.copy_groups.push_back(state.copied);
  if (kind == kMbarrierInit)
    FOR_LANES (lane, lanes) phases_.erase(&mbarrier(lane));
  if (u32 groups = kind == kWaitForCopies ? warp.copies.all_but(ins.count) : 0)
    level = std::max(level, state.copy_groups[groups - 1]);
  if (kind == kMbarrierWait && warp.registers.value(ins.out[0], first)) {
    Mbarrier& barrier = mbarrier(first);
    if (barrier.phase) level = std::max(level, phases_[&barrier].at(barrier.phase - 1));
  }
  if (kind != kCommitCopies) state.floor = state.used = level;
  return true;
}

bool Meter::run_barrier(BlockState& block, Warp& warp, const Instruction& ins, Mask lanes) {
  u64 number = warp.registers.value(ins.in[0], std::countr_zero(lanes));
  bool arrives = warp.at_barrier == Warp::kAway, ran = ins.run(warp, ins, lanes);
  auto& [level, waiting] = block.barriers[number];
  WarpState& state = block.warps[warp.number];
  if (arrives) level = std::max(level, state.used);
  if (arrives && ins.mode != 1) waiting.push_back(&state);  // Mode 1 only arrives.
  if (warp.block.barriers[number].threads) return ran;
  for (WarpState* each : waiting) each->floor = each->used = std::max(each->used, level);
  level = 0, waiting.clear();
  return ran;
}

void Meter::post(const Mbarrier& barrier, u32 phase, u32 level) {
  auto& levels = phases_[&barrier];
  if (levels.size() <= phase) levels.resize(phase + 1);
  levels[phase] = std::max(levels[phase], level);
}
