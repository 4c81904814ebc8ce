// Vector clocks, which say what is ordered before a warp, and the messages that carry them.
//
// An agent is whatever accesses memory in an order of its own: a warp, each kind of asynchronous operation
// that it starts, or the loads that complete on one mbarrier. Agents are numbered within their block.
#pragma once

#include "program.h"

enum Knowledge {
  kFinished,      // The access is over. That is enough to overwrite what it read.
  kVisible,       // And it was released and acquired at a scope that holds both sides.
  kFencedShared,  // And a proxy fence on shared memory came after it.
  kFencedGlobal,
  kKnowledges
};

class Clock {
 public:
  int block = -1;

  Clock() {}
  explicit Clock(int block) : block(block) {}

  u32 time(int of_block, int agent, Knowledge knowledge) const {
    const Times* times = of_block == block ? &own_ : find(of_block);
    size_t at = agent * kKnowledges + knowledge;
    return times && at < times->size() ? (*times)[at] : 0;
  }

  void raise(int agent, u32 time) {
    size_t at = agent * kKnowledges;
    if (own_.size() <= at) own_.resize(at + kKnowledges);
    for (int knowledge : {kFinished, kVisible}) own_[at + knowledge] = std::max(own_[at + knowledge], time);
  }

  void join(const Clock& other) {
    if (other.block == block) return raise_all(own_, other.own_), join_foreign(other.foreign_);
    auto rest = std::make_shared<Foreign>();
    if (other.foreign_)
      for (auto& entry : *other.foreign_) {
        if (entry.first == block) raise_all(own_, *entry.second);
        else rest->push_back(entry);
      }
    rest->emplace(position(*rest, other.block), other.block, std::make_shared<Times>(other.own_));
    join_foreign(rest);
  }

  // A block's fence on its shared memory holds for the copies and products that another block starts there.
  Clock only_finished() const {
    return changed([](u32* times) { times[kVisible] = times[kFencedGlobal] = 0; });
  }

  void fence_proxy(Knowledge fenced) {
    *this = changed([=](u32* times) { times[fenced] = std::max(times[fenced], times[kVisible]); });
  }

 private:
  using Times = std::vector<u32>;                                             // [agent][knowledge]
  using Foreign = std::vector<std::pair<int, std::shared_ptr<const Times>>>;  // sorted by block

  // Most kernels never hear of another block, and the warps of one that does soon share what they heard.
  Times own_;
  std::shared_ptr<const Foreign> foreign_;

  static Foreign::const_iterator position(const Foreign& foreign, int block) {
    return std::partition_point(foreign.begin(), foreign.end(), [=](auto& x) { return x.first < block; });
  }

  const Times* find(int of_block) const {
    if (!foreign_) return nullptr;
    auto found = position(*foreign_, of_block);
    return found != foreign_->end() && found->first == of_block ? found->second.get() : nullptr;
  }

  static void raise_all(Times& times, const Times& other) {
    if (times.size() < other.size()) times.resize(other.size());
    u32* __restrict to = times.data();
    const u32* __restrict from = other.data();
    for (size_t at = 0, end = other.size(); at < end; at++) to[at] = std::max(to[at], from[at]);
  }

  void join_foreign(const std::shared_ptr<const Foreign>& other) {
    if (!other || other == foreign_) return;
    if (!foreign_) return void(foreign_ = other);
    Foreign merged = *foreign_;
    for (auto& [of_block, times] : *other) {
      auto at = merged.begin() + (position(merged, of_block) - merged.begin());
      if (at == merged.end() || at->first != of_block) {
        merged.emplace(at, of_block, times);
      } else if (at->second != times) {
        Times both = *at->second;
        raise_all(both, *times);
        if (both == *times) at->second = times;
        else if (both != *at->second) at->second = std::make_shared<Times>(std::move(both));
      }
    }
    if (merged == *other) foreign_ = other;
    else if (merged != *foreign_) foreign_ = std::make_shared<Foreign>(std::move(merged));
  }

  template <class Change> Clock changed(Change change) const {
    auto apply = [&](Times times) {
      for (size_t at = 0; at < times.size(); at += kKnowledges) change(&times[at]);
      return times;
    };
    Clock result(block);
    result.own_ = apply(own_);
    if (foreign_) {
      auto foreign = std::make_shared<Foreign>(*foreign_);
      for (auto& entry : *foreign) entry.second = std::make_shared<Times>(apply(*entry.second));
      result.foreign_ = foreign;
    }
    return result;
  }
};

// What has been released through one location: an mbarrier, a cluster's barrier, a flag or a counter.
struct Mailbox {
  struct Message {
    Clock clock;
    int scope;
  };
  std::vector<Message> messages;

  void post(const Clock& clock, int scope) {
    for (auto& message : messages)
      if (message.clock.block == clock.block && message.scope == scope) return message.clock.join(clock);
    messages.push_back({clock, scope});
  }
};
