// Floating-point arithmetic and conversions. An approximate instruction is computed as exactly as the host
// can.
#include <limits>

#include "formats.h"
#include "operation.h"

static float flushed(float x) { return std::abs(x) < 0x1p-126f ? std::copysign(0.f, x) : x; }

// -0 is less than +0, and a NaN gives way to a number.
template <class T> static T least(T a, T b) { return b != b || a < b || (a == b && std::signbit(a)) ? a : b; }
template <class T> static T greatest(T a, T b) {
  return b != b || a > b || (a == b && std::signbit(b)) ? a : b;
}
template <class T> static T unless_nan(T a, T b, T result) { return a != a || b != b ? T(NAN) : result; }

// The card has one NaN in single precision. The host keeps an operand's bits, so its sums would not commute.
static float canonical(float x) { return x != x ? std::bit_cast<float>(0x7FFFFFFF) : x; }
static double canonical(double x) { return x; }

template <class T> static void define_reals(const char* type) {
  define("add", type, [](T a, T b) { return canonical(a + b); });
  define("sub", type, [](T a, T b) { return canonical(a - b); });
  define("mul", type, [](T a, T b) { return canonical(a * b); });
  define("fma", type, [](T a, T b, T c) { return canonical(std::fma(a, b, c)); });
  define("div", type, [](T a, T b) { return a / b; });
  define("rcp", type, [](T a) { return 1 / a; });
  define("sqrt", type, [](T a) { return std::sqrt(a); });
  define("rsqrt", type, [](T a) { return 1 / std::sqrt(a); });
  define("neg", type, [](T a) { return -a; });
  define("abs", type, [](T a) { return std::abs(a); });
  define("copysign", type, [](T a, T b) { return std::copysign(b, a); });
  define("min", type, [](T a, T b) { return least(a, b); });
  define("max", type, [](T a, T b) { return greatest(a, b); });
  define("setp.eq", type, [](T a, T b) { return a == b; });
  define("setp.ne", type, [](T a, T b) { return a < b || a > b; });
  define("setp.lt", type, [](T a, T b) { return a < b; });
  define("setp.le", type, [](T a, T b) { return a <= b; });
  define("setp.num", type, [](T a, T b) { return a == a && b == b; });
  define("round.rni", type, [](T a) { return std::nearbyint(a); });
  define("round.rzi", type, [](T a) { return std::trunc(a); });
  define("round.rmi", type, [](T a) { return std::floor(a); });
  define("round.rpi", type, [](T a) { return std::ceil(a); });
}

static float sum_rounded_down(float a, float b) {
  float sum = a + b, of_b = sum - a, error = (a - (sum - of_b)) + (b - of_b);
  if (sum == 0) return -(-a - b);
  bool overflows = sum == INFINITY && std::isfinite(a) && std::isfinite(b);
  return canonical(error < 0 || overflows ? std::nextafter(sum, -INFINITY) : sum);
}

static void define_singles() {
  define("add.rm", ".f32", [](float a, float b) { return sum_rounded_down(a, b); });
  define("min.NaN", ".f32", [](float a, float b) { return unless_nan(a, b, least(a, b)); });
  define("max.NaN", ".f32", [](float a, float b) { return unless_nan(a, b, greatest(a, b)); });
  // It multiplies by the reciprocal, which it flushes.
  define("div.approx", ".f32",
         [](float a, float b) { return std::abs(b) > 0x1p126f ? a * flushed(1 / b) : a / b; });
  define("ex2", ".f32", [](float a) { return std::exp2(a); });
  define("ex2.ftz", ".f32", [](float a) { return a < -126 ? 0 : std::exp2(a); });
  define("lg2", ".f32", [](float a) { return std::log2(a); });
  define("tanh", ".f32", [](float a) { return std::tanh(a); });
  define("sin", ".f32", [](float a) { return std::sin(a); });
  define("cos", ".f32", [](float a) { return std::cos(a); });
  define("flush", ".f32", [](float a) { return flushed(a); });
  define("saturate", ".f32", [](float a) { return a > 0 ? std::min(a, 1.f) : 0; });
  define("widen", ".f32", [](float a) -> double { return a; });
  define("narrow", ".f64", [](double a) -> float { return a; });
  define("narrow_to_odd", ".f64", [](double a) { return rounded_to_odd(a); });
}

// The product is exact in a double, but `c` may be too small to show in the sum, and still break a tie.
static float fused_to_odd(float a, float b, float c) {
  double product = double(a) * b, sum = product + c;
  return rounded_to_odd(sum == product && c && std::isfinite(sum) ? sum + std::copysign(sum, c) * 0x1p-40
                                                                  : sum);
}

