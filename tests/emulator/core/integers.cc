// Arithmetic on integers, bits and predicates.
#include "machine.h"
#include "operation.h"

template <class T> constexpr u32 kBits = 8 * sizeof(T);
template <class T> using Twice = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 2, s32, std::conditional_t<sizeof(T) == 4, s64, __int128>>,
    std::conditional_t<sizeof(T) == 2, u32, std::conditional_t<sizeof(T) == 4, u64, unsigned __int128>>>;

template <class T> static T low_bits(u32 count) { return count >= kBits<T> ? ~T(0) : (T(1) << count) - 1; }

// Those for which the sign makes no difference.
template <class T> static void define_bits(const char* type) {
  using Promoted = Stored<T>;
  define("mov", type, [](T a) { return a; }, 1);
  define("selp", type, [](T a, T b, bool p) { return p ? a : b; }, 3);
  define("and", type, [](T a, T b) -> T { return a & b; }, 2);
  define("or", type, [](T a, T b) -> T { return a | b; }, 2);
  define("xor", type, [](T a, T b) -> T { return a ^ b; }, 2);
  define("not", type, [](T a) -> T { return ~a; }, 1);
  define("shl", type, [](T a, u32 n) -> T { return n < kBits<T> ? Promoted(a) << n : 0; }, 1);
  define("add", type, [](T a, T b) -> T { return a + b; });
  define("sub", type, [](T a, T b) -> T { return a - b; });
  define("neg", type, [](T a) -> T { return -a; });
  define("mul.lo", type, [](T a, T b) -> T { return Promoted(a) * b; });
  define("mad.lo", type, [](T a, T b, T c) -> T { return Promoted(a) * b + c; });
  define("setp.eq", type, [](T a, T b) { return a == b; });
  define("setp.ne", type, [](T a, T b) { return a != b; });
  if constexpr (sizeof(T) > 2) {
    define("popc", type, [](T a) -> u32 { return std::popcount(a); });
    define("clz", type, [](T a) -> u32 { return std::countl_zero(a); });
    define(
        "brev", type,
        [](T a) {
          T reversed = 0;
          for (u32 k = 0; k < kBits<T>; k++) reversed = reversed << 1 | (a >> k & 1);
          return reversed;
        },
        1);
    define(
        "bfi", type,
        [](T a, T b, u32 start, u32 length) -> T {
          start &= 255;
          return start >= kBits<T>
                     ? b
                     : (b & ~(low_bits<T>(length & 255) << start)) | (a & low_bits<T>(length & 255)) << start;
        },
        2);
  }
}

template <class T> static void define_numbers(const char* type) {
  using Unsigned = std::make_unsigned_t<T>;
  constexpr bool kSigned = std::is_signed_v<T>;
  define("shr", type, [](T a, u32 n) -> T { return n < kBits<T> ? a >> n : kSigned && a < 0 ? -1 : 0; }, 1);
  define("min", type, [](T a, T b) { return std::min(a, b); });
  define("max", type, [](T a, T b) { return std::max(a, b); });
  define("mul.hi", type, [](T a, T b) -> T { return Twice<T>(a) * b >> kBits<T>; });
  define("setp.lt", type, [](T a, T b) { return a < b; });
  define("setp.le", type, [](T a, T b) { return a <= b; });
  // The ISA leaves a division by zero to the machine.
  define("div", type, [](T a, T b) -> T {
    return !b ? -1 : kSigned && b == T(-1) ? T(-Unsigned(a)) : a / b;
  });
  define("rem", type, [](T a, T b) -> T { return !b ? -1 : kSigned && b == T(-1) ? 0 : a % b; });
  if constexpr (kSigned) define("abs", type, [](T a) -> T { return a < 0 ? -Unsigned(a) : a; });
  if constexpr (sizeof(T) < 8) define("mul.wide", type, [](T a, T b) { return Twice<T>(Twice<T>(a) * b); });
  if constexpr (sizeof(T) > 2) {
    define(
        "bfe", type,
        [](T a, u32 start, u32 length) -> T {
          start &= 255, length &= 255;
          u32 kept = start < kBits<T> ? std::min(length, kBits<T> - start) : 0;
          Unsigned field = kept ? Unsigned(a) >> start & low_bits<Unsigned>(kept) : 0;
          bool sign = kSigned && length && a >> std::min(start + length - 1, kBits<T> - 1) & 1;
          return sign ? field | ~low_bits<Unsigned>(kept) : field;
        },
        1);
    define("bfind", type, [](T a) -> u32 { return std::bit_width(Unsigned(a < 0 ? ~a : a)) - 1; });
    define("bfind.shiftamt", type, [](T a) -> u32 {
      Unsigned bits = a < 0 ? ~a : a;
      return bits ? std::countl_zero(bits) : ~0u;
    });
  }
}

