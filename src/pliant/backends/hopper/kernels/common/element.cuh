// Pairs of the 16-bit type that queries, keys and values have.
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
