// The floating-point formats that are narrower than float. All round to nearest, and to even on a tie.
#pragma once

#include "program.h"

constexpr u16 kHalfNan = 0x7FFF;

struct Bfloat16 {
  static float widen(u16 bits) { return std::bit_cast<float>(u32(bits) << 16); }
  static u16 narrow(float x) {
    u32 bits = std::bit_cast<u32>(x);
    return x != x ? kHalfNan : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
};

// Narrows a magnitude that is not NaN, with no upper limit on the exponent.
template <int kMantissa, int kBias> u32 narrowed(float magnitude) {
  constexpr int kDropped = 23 - kMantissa;
  // Adding this leaves a subnormal's bits at the bottom of the sum.
  constexpr float kAligner = std::bit_cast<float>(u32(127 + 1 - kBias + kDropped) << 23);
  u32 bits = std::bit_cast<u32>(magnitude);
  u32 subnormal = std::bit_cast<u32>(magnitude + kAligner) - std::bit_cast<u32>(kAligner);
  u32 normal =
      (bits - ((127 - kBias) << 23) + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  return bits < (127 + 1 - kBias) << 23 ? subnormal : normal;
}

template <int kMantissa, int kBias> float widened(u32 magnitude) {
  constexpr float kLeast = std::bit_cast<float>(u32(127 + 1 - kBias - kMantissa) << 23);
  float normal = std::bit_cast<float>((magnitude << (23 - kMantissa)) + ((127 - kBias) << 23));
  return magnitude >> kMantissa ? normal : s32(magnitude) * kLeast;
}

struct Float16 {
  static float widen(u16 bits) {
    u32 magnitude = bits & 0x7FFF, finite = std::bit_cast<u32>(widened<10, 15>(magnitude));
    return std::bit_cast<float>((magnitude >= 0x7C00 ? 0x7F800000 | magnitude << 13 : finite) |
                                u32(bits & 0x8000) << 16);
  }
  static u16 narrow(float x) {
    return x != x ? kHalfNan
                  : std::min(narrowed<10, 15>(std::abs(x)), 0x7C00u) | (std::bit_cast<u32>(x) >> 16 & 0x8000);
  }
};

// The 8-bit formats narrow with saturation, which is the only way that PTX offers.
struct E4m3 {
  static float widen(u8 bits) {
    float magnitude = (bits & 0x7F) == 0x7F ? NAN : widened<3, 7>(bits & 0x7F);
    return bits & 0x80 ? -magnitude : magnitude;
  }
  static u8 narrow(float x) {
    return x != x ? 0x7F : std::min(narrowed<3, 7>(std::abs(x)), 0x7Eu) | std::signbit(x) << 7;
  }
};

struct E5m2 {
  static float widen(u8 bits) { return Float16::widen(bits << 8); }
  static u8 narrow(float x) {
    return x != x ? 0x7F : std::min(narrowed<2, 15>(std::abs(x)), 0x7Bu) | std::signbit(x) << 7;
  }
};

// A float that narrows as `x` would, without the error of rounding twice.
inline float rounded_to_odd(double x) {
  float near = x;
  u32 bits = std::bit_cast<u32>(near);
  if (near == x || x != x || bits & 1) return near;
  return std::bit_cast<float>(std::abs(near) > std::abs(x) ? bits - 1 : bits + 1);
}