template <class T> static void define_conversions(const char* type) {
  define("extend32", type, [](T a) -> u32 { return a; }, 1);
  define("extend64", type, [](T a) -> u64 { return a; }, 1);
}

static void define_words() {
  define("pack", ".b32", [](u16 low, u16 high) { return u32(high) << 16 | low; }, 2);
  define("pack", ".b64", [](u32 low, u32 high) { return u64(high) << 32 | low; }, 2);
  define("high", ".b32", [](u32 a) { return a >> 16; }, 1);
  define("high", ".b64", [](u64 a) -> u32 { return a >> 32; }, 1);
  define(
      "prmt", ".b32",
      [](u32 a, u32 b, u32 selectors) {
        u32 result = 0;
#pragma GCC unroll 4
        for (int k = 0; k < 4; k++) {
          u32 selector = selectors >> 4 * k, byte = (selector & 4 ? b : a) >> 8 * (selector & 3) & 255;
          result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * k;
        }
        return result;
      },
      2);
  define(
      "lop3", ".b32",
      [](u32 a, u32 b, u32 c, u32 table) {
        u32 result = 0;
#pragma GCC unroll 8
        for (int k = 0; k < 8; k++)
          result |= -(table >> k & 1) & (k & 4 ? a : ~a) & (k & 2 ? b : ~b) & (k & 1 ? c : ~c);
        return result;
      },
      3);
  define(
      "shf.l.wrap", ".b32", [](u32 a, u32 b, u32 n) -> u32 { return (u64(b) << 32 | a) << (n & 31) >> 32; },
      2);
  define("shf.r.wrap", ".b32", [](u32 a, u32 b, u32 n) -> u32 { return (u64(b) << 32 | a) >> (n & 31); }, 2);
  define(
      "shf.l.clamp", ".b32",
      [](u32 a, u32 b, u32 n) -> u32 { return (u64(b) << 32 | a) << std::min(n, 32u) >> 32; }, 2);
  define(
      "shf.r.clamp", ".b32",
      [](u32 a, u32 b, u32 n) -> u32 { return (u64(b) << 32 | a) >> std::min(n, 32u); }, 2);
  define("mov", ".pred", [](bool a) { return a; }, 1);
  define("not", ".pred", [](bool a) { return !a; }, 1);
  define("and", ".pred", [](bool a, bool b) -> bool { return a & b; }, 2);
  define("or", ".pred", [](bool a, bool b) -> bool { return a | b; }, 2);
  define("xor", ".pred", [](bool a, bool b) { return a != b; }, 2);
  define("mapa", ".b32", [](u32 a, u32 rank) { return in_block(rank, a); });
  define("mapa", ".b64",
         [](u64 a, u32 rank) { return (a & ~(0xFFull << kRankShift)) | u64(rank) << kRankShift; });
  define("shared_to_generic", "", [](u64 a) { return u32(a) | kSharedWindow; });
}

static const bool has_integers = [] {
  define_bits<u16>(".b16"), define_bits<u32>(".b32"), define_bits<u64>(".b64");
  define_numbers<u16>(".u16"), define_numbers<u32>(".u32"), define_numbers<u64>(".u64");
  define_numbers<s16>(".s16"), define_numbers<s32>(".s32"), define_numbers<s64>(".s64");
  define_conversions<u8>(".u8"), define_conversions<u16>(".u16"), define_conversions<u32>(".u32"),
      define_conversions<u64>(".u64");
  define_conversions<s8>(".s8"), define_conversions<s16>(".s16"), define_conversions<s32>(".s32"),
      define_conversions<s64>(".s64");
  define_words();
  return true;
}();
