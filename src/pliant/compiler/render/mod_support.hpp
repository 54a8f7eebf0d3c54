// Completes mod_support.h for the host, without system headers: parsing those would take most of a build.
#pragma once
#include "floats.hpp"

template <class T> MOD_FUNCTION auto fetch(const T* at) { return widen(*at); }
MOD_FUNCTION bool fetch(const bool* at) { return *reinterpret_cast<const unsigned char*>(at); }  // this vectorises

// A mask is compiled without fused multiply-adds, so that a float or a double has been rounded already.
template <class Stored, class T> MOD_FUNCTION T fit(T x) { return widen(narrow<Stored>(x)); }

// Wraps an offset that is not affine in the positions. For a converted comparison, as in `table[(score > 0).long()]`,
// GCC 13 wrongly gathers at the bytes of an AVX-512 mask register. An XOR with a run-time zero prevents that.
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
DEFINE_EXACT(asin, asin) DEFINE_EXACT(acos, acos) DEFINE_EXACT(atan, atan)
DEFINE_EXACT(sinh, sinh) DEFINE_EXACT(cosh, cosh) DEFINE_EXACT(erfc, erfc) DEFINE_EXACT(lgamma, lgamma)
DEFINE_EXACT(asinh, asinh) DEFINE_EXACT(acosh, acosh) DEFINE_EXACT(atanh, atanh)
#define DEFINE_BINARY(name)                                                      \
  MOD_FUNCTION float name(float a, float b) { return __builtin_##name##f(a, b); } \
  MOD_FUNCTION double name(double a, double b) { return __builtin_##name(a, b); }
DEFINE_BINARY(pow) DEFINE_BINARY(fmod) DEFINE_BINARY(atan2) DEFINE_BINARY(hypot)
DEFINE_BINARY(copysign) DEFINE_BINARY(nextafter)
template <class T> MOD_FUNCTION T divide(T a, T b) { return a / b; }
template <class T> MOD_FUNCTION T rsqrt(T x) { return 1 / sqrt(x); }
template <class T> MOD_FUNCTION T sigmoid(T x) { return 1 / (1 + exp(-x)); }

// The rest compute in double for either type. Clang has no builtins for the Bessel functions.
extern "C" double j0(double), j1(double), y0(double), y1(double);
MOD_FUNCTION double bessel_j0(double x) { return j0(x); }
MOD_FUNCTION double bessel_j1(double x) { return j1(x); }
MOD_FUNCTION double bessel_y0(double x) { return y0(x); }
MOD_FUNCTION double bessel_y1(double x) { return y1(x); }

// The power series of the modified Bessel function. Its terms have one sign, so nothing cancels.
inline double bessel_i(int order, double x) {
  double term = order ? x / 2 : 1, sum = term;
  for (double k = 1; absolute(term) > absolute(sum) * 0x1p-54; ++k) sum += term *= x * x / (4 * k * (k + order));
  return x == x ? sum : x;
}
MOD_FUNCTION double i0(double x) { return bessel_i(0, x); }
MOD_FUNCTION double i1(double x) { return bessel_i(1, x); }

constexpr double ROOT_PI = 1.772453850905516;

// Large arguments, where erfc would underflow, use the asymptotic series.
inline double erfcx(double x) {
  if (x < 20) return exp(x * x) * erfc(x);
  double series = 1;
  for (int k = 15; k > 0; k -= 2) series = 1 - series * k / (2 * x * x);
  return series / (ROOT_PI * x);
}

// Halley's method, from Winitzki's approximation. Near 1, only erfc has the digits that the residual needs.
inline double erfinv(double y) {
  const double size = absolute(y), gap = log1p(-size) + log1p(size), half = 4.33 + gap / 2;
  if (size == 1) return y * infinity();
  double x = size < 1e-3 ? size * ROOT_PI / 2 : sqrt(sqrt(half * half - gap / 0.147) - half);
  for (int step = 0; step < 3; ++step) {
    const double newton = (size < 0.5 ? erf(x) - size : 1 - size - erfc(x)) * exp(x * x) * (ROOT_PI / 2);
    x -= newton / (1 + x * newton);
  }
  return copysign(x, y);
}
}  // namespace exact

// The functions defined here vectorise. Their error is a few float32 ulps in the argument and in the result.
namespace fast {
using exact::cos, exact::divide, exact::erf, exact::rsqrt, exact::sin, exact::sqrt, exact::tan;

// These propagate NaN.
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

// The quotient compensates for the rounding of 1 + x.
MOD_FUNCTION float log1p(float x) {
  const float sum = 1 + x, corrected = log(sum) * (x / (sum - 1));
  return (sum == 1) | (x == infinity()) ? x : corrected;
}
}  // namespace fast
