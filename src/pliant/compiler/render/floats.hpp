// Bit-level float conversions and the exponential for the host, with no branch, table or call.
// A loop over any of them vectorises, and the exponential also takes vectors that have a `Format`.
#pragma once
#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")
#define MOD_FUNCTION INLINE
#include "mod_support.h"

INLINE constexpr float infinity() { return __builtin_inff(); }
INLINE constexpr float not_a_number() { return __builtin_nanf(""); }

template <class To, class From> INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// Converts from the storage type to the compute type.
template <class T> INLINE T widen(T x) { return x; }
INLINE float widen(BFloat16 x) { return bit_cast<float>(u32(x.bits) << 16); }
INLINE float widen(Half x) {
  constexpr u32 REBIAS = (127 - 15) << 23;
  const i32 magnitude = x.bits & 0x7fff;
  const u32 normal = (magnitude << 13) + (magnitude < 0x7c00 ? REBIAS : 2 * REBIAS);
  const u32 subnormal = bit_cast<u32>(float(magnitude) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400 ? subnormal : normal) | u32(x.bits & 0x8000) << 16);
}

// Drops the low bits of a number, rounding to the nearest and ties to even.
INLINE u32 round_off(u32 x, int bits) { return (x + (1u << (bits - 1)) - 1 + (x >> bits & 1)) >> bits; }

template <class Stored, class T> INLINE Stored narrow(T x) { return Stored(x); }
template <> INLINE BFloat16 narrow(float x) {
  return {static_cast<unsigned short>(x == x ? round_off(bit_cast<u32>(x), 16) : 0x7fc0)};
}
template <> INLINE Half narrow(float x) {
  const float magnitude = __builtin_fabsf(x);
  const u32 normal = round_off(bit_cast<u32>(magnitude) - ((127 - 15) << 23), 13);
  const u32 subnormal = bit_cast<u32>(magnitude + 0.5f) - bit_cast<u32>(0.5f);  // floats near a half are 2^-24 apart
  const u32 finite = magnitude < 0x1p-14f ? subnormal : normal, beyond = x == x ? 0x7c00 : 0x7e00;
  return {static_cast<unsigned short>((magnitude < 0x1p16f ? finite : beyond) | (bit_cast<u32>(x) >> 16 & 0x8000))};
}

template <class T> struct Format;
template <> struct Format<float> {
  typedef float Lane;
  typedef u32 Bits;
  static constexpr int MANTISSA = 23, BIAS = 127, SERIES_TERMS = 6;
};
template <> struct Format<double> {
  typedef double Lane;
  typedef u64 Bits;
  static constexpr int MANTISSA = 52, BIAS = 1023, SERIES_TERMS = 12;
};

constexpr double LN2 = 0.6931471805599453, LOG2E = 1.4426950408889634;

constexpr double series_coefficient(int n) { return n ? series_coefficient(n - 1) * LN2 / n : 1; }

// (2^f - 1) / f, by Taylor's series.
template <class T, int TERMS, int N = 1> INLINE T exp2_series(T f) {
  constexpr typename Format<T>::Lane coefficient = series_coefficient(N);
  if constexpr (N == TERMS) return coefficient - T{};
  else return exp2_series<T, TERMS, N + 1>(f) * f + coefficient;
}

// 2^x as `power * (1 + rest)`, where `power` is 2^round(x). x is within the exponent's range, or NaN.
template <class T> struct Exp2 {
  T power, rest;

  template <int TERMS = Format<T>::SERIES_TERMS> static INLINE Exp2 of(T x) {
    typedef Format<T> F;
    // Floats of this size are whole numbers, so the sum's low bits are the biased exponent.
    constexpr typename F::Lane rounder = (3ull << (F::MANTISSA - 1)) + F::BIAS;
    const T rounded = x + rounder, fraction = x - (rounded - rounder);
    const T power = bit_cast<T>(bit_cast<typename F::Bits>(rounded) << F::MANTISSA);
    return {power, exp2_series<T, TERMS>(fraction) * fraction};
  }
  INLINE T value() const { return power * rest + power; }
  INLINE T less_one() const { return power * rest + (power - 1); }
};
