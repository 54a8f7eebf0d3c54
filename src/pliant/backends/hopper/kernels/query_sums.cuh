// The float32 sums of dQ, and the kernels that run before and after the backward kernel.
#pragma once
#include "element.cuh"
#include "statistics.cuh"

// Each of the two warpgroups computes half of a tile of dQ: 64 of its 128 rows, or else half of its columns. The
// float32 sum is kept in the order of their registers, so that each warp adds one contiguous piece.
constexpr bool DQ_IS_SPLIT_BY_ROWS = TILE_QUERIES == 128;
constexpr int DQ_CHUNKS = (chunks_of(QK_WIDTH) + 1) / 2, DQ_OCTETS = 8 * DQ_CHUNKS;  // of one warpgroup's columns
constexpr int WARPS_PER_SUM = DQ_IS_SPLIT_BY_ROWS ? 4 : 8;
struct WarpSum { float4 elements[DQ_OCTETS][32]; };
struct QuerySum { WarpSum warps[WARPS_PER_SUM]; };  // for the queries of one `Statistics`

struct Upstream {
  Rows out, grad_out;
  const float *lse, *grad_lse;
  const float* sinks;  // null unless they are trained
  float* sink_terms;   // like lse: what each query adds to the gradient of its head's sink
  float dropout_gain, padding;
};

// Both kernels go against the backward kernel's order, so that each of the three starts on what is still in L2.
DEVICE u32 own_group() { return gridDim.x - 1 - blockIdx.x; }

DEVICE float dot(uint4 a, uint4 b) {
  const u32 x[4] = {a.x, a.y, a.z, a.w}, y[4] = {b.x, b.y, b.z, b.w};
  float sum = 0;
  UNROLL for (int i = 0; i < 8; ++i) sum += unpack(x[i / 2], i % 2) * unpack(y[i / 2], i % 2);
  return sum;
}

// A huge lse, as of padding that -1e9 hides, is too coarse to give the weights back. Rounded up, it keeps them finite.
DEVICE float shift_for(float lse) { return (lse + (fabsf(lse) > 0x1p24f ? fabsf(lse) * 0x1p-21f : 0)) * LOG2E; }

DEVICE void write_statistics(const Queries& queries, const Upstream& upstream, Row query, float expected) {
  const i64 at = (i64(query.b) * queries.heads + query.h) * queries.length + query.position;
  const bool exists = query.position < queries.length, sees = exists && upstream.lse[at] != -infinity();
  const float minus_expected = sees ? (upstream.grad_lse ? upstream.grad_lse[at] : 0) - expected : 0;
  Statistics& statistics = queries.statistics[own_group()];
  const int row = query.position % Statistics::QUERIES;
  const float log_gain = DROPS ? log2f(upstream.dropout_gain) : 0;
  statistics.log_sum[row] = sees ? shift_for(upstream.lse[at]) - log_gain : infinity();
  statistics.minus_expected[row] = DROPS ? minus_expected / upstream.dropout_gain : minus_expected;
  if (upstream.sinks && exists)
    upstream.sink_terms[at] = sees ? fast::exp(upstream.sinks[query.h] - upstream.lse[at]) * minus_expected : 0;
}

// A block fills one `Statistics`, eight lanes to a row, and clears its sum.
extern "C" __global__ __launch_bounds__(256) void prepare(const __grid_constant__ Queries queries,
                                                          const __grid_constant__ Upstream upstream, QuerySum* sums) {
  const auto [b, h, first] = queries.first_row(own_group());
  float expected[2] = {};
  UNROLL for (int pass = 0; pass < 2; ++pass) {
    const int q = first + 32 * pass + threadIdx.x / 8;
    UNROLL for (int chunk = 0; chunk < chunks_of(V_WIDTH); ++chunk) {
      const int column = 8 * chunk + threadIdx.x % 8;
      if (q < queries.length && column < upstream.out.width)
        expected[pass] += dot(upstream.out.at(b, h, q)[column], upstream.grad_out.at(b, h, q)[column]);
    }
  }
  UNROLL for (int distance = 1; distance < 8; distance *= 2) {
    UNROLL for (int pass = 0; pass < 2; ++pass) expected[pass] += __shfl_xor_sync(WHOLE_WARP, expected[pass], distance);
  }
  if (const int pass = threadIdx.x % 8; pass < 2)
    write_statistics(queries, upstream, {b, h, first + 32 * pass + int(threadIdx.x / 8)},
                     pass ? expected[1] : expected[0]);
  if (!sums) return;
  UNROLL for (int i = 0; i < sizeof(QuerySum) / sizeof(float4); i += 256)
    reinterpret_cast<float4*>(sums + own_group())[i + threadIdx.x] = {};
}

// A block scales and rounds one sum. A thread takes eight columns of two rows, which four lanes held.
extern "C" __global__ __launch_bounds__(64 * WARPS_PER_SUM) void finish(const __grid_constant__ Queries queries,
                                                                        const __grid_constant__ Rows grad_query,
                                                                        const QuerySum* sums) {
  const auto [b, h, first] = queries.first_row(own_group());
  const int warp = threadIdx.x / 64, down = threadIdx.x / 8 % 8;
  UNROLL for (int chunk = 0; chunk < DQ_CHUNKS; ++chunk) {
    const int octet = 8 * chunk + threadIdx.x % 8, column = warp / 4 * DQ_OCTETS + octet;
    u32 pairs[2][4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const float4 x = sums[own_group()].warps[warp].elements[octet][4 * down + i];
      pairs[0][i] = pack(x.x * queries.scale, x.y * queries.scale);
      pairs[1][i] = pack(x.z * queries.scale, x.w * queries.scale);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const int q = first + 16 * (warp % 4) + 8 * half + down;
      if (q < queries.length && column < grad_query.width)
        grad_query.at(b, h, q)[column] = {pairs[half][0], pairs[half][1], pairs[half][2], pairs[half][3]};
    }
  }
}
