// The backward pass's per-query buffers, with the kernels that run before and after it.
#pragma once
#include "element.cuh"
#include "pipeline.cuh"

struct alignas(16) Statistics {
  float log_sum[TILE_QUERIES];         // in base 2; infinite for a row that sees nothing or does not exist
  float minus_expected[TILE_QUERIES];  // the gradient of lse, less the weighted mean of the weights' gradients
};

// Each of the two warpgroups computes half of a tile of dQ: 64 of its 128 rows, or else half of its columns. The
// float32 sum is kept in the order of their registers, so that each warp adds one contiguous piece.
constexpr bool DQ_IS_SPLIT_BY_ROWS = TILE_QUERIES == 128;
constexpr int DQ_CHUNKS = (chunks_of(QK_WIDTH) + 1) / 2, DQ_OCTETS = 8 * DQ_CHUNKS;  // of one warpgroup's columns
struct WarpSum { float4 elements[DQ_OCTETS][32]; };
struct QuerySum { WarpSum warps[8]; };

// [batch, heads, length, width] of 16-bit elements, in units of 8 elements.
struct Rows {
  uint4* data;
  i64 batch_stride, head_stride, row_stride, width;

  DEVICE uint4* at(int b, int h, int row) const { return data + b * batch_stride + h * head_stride + row * row_stride; }
};

struct QueryTiles {
  Statistics* statistics;
  QuerySum* sums;
  int heads, q_len, tiles_per_head;
  float scale;

  DEVICE u32 index(int b, int h, u32 q) const { return (b * heads + h) * tiles_per_head + q / TILE_QUERIES; }
  DEVICE Row first_row(u32 index) const {
    return {int(index / tiles_per_head / heads), int(index / tiles_per_head % heads),
            int(index % tiles_per_head * TILE_QUERIES)};
  }
};

DEVICE float dot(uint4 a, uint4 b) {
  const u32 x[4] = {a.x, a.y, a.z, a.w}, y[4] = {b.x, b.y, b.z, b.w};
  float sum = 0;
  UNROLL for (int i = 0; i < 8; ++i) sum += unpack(x[i / 2], i % 2) * unpack(y[i / 2], i % 2);
  return sum;
}

// A block of 256 threads fills one tile's statistics, eight lanes to a row, and clears its sum.
extern "C" __global__ __launch_bounds__(256) void prepare(const __grid_constant__ QueryTiles tiles,
                                                          const __grid_constant__ Rows out,
                                                          const __grid_constant__ Rows grad_out, const float* lse,
                                                          const float* grad_lse) {
  const auto [b, h, first] = tiles.first_row(blockIdx.x);
  float sums[TILE_QUERIES / 32] = {};
  UNROLL for (int pass = 0; pass < TILE_QUERIES / 32; ++pass) {
    const int q = first + 32 * pass + threadIdx.x / 8;
    UNROLL for (int chunk = 0; chunk < chunks_of(V_WIDTH); ++chunk) {
      const int column = 8 * chunk + threadIdx.x % 8;
      if (q < tiles.q_len && column < out.width)
        sums[pass] += dot(out.at(b, h, q)[column], grad_out.at(b, h, q)[column]);
    }
  }
  UNROLL for (int pass = 0; pass < TILE_QUERIES / 32; ++pass) {
    UNROLL for (int distance = 1; distance < 8; distance *= 2)
      sums[pass] += __shfl_xor_sync(WHOLE_WARP, sums[pass], distance);
    if (threadIdx.x % 8) continue;
    const int row = 32 * pass + threadIdx.x / 8;
    const i64 at = (i64(b) * tiles.heads + h) * tiles.q_len + first + row;
    const bool sees = first + row < tiles.q_len && lse[at] != -infinity();
    tiles.statistics[blockIdx.x].log_sum[row] = sees ? lse[at] * 1.44269504f : infinity();
    tiles.statistics[blockIdx.x].minus_expected[row] = sees ? (grad_lse ? grad_lse[at] : 0) - sums[pass] : 0;
  }
  UNROLL for (int octet = 0; octet < DQ_OCTETS; ++octet)
    tiles.sums[blockIdx.x].warps[threadIdx.x / 32].elements[octet][lane()] = {};
}

// A block scales and rounds one tile's sum. A thread takes eight columns of two rows, which four lanes held.
extern "C" __global__ __launch_bounds__(512) void finish(const __grid_constant__ QueryTiles tiles,
                                                         const __grid_constant__ Rows grad_query) {
  const auto [b, h, first] = tiles.first_row(blockIdx.x);
  const int warp = threadIdx.x / 64, down = threadIdx.x / 8 % 8;
  UNROLL for (int chunk = 0; chunk < DQ_CHUNKS; ++chunk) {
    const int octet = 8 * chunk + threadIdx.x % 8, column = DQ_IS_SPLIT_BY_ROWS ? octet : warp / 4 * DQ_OCTETS + octet;
    u32 pairs[2][4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const float4 x = tiles.sums[blockIdx.x].warps[warp].elements[octet][4 * down + i];
      pairs[0][i] = pack(x.x * tiles.scale, x.y * tiles.scale);
      pairs[1][i] = pack(x.z * tiles.scale, x.w * tiles.scale);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const int q = first + 16 * (DQ_IS_SPLIT_BY_ROWS ? warp : warp % 4) + 8 * half + down;
      if (q < tiles.q_len && column < grad_query.width)
        grad_query.at(b, h, q)[column] = {pairs[half][0], pairs[half][1], pairs[half][2], pairs[half][3]};
    }
  }
}
