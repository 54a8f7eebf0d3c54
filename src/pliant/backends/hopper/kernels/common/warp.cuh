// What the threads of a warp do together, and where each holds its part of a tensor core's accumulator.
#pragma once
#include "mod_support.cuh"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

// A row of a [batch, heads, length, width] tensor.
struct Row { int b, h, position; };

DEVICE u32 address_of(const void* shared) { return __cvta_generic_to_shared(shared); }
DEVICE int lane() { return threadIdx.x % 32; }
// The shuffle tells the compiler that a whole warp agrees, which moves the value to a uniform register.
DEVICE int uniform(int value) { return __shfl_sync(WHOLE_WARP, value, 0); }
// Waits for the thread's own asynchronous copies.
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// An accumulator has 16 rows to a warp. Of N columns a thread holds N / 2 elements: element i lies `row_of(i)` rows
// below and `column_of(i)` columns right of the thread's first, which is at (lane / 4, lane % 4 * 2).
DEVICE constexpr int half_of(int i) { return i >> 1 & 1; }  // which of its two rows
DEVICE constexpr int row_of(int i) { return 8 * half_of(i); }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
DEVICE constexpr int rank_in_row(int i) { return i / 4 * 2 + i % 2; }
DEVICE constexpr int element_at(int half, int rank) { return rank / 2 * 4 + half * 2 + rank % 2; }

// The compiler does not know that products are asynchronous. This keeps it from moving or reusing their registers.
template <int N> DEVICE void pin(float (&x)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(x[i])::"memory");
}
template <int N> DEVICE void pin(u32 (&x)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(x[i])::"memory");
}
template <int FIRST, int COUNT, int N> DEVICE auto& slice(float (&x)[N]) {
  return *reinterpret_cast<float(*)[COUNT]>(x + FIRST);
}
template <int N> DEVICE void fill(float (&x)[N], float value) { UNROLL for (int i = 0; i < N; ++i) x[i] = value; }

DEVICE float warp_sum(float x) {
  UNROLL for (int distance = 1; distance < 32; distance *= 2) x += __shfl_xor_sync(WHOLE_WARP, x, distance);
  return x;
}

// Over the four lanes that share a row.
DEVICE float row_sum(float x) {
  x += __shfl_xor_sync(WHOLE_WARP, x, 1);
  return x + __shfl_xor_sync(WHOLE_WARP, x, 2);
}

DEVICE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 1));
  return fmaxf(x, __shfl_xor_sync(WHOLE_WARP, x, 2));
}