static u32 spread_halves(u32 bits) { return (bits & 0xFFFF ? 0xFFFF : 0) | (bits >> 16 ? 0xFFFF0000 : 0); }

// Each serves one element too, in the low half.
template <class Format, class F> static void define_pairs(const char* name, const char* type, F) {
  auto one = [](auto... bits) -> u32 { return Format::narrow(F()(Format::widen(bits)...)); };
  using One = decltype(one);
  if constexpr (Lanewise<F>::kOperands == 1)
    define_packed(
        name, type, [](u32 a) { return One()(a) | One()(a >> 16) << 16; },
        [](u32 a) { return spread_halves(a); });
  else if constexpr (Lanewise<F>::kOperands == 2)
    define_packed(
        name, type, [](u32 a, u32 b) { return One()(a, b) | One()(a >> 16, b >> 16) << 16; },
        [](u32 a, u32 b) { return spread_halves(a | b); });
  else
    define_packed(
        name, type,
        [](u32 a, u32 b, u32 c) { return One()(a, b, c) | One()(a >> 16, b >> 16, c >> 16) << 16; },
        [](u32 a, u32 b, u32 c) { return spread_halves(a | b | c); });
}

// A float holds more than twice the digits, so rounding a sum or a product twice does no harm.
template <class Format> static void define_halves(const char* type) {
  define_pairs<Format>("add", type, [](float a, float b) { return a + b; });
  define_pairs<Format>("sub", type, [](float a, float b) { return a - b; });
  define_pairs<Format>("mul", type, [](float a, float b) { return a * b; });
  define_pairs<Format>("fma", type, [](float a, float b, float c) { return fused_to_odd(a, b, c); });
  define_pairs<Format>("neg", type, [](float a) { return -a; });
  define_pairs<Format>("abs", type, [](float a) { return std::abs(a); });
  define_pairs<Format>("min", type, [](float a, float b) { return least(a, b); });
  define_pairs<Format>("max", type, [](float a, float b) { return greatest(a, b); });
  define_pairs<Format>("min.NaN", type, [](float a, float b) { return unless_nan(a, b, least(a, b)); });
  define_pairs<Format>("max.NaN", type, [](float a, float b) { return unless_nan(a, b, greatest(a, b)); });
  define_pairs<Format>("ex2", type, [](float a) { return std::exp2(a); });
  define_pairs<Format>("tanh", type, [](float a) { return std::tanh(a); });
  define_packed("widen", type, [](u16 a) { return Format::widen(a); }, [](u16 a) { return a ? ~0u : 0; });
  define_packed(
      "narrow", type,
      [](float high, float low) { return u32(Format::narrow(high)) << 16 | Format::narrow(low); },
      [](u32 high, u32 low) { return (high ? 0xFFFF0000 : 0) | (low ? 0xFFFF : 0); });
}

template <class Format> static void define_bytes(const char* type) {
  define_packed(
      "widen", type,
      [](u16 a) {
        return u32(Float16::narrow(Format::widen(a >> 8))) << 16 | Float16::narrow(Format::widen(a));
      },
      [](u16 a) { return spread_halves((a & 255) | (a >> 8) << 16); });
  define_packed(
      "narrow", type,
      [](float high, float low) -> u32 { return Format::narrow(high) << 8 | Format::narrow(low); },
      [](u32 high, u32 low) -> u32 { return (high ? 0xFF00 : 0) | (low ? 0xFF : 0); });
}

template <class T> static void define_integer_conversions(const char* type) {
  define("to_single", type, [](T a) -> float { return a; });
  define("to_double", type, [](T a) -> double { return a; });
  define("from_double", type, [](double a) -> T {
    using Limits = std::numeric_limits<T>;
    if (a != a) return sizeof(T) == 8 ? T(1ull << 63) : 0;
    return a <= double(Limits::min()) ? Limits::min() : a >= double(Limits::max()) ? Limits::max() : T(a);
  });
}

static const bool has_floats = [] {
  define_reals<float>(".f32"), define_reals<double>(".f64"), define_singles();
  define_halves<Float16>(".f16"), define_halves<Bfloat16>(".bf16");
  define_bytes<E4m3>(".e4m3"), define_bytes<E5m2>(".e5m2");
  define_integer_conversions<u8>(".u8"), define_integer_conversions<s8>(".s8");
  define_integer_conversions<u16>(".u16"), define_integer_conversions<s16>(".s16");
  define_integer_conversions<u32>(".u32"), define_integer_conversions<s32>(".s32");
  define_integer_conversions<u64>(".u64"), define_integer_conversions<s64>(".s64");
  return true;
}();
