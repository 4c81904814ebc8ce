// Starts clusters, and runs their warps and completes their copies in a seeded random order.
//
// Clusters take their places on the card in the grid's order. Of those that have a place, only a few run at a
// time, and more only when those few all wait.
//
// A sample runs one cluster at a time, from all over the grid, until it has executed enough instructions.
#pragma once

#include <array>
#include <numeric>
#include <random>

#include "control.h"

class Scheduler {
 public:
  // `meter` may be null, and a `sample` of 0 instructions is the whole grid.
  Scheduler(Launch& launch, Meter* meter, u64 sample)
      : launch_(launch), settings_(launch.settings), meter_(meter), sample_(sample), random_(settings_.seed) {
    for (int axis = 0; axis < 3; axis++) clusters_ *= settings_.grid[axis] / settings_.cluster[axis];
    // From never before a warp needs it, to at once.
    eagerness_ = std::array{0, 1, 4, 16}[settings_.seed % 4];
    if (sample)
      for (stride_ = clusters_ * 0.618; std::gcd(stride_, clusters_) != 1;) stride_++;
  }

  void run() {
    constexpr int kPatience = 1000;  // looks by every spinning warp at memory that has not changed
    size_t places = sample_ ? 1 : std::max<s64>(1, settings_.resident_blocks / launch_.cluster_size());
    size_t at_a_time = 1 << random_() % 4;
    for (int futile = 0;;) {
      if (sample_ && launch_.instructions >= sample_) next_ = clusters_;
      while (next_ < clusters_ && placed_.size() + running_.size() < places)
        placed_.push_back(next_++ * stride_ % clusters_);
      while (running_.size() < at_a_time && !placed_.empty()) start_one();
      if (running_.empty() || launch_.instructions >= u64(settings_.abort_after)) return;
      u64 changes = launch_.changes;
      size_t before = running_.size();
      bool moved = advance_one();
      if (changes != launch_.changes || running_.size() != before) futile = 0;
      if (launch_.instructions > u64(settings_.instruction_limit))
        throw Fault{"deadlock",
                    "still running after " + str(launch_.instructions) + " instructions" + positions()};
      if (moved) continue;
      if (!placed_.empty()) start_one();
      else if (futile++ == kPatience || !wake_spinners())
        throw Fault{"deadlock", "no warp can go on" + positions()};
    }
  }

 private:
  Launch& launch_;
  const Settings& settings_;
  Meter* meter_;
  u64 sample_, stride_ = 1;
  std::mt19937_64 random_;
  int eagerness_, clusters_ = 1, next_ = 0;
  std::vector<int> placed_;
  std::vector<std::unique_ptr<Cluster>> running_;
  std::vector<std::unique_ptr<Registers>> spare_registers_;

  template <class T> T take_any(std::vector<T>& items) {
    std::swap(items[random_() % items.size()], items.back());
    T item = std::move(items.back());
    items.pop_back();
    return item;
  }

  Completion take_completion(std::vector<Completion>& in_flight) {
    Completion taken = take_any(in_flight);
    for (Completion& other : in_flight)
      if (other.committer == taken.committer && other.commit < taken.commit) std::swap(other, taken);
    return taken;
  }

  void start_one() {
    int number = take_any(placed_);
    Cluster& cluster = *running_.emplace_back(new Cluster);
    for (int axis = 0, rest = number; axis < 3; axis++) {
      int size = settings_.grid[axis] / settings_.cluster[axis];
      cluster.index[axis] = rest % size, rest /= size;
    }
    for (int rank = 0; rank < launch_.cluster_size(); rank++)
      start_block(cluster, number * launch_.cluster_size() + rank, rank);
  }

