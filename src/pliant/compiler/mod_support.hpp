// Completes mod_support.h for the host, with no header from the compiler: parsing those would take most of a build.
#pragma once
#include "floats.hpp"

template <class T> MOD_FUNCTION auto fetch(const T* at) { return widen(*at); }
MOD_FUNCTION bool fetch(const bool* at) { return *reinterpret_cast<const unsigned char*>(at); }  // this vectorises

// A mask is compiled without fused multiply-adds, so that a float or a double has been rounded already.
template <class Stored, class T> MOD_FUNCTION T fit(T x) { return widen(narrow<Stored>(x)); }

// An offset that is not affine in the positions. If it is a converted comparison, as in `table[(score > 0).long()]`,
// GCC 13 gathers at the bytes of an AVX-512 mask register. Mixing in a zero that it cannot foresee prevents that.
template <class T> MOD_FUNCTION T scattered(T offset, i64 size) { return offset ^ T(size >> 63); }

namespace exact {
#define DEFINE_EXACT(name, library_name)                                      \
  MOD_FUNCTION float name(float x) { return __builtin_##library_name##f(x); } \
  MOD_FUNCTION double name(double x) { return __builtin_##library_name(x); }
DEFINE_EXACT(floor, floor) DEFINE_EXACT(ceil, ceil) DEFINE_EXACT(round, rint) DEFINE_EXACT(trunc, trunc)
DEFINE_EXACT(exp, exp) DEFINE_EXACT(exp2, exp2) DEFINE_EXACT(expm1, expm1)
DEFINE_EXACT(log, log) DEFINE_EXACT(log2, log2) DEFINE_EXACT(log1p, log1p)
DEFINE_EXACT(sqrt, sqrt) DEFINE_EXACT(erf, erf)
DEFINE_EXACT(sin, sin) DEFINE_EXACT(cos, cos) DEFINE_EXACT(tan, tan) DEFINE_EXACT(tanh, tanh)
MOD_FUNCTION float pow(float a, float b) { return __builtin_powf(a, b); }
MOD_FUNCTION double pow(double a, double b) { return __builtin_pow(a, b); }
MOD_FUNCTION float fmod(float a, float b) { return __builtin_fmodf(a, b); }
MOD_FUNCTION double fmod(double a, double b) { return __builtin_fmod(a, b); }
template <class T> MOD_FUNCTION T divide(T a, T b) { return a / b; }
template <class T> MOD_FUNCTION T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> MOD_FUNCTION T sigmoid(T x) { return 1 / (1 + exp(-x)); }
}  // namespace exact

// Those defined here vectorise, and are within a few float32 roundings of their argument and result.
namespace fast {
using exact::cos, exact::divide, exact::erf, exact::rsqrt, exact::sin, exact::sqrt, exact::tan;

// A NaN stays.
MOD_FUNCTION float at_least(float x, float low) { return x < low ? low : x; }
MOD_FUNCTION float at_most(float x, float high) { return x > high ? high : x; }

// Within half a binade of either end of the normal range, the result is 0 or infinite.
MOD_FUNCTION float exp2(float x) {
  const auto split = Exp2<float>::of(at_most(at_least(x, -127), 128));
  return split.power * (split.rest + 1);
}
MOD_FUNCTION float exp(float x) { return exp2(x * float(LOG2E)); }
MOD_FUNCTION float sigmoid(float x) { return 1 / (1 + exp(-x)); }

MOD_FUNCTION float expm1(float x) {
  const float near = Exp2<float>::of<7>(at_least(x * float(LOG2E), -64)).less_one(), far = exp(x);
  return x > 32 ? far : near;
}

MOD_FUNCTION float tanh(float x) {
  const float grown = Exp2<float>::of(at_most(__builtin_fabsf(x) * float(2 * LOG2E), 64)).less_one();
  return __builtin_copysignf(grown / (grown + 2), x);
}

// With x = m * 2^e and m between the roots of 1/2 and 2, log(m) is the series of 2 artanh((m - 1) / (m + 1)).
MOD_FUNCTION float log2(float x) {
  const bool is_subnormal = x < 0x1p-126f;
  const u32 bits = bit_cast<u32>(x * (is_subnormal ? 0x1p32f : 1));
  const i32 e = i32(bits - bit_cast<u32>(0.70710678f)) >> 23;
  const float m = bit_cast<float>(bits - (u32(e) << 23)), z = (m - 1) / (m + 1), square = z * z;
  const float artanh = z * (1 + square * (1.f / 3 + square * (1.f / 5 + square * (1.f / 7))));
  const float ordinary = artanh * float(2 * LOG2E) + float(is_subnormal ? e - 32 : e);
  const float special = x == 0 ? -infinity() : x < 0 ? not_a_number() : x;
  return (x > 0) & (x < infinity()) ? ordinary : special;
}
MOD_FUNCTION float log(float x) { return log2(x) * float(LN2); }

// The quotient makes up for the rounding of 1 + x.
MOD_FUNCTION float log1p(float x) {
  const float sum = 1 + x, corrected = log(sum) * (x / (sum - 1));
  return (sum == 1) | (x == infinity()) ? x : corrected;
}
}  // namespace fast
