// Pairs of the 16-bit type that queries, keys and values have, and fours of 8 bits.
#pragma once
#include "mod_support.cuh"

constexpr float LN2 = 0.693147181f, LOG2E = 1.44269504f;

__device__ __forceinline__ u32 pack(float low, float high) {
  u32 pair;
  if (BFLOAT16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <bool IS_BFLOAT16 = BFLOAT16> __device__ __forceinline__ float unpack(u32 pair, bool high) {
  if (IS_BFLOAT16) return __uint_as_float(high ? pair & 0xffff0000 : pair << 16);
  return widen(Half{static_cast<unsigned short>(high ? pair >> 16 : pair)});
}

__device__ __forceinline__ u32 pack_e4m3(const float (&x)[4]) {
  u32 four;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      "mov.b32 %0, {low, high};}" : "=r"(four) : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  return four;
}

// Adding 1.5 * 2^23 rounds a float to an integer, and leaves that in its lowest byte.
__device__ __forceinline__ u32 pack_int8(const float (&x)[4]) {
  const auto rounded = [&](int i) { return __float_as_uint(x[i] + 0x1.8p23f); };
  return __byte_perm(__byte_perm(rounded(0), rounded(1), 0x40), __byte_perm(rounded(2), rounded(3), 0x40), 0x5410);
}