  void start_block(Cluster& cluster, int id, int rank) {
    Block& block = cluster.blocks.emplace_back(cluster, id, rank);
    for (int axis = 0, rest = rank; axis < 3; rest /= settings_.cluster[axis++])
      block.index[axis] = cluster.index[axis] * settings_.cluster[axis] + rest % settings_.cluster[axis];
    u64 size = kSharedBase + settings_.shared_bytes;
    block.bytes.assign(2 * size, 0xFF);
    block.shared = {"block " + str(id) + "'s shared memory",
                    &block.bytes[0],
                    &block.bytes[size],
                    kSharedBase,
                    size,
                    true,
                    true};
    block.shared.keep_history();
    block.alive = settings_.block[0] * settings_.block[1] * settings_.block[2] / 32;
    block.agents = block.alive * kAgentsPerWarp, cluster.alive += block.alive;
    block.warpgroup_steps.resize(block.alive / 4);
    for (int number = 0; number < block.alive; number++) {
      auto storage = spare_registers_.empty() ? std::make_unique<Registers>(launch_.program)
                                              : take_any(spare_registers_);
      Registers& registers = *storage;
      registers.reset();
      for (int lane = 0; lane < 32; lane++)
        for (int r : kSharedBaseRows) registers.set(r, lane, {in_block(rank, kSharedBase)});
      Warp& warp = block.warps.emplace_back(launch_, block, number, std::move(storage), registers);
      warp.priority = 1 << random_() % 6, warp.register_budget = settings_.registers;
      warp.clock = Clock(id), warp.clock.raise(warp.agent(kThread), warp.now);
      for (Clock& clock : warp.observed) clock = Clock(id);
      warp.may_use_arrays = !launch_.program.waits_for_grid;
      warp.wgmma_uses.resize(launch_.program.wide.size());
    }
  }

  bool advance_one() {
    for (size_t k = 0, first = random_(); k < running_.size(); k++) {
      auto cluster = running_.begin() + (first % running_.size() + k) % running_.size();
      int steps = 0;
      for (int burst = 1 + random_() % 64; steps < burst && step(**cluster);) steps++;
      if (!(*cluster)->alive) {
        for (Block& block : (*cluster)->blocks) {
          if (meter_) meter_->finish(block);
          for (Warp& warp : block.warps) spare_registers_.push_back(std::move(warp.storage));
        }
        return running_.erase(cluster), true;
      }
      if (steps) return true;
    }
    return false;
  }

  bool step(Cluster& cluster) {
    Warp* chosen = nullptr;
    u64 best = 0;
    for (Block& block : cluster.blocks)
      for (Warp& warp : block.warps) {
        u64 now = warp.state == Warp::kSpinning ? launch_.changes : cluster.events;
        if (!warp.alive || (warp.state != Warp::kReady && warp.slept_at == now)) continue;
        if (u64 draw = (1 + (random_() >> 40)) * warp.priority; draw > best) best = draw, chosen = &warp;
      }
    if (!cluster.in_flight.empty() && (!chosen || int(random_() % 16) < eagerness_))
      return complete(launch_, cluster, take_completion(cluster.in_flight)), true;
    if (chosen) run_warp(*chosen, meter_);
    return chosen;
  }

  template <class Visit> void each_warp(Visit visit) {
    for (auto& cluster : running_)
      for (Block& block : cluster->blocks)
        for (Warp& warp : block.warps)
          if (warp.alive) visit(warp);
  }

  bool wake_spinners() {
    bool found = false;
    each_warp([&](Warp& warp) {
      if (warp.state == Warp::kSpinning) warp.state = Warp::kReady, found = true;
    });
    launch_.nanoseconds += 10'000'000;  // so that a spin with a time limit ends
    return found;
  }

  std::string positions() {
    std::map<int, std::vector<Warp*>> by_pc;
    each_warp([&](Warp& warp) { by_pc[warp.path.pc - (warp.state == Warp::kSpinning)].push_back(&warp); });
    std::string text = next_ < clusters_
                           ? ", and " + str(clusters_ - next_) + " clusters have no place on the card yet"
                           : "";
    for (auto& [pc, warps] : by_pc)
      text += "\n" + str(warps.size()) + " warps, among them warp " + str(warps[0]->number) + " of block " +
              str(warps[0]->block.id) + ", are at @" + str(pc);
    return text;
  }
};
