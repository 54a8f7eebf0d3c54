// Completes mod_support.h for CUDA, without toolkit headers.
#pragma once
#define MOD_FUNCTION __device__ __forceinline__
#include "mod_support.h"

constexpr u32 WHOLE_WARP = ~0u;
MOD_FUNCTION i64 warp_in_grid() { return (i64(blockIdx.x) * blockDim.x + threadIdx.x) / 32; }

MOD_FUNCTION float infinity() { return __int_as_float(0x7f800000); }
MOD_FUNCTION float not_a_number() { return __int_as_float(0x7fffffff); }

MOD_FUNCTION float widen(BFloat16 x) { return __uint_as_float(u32(x.bits) << 16); }
MOD_FUNCTION float widen(Half x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Captures do not change during a kernel. Non-volatile `ld.global.nc` lets the compiler merge and hoist loads.
#define DEFINE_FETCH(Stored, Held, suffix, constraint)                          \
  MOD_FUNCTION Held fetch(const Stored* at) {                                   \
    Held value;                                                                 \
    asm("ld.global.nc." suffix " %0, [%1];" : "=" constraint(value) : "l"(at)); \
    return value;                                                               \
  }
DEFINE_FETCH(unsigned char, i32, "u8", "r")
DEFINE_FETCH(signed char, i32, "s8", "r")
DEFINE_FETCH(short, i32, "s16", "r")
DEFINE_FETCH(unsigned short, unsigned short, "u16", "h")
DEFINE_FETCH(i32, i32, "s32", "r")
DEFINE_FETCH(i64, i64, "s64", "l")
DEFINE_FETCH(float, float, "f32", "f")
DEFINE_FETCH(double, double, "f64", "d")
MOD_FUNCTION bool fetch(const bool* at) { return fetch(reinterpret_cast<const unsigned char*>(at)); }
MOD_FUNCTION float fetch(const Half* at) { return widen(Half{fetch(&at->bits)}); }
MOD_FUNCTION float fetch(const BFloat16* at) { return widen(BFloat16{fetch(&at->bits)}); }

template <class T> MOD_FUNCTION T scattered(T offset, i64) { return offset; }

template <class Stored, class T> MOD_FUNCTION T fit(T x) { return Stored(x); }
// An explicitly rounded product keeps the compiler from fusing the operations on either side of it.
template <> MOD_FUNCTION float fit<float>(float x) { return __fmul_rn(x, 1.f); }
template <> MOD_FUNCTION double fit<double>(double x) { return __dmul_rn(x, 1.); }
template <> MOD_FUNCTION float fit<Half>(float x) {
  Half rounded;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded.bits) : "f"(x));
  return widen(rounded);
}
template <> MOD_FUNCTION float fit<BFloat16>(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? x : __uint_as_float((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

namespace exact {
#define DEFINE_EXACT(name, library_name)                          \
  MOD_FUNCTION float name(float x) { return ::library_name##f(x); } \
  MOD_FUNCTION double name(double x) { return ::library_name(x); }
DEFINE_EXACT(floor, floor) DEFINE_EXACT(ceil, ceil) DEFINE_EXACT(round, rint) DEFINE_EXACT(trunc, trunc)
DEFINE_EXACT(exp, exp) DEFINE_EXACT(exp2, exp2) DEFINE_EXACT(expm1, expm1)
DEFINE_EXACT(log, log) DEFINE_EXACT(log2, log2) DEFINE_EXACT(log1p, log1p)
DEFINE_EXACT(sqrt, sqrt) DEFINE_EXACT(rsqrt, rsqrt) DEFINE_EXACT(erf, erf)
DEFINE_EXACT(sin, sin) DEFINE_EXACT(cos, cos) DEFINE_EXACT(tan, tan) DEFINE_EXACT(tanh, tanh)
DEFINE_EXACT(asin, asin) DEFINE_EXACT(acos, acos) DEFINE_EXACT(atan, atan)
DEFINE_EXACT(sinh, sinh) DEFINE_EXACT(cosh, cosh) DEFINE_EXACT(erfc, erfc) DEFINE_EXACT(lgamma, lgamma)
DEFINE_EXACT(asinh, asinh) DEFINE_EXACT(acosh, acosh) DEFINE_EXACT(atanh, atanh)
DEFINE_EXACT(erfcx, erfcx) DEFINE_EXACT(erfinv, erfinv) DEFINE_EXACT(i0, cyl_bessel_i0) DEFINE_EXACT(i1, cyl_bessel_i1)
DEFINE_EXACT(bessel_j0, j0) DEFINE_EXACT(bessel_j1, j1) DEFINE_EXACT(bessel_y0, y0) DEFINE_EXACT(bessel_y1, y1)
#define DEFINE_BINARY(name)                                             \
  MOD_FUNCTION float name(float a, float b) { return ::name##f(a, b); } \
  MOD_FUNCTION double name(double a, double b) { return ::name(a, b); }
DEFINE_BINARY(pow) DEFINE_BINARY(fmod) DEFINE_BINARY(atan2) DEFINE_BINARY(hypot)
DEFINE_BINARY(copysign) DEFINE_BINARY(nextafter)
template <class T> MOD_FUNCTION T divide(T a, T b) { return a / b; }
template <class T> MOD_FUNCTION T sigmoid(T x) { return 1 / (1 + exp(-x)); }
}  // namespace exact

// These are within a few float32 ulps, except the coarse tanh: 2^-11, a quarter of bfloat16's rounding error.
namespace fast {
using exact::cos, exact::erf, exact::expm1, exact::log1p, exact::sin, exact::tan;
#define DEFINE_APPROXIMATE(name, instruction)           \
  MOD_FUNCTION float name(float x) {                    \
    asm(instruction " %0, %0;" : "+f"(x));              \
    return x;                                           \
  }
DEFINE_APPROXIMATE(exp2, "ex2.approx.ftz.f32")
DEFINE_APPROXIMATE(log2, "lg2.approx.f32")
DEFINE_APPROXIMATE(sqrt, "sqrt.approx.f32")
DEFINE_APPROXIMATE(rsqrt, "rsqrt.approx.f32")
#ifdef COARSE_TANH
DEFINE_APPROXIMATE(tanh, "tanh.approx.f32")
#else
using exact::tanh;
#endif
MOD_FUNCTION float exp(float x) { return exp2(x * 1.44269504f); }
MOD_FUNCTION float log(float x) { return log2(x) * 0.693147181f; }
MOD_FUNCTION float divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
#ifdef COARSE_TANH
// The special function unit has time for the exponential alone. So the reciprocal is guessed from the bits, to 5%, and
// one cubic step takes it to 2^-13.
MOD_FUNCTION float sigmoid(float x) {
  float exponent = x * -1.44269504f;
  asm("min.NaN.f32 %0, %0, 126.0;" : "+f"(exponent));
  const float divisor = 1 + exp2(exponent), guess = __uint_as_float(0x7ef311c3 - __float_as_uint(divisor));
  const float error = fmaf(-divisor, guess, 1);
  return fmaf(guess, fmaf(error, error, error), guess);
}
#else
MOD_FUNCTION float sigmoid(float x) { return __fdividef(1.f, 1.f + exp(-x)); }
#endif
}  // namespace fast
