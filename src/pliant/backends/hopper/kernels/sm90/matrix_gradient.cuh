// Adds a tile of dS to the gradient of a bias matrix, four keys at a time. A thread's own scores lie a row of the matrix
// apart, and would take an atomic each. So a warp reads its part back, transposed, from where the groups exchange it.
#pragma once
#include "pipeline.cuh"
#include "scatter.cuh"

// For each of two octets of queries: four consecutive keys of the thread's query.
template <class Tile> DEVICE uint4 read_transposed(const Tile& tile, int first_key, int first_octet) {
  const u32 key = lane() % 8 / 2 * 4 + lane() / 8 % 2 * 2 + lane() % 2, octet = first_octet + lane() / 16;
  const u32 row = address_of(&tile) + octet / 8 * Tile::CHUNK_BYTES + (first_key + key) * ROW_BYTES;
  uint4 x;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "r"(row + 16 * (octet % 8 ^ key % 8)) : "memory");
  return x;
}

template <int I, class Tile>
DEVICE void add_to_matrix(const Scatter<I>& scatter, const Tile& tile, const Blocks& blocks, Step step, int warp) {
  if constexpr (Scatter<I>::IS_MATRIX) {
    const int kv = step.kv() + 16 * warp + lane() % 4 * 4;
    const auto add = [&](int q, u32 low, u32 high) {
      if (q >= blocks.q_len || kv >= blocks.kv_len) return;
      const auto offset = scatter.offset_at({step.b, step.h, q, kv, q - kv});
      const float x[4] = {unpack(low, 0), unpack(low, 1), unpack(high, 0), unpack(high, 1)};
      if (offset % 4 == 0 && kv + 4 <= blocks.kv_len) {
        add_atomically(reinterpret_cast<float4&>(scatter.gradient[offset]), {x[0], x[1], x[2], x[3]});
      } else {
        UNROLL for (int i = 0; i < 4; ++i) scatter.add_at(offset + i, kv + i < blocks.kv_len ? x[i] : 0);
      }
    };
    __syncwarp();
    _Pragma("unroll 2") for (int octet = 0; octet < COLUMNS / 8; octet += 2) {
      const uint4 x = read_transposed(tile, 16 * warp, octet);
      add(step.q + 8 * octet + lane() / 4, x.x, x.y), add(step.q + 8 * octet + 8 + lane() / 4, x.z, x.w);
    }
  }
}
