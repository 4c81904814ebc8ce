// An operation on registers alone: a function of one lane, applied to all 32.
#pragma once

#include <utility>

#include "program.h"

struct Operation {
  using Function = void (*)(void* result, const void* const* operands);
  Function function;
  // Where undefined bits go. With neither of these, one makes the lane's whole result undefined.
  int bitwise;      // Each bit of the result depends on at most one bit of each of so many first operands.
  Function spread;  // Gives the result's undefined bits from the operands'.
  int operands;
};

inline std::map<std::string, Operation>& operations() {
  static std::map<std::string, Operation> table;
  return table;
}

template <class T> using Stored = std::conditional_t<sizeof(T) == 8, u64, u32>;

template <class T> T from_lane(Stored<T> bits) {
  if constexpr (std::is_floating_point_v<T>) return std::bit_cast<T>(bits);
  else return T(bits);
}

template <class T> Stored<T> to_lane(T value) {
  if constexpr (std::is_floating_point_v<T>) return std::bit_cast<Stored<T>>(value);
  else return value;
}

template <class F, class Signature = decltype(&F::operator())> struct Lanewise;

template <class F, class Result, class... Operands> struct Lanewise<F, Result (F::*)(Operands...) const> {
  static constexpr int kOperands = sizeof...(Operands);

  static void apply(void* result, const void* const* operands) {
    [&]<size_t... k>(std::index_sequence<k...>) {
      each_lane(static_cast<Stored<Result>*>(result), static_cast<const Stored<Operands>*>(operands[k])...);
    }(std::index_sequence_for<Operands...>());
  }

  static void each_lane(Stored<Result>* __restrict result, const Stored<Operands>* __restrict... rows) {
    for (int lane = 0; lane < 32; lane++)
      result[lane] = to_lane<Result>(F()(from_lane<Operands>(rows[lane])...));
  }
};

[[gnu::noinline]] inline void enter(const char* name, const char* type, Operation operation) {
  operations()[std::string(name) + type] = operation;
}

template <class F> void define(const char* name, const char* type, F, int bitwise = 0) {
  enter(name, type, {Lanewise<F>::apply, bitwise, nullptr, Lanewise<F>::kOperands});
}

template <class F, class Spread> void define_packed(const char* name, const char* type, F, Spread) {
  enter(name, type, {Lanewise<F>::apply, 0, Lanewise<Spread>::apply, Lanewise<F>::kOperands});
}
