// Warpgroup matrix products, and the movement of their accumulators, which have 64 rows.
#pragma once
#include "element.cuh"
#include "tensor_map.cuh"
#include "wgmma.h"  // generated: mma_shared and mma_registers, for each width in use

DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Part of a tile, as the tensor cores address it.
template <int ROWS> struct Operand {
  static constexpr int CHUNK_BYTES = ROWS * ROW_BYTES;
  u32 sixteenths;

  template <int WIDTH> DEVICE Operand(const Tile<ROWS, WIDTH>& tile, int row = 0, int chunk = 0, int column = 0)
      : sixteenths((address_of(&tile) + row * ROW_BYTES + chunk * CHUNK_BYTES + 2 * column) >> 4) {}

  DEVICE u64 descriptor(int bytes) const {
    constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_ROWS = u64(8 * ROW_BYTES >> 4) << 32;
    return SWIZZLE_128 | EIGHT_ROWS | u32(sixteenths + (bytes >> 4) + (CHUNK_BYTES >> 4 << 16));
  }
  DEVICE u64 at_column(int column) const { return descriptor(column / 64 * CHUNK_BYTES + column % 64 * 2); }
  DEVICE u64 at_row(int row) const { return descriptor(row * ROW_BYTES); }
};

// Starts result = a b^T, or result += a b^T, over the first WIDTH columns of both.
template <int WIDTH, int N, class A, class B>
DEVICE void start_dot_rows(float (&result)[N], A a, B b, bool adds = false) {
  mma_fence();
  UNROLL for (int k = 0; k < WIDTH; k += 16) mma_shared<0, 0>(result, a.at_column(k), b.at_column(k), adds || k > 0);
  mma_commit();
}

// Starts result = a^T b, or result += a^T b, over the first ROWS rows of both.
template <int ROWS, int N, class A, class B> DEVICE void start_dot_columns(float (&result)[N], A a, B b, bool adds) {
  mma_fence();
  UNROLL for (int k = 0; k < ROWS; k += 16) mma_shared<1, 1>(result, a.at_row(k), b.at_row(k), adds || k > 0);
  mma_commit();
}

// Starts sum += a b over the first ROWS rows of b.
template <int ROWS, int N, class A, class B> DEVICE void start_weighted_sum(float (&sum)[N], A a, B b) {
  pin(sum), mma_fence();
  UNROLL for (int k = 0; k < ROWS; k += 16) mma_shared<0, 1>(sum, a.at_column(k), b.at_row(k), true);
  mma_commit();
}

// Starts sum += a b, or sum = a b, where a is a packed accumulator.
template <int N, int PAIRS, class B>
DEVICE void start_weighted_sum(float (&sum)[N], u32 (&a)[PAIRS], B b, bool adds = true) {
  pin(sum), pin(a), mma_fence();
  UNROLL for (int k = 0; k < PAIRS / 4; ++k) mma_registers(sum, a + 4 * k, b.at_row(16 * k), adds || k > 0);
  mma_commit();
}

// Writes columns [FIRST, END) of a warp's packed rows into a tile. `first_column` is under 64.
template <int FIRST, int END, int ROWS, int WIDTH, int PAIRS>
DEVICE void stash(Tile<ROWS, WIDTH>& tile, int first_row, int first_column, const u32 (&pairs)[PAIRS]) {
  const u32 row = address_of(&tile) + (first_row + lane() % 16) * ROW_BYTES;
  UNROLL for (int n = 0; n < (END - FIRST) / 16; ++n) {
    const u32* four = pairs + FIRST / 4 + 4 * n;
    const u32 swizzled = (first_column / 8 + n % 4 * 2 + lane() / 16) ^ (lane() % 8);
    const u32 address = row + n / 4 * tile.CHUNK_BYTES + 16 * swizzled;
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3]) : "memory");
  }
}

// A warp writes its 16 rows to global memory through a staging tile of its own, so that no barrier spans warps.
template <int FIRST = 0, int WIDTH, int PAIRS>
DEVICE void store_rows(Box rows, Tile<16, WIDTH>& staging, const u32 (&pairs)[PAIRS], int first_chunk = 0) {
  constexpr int END = FIRST + WIDTH < 4 * PAIRS ? FIRST + WIDTH : 4 * PAIRS;
  reclaim_staging();
  stash<FIRST, END>(staging, 0, 0, pairs);
  if (publish_staging()) {
    UNROLL for (int chunk = 0; chunk < chunks_of(END - FIRST); ++chunk)
      rows.store(first_chunk + FIRST / 64 + chunk, address_of(&staging) + chunk * staging.CHUNK_BYTES);
    commit_stores();
  }
  __syncwarp();
  if constexpr (END < 4 * PAIRS) store_rows<END>(rows, staging, pairs, first_chunk);
}
