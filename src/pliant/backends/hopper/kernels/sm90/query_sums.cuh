// The float32 sums of dQ, and the kernels that run before and after the backward kernel.
#pragma once
#include "element.cuh"
#include "pipeline.cuh"
#include "statistics.cuh"

// A warpgroup computes 64 rows of a tile of dQ or, if that leaves none for the other, half of its columns. The float32
// sum is kept in the order of their registers, so that each warp adds one contiguous piece.
constexpr bool DQ_IS_SPLIT_BY_ROWS = TILE_QUERIES > 64 || WARPS == 4;
// Three chunks of columns are halved too: each group has one of the first two, and half of the third.
constexpr bool IS_CROWDED = TILE_KEYS == 128 && QK_WIDTH > 128;
constexpr int DQ_OCTETS = IS_CROWDED ? 12 : (chunks_of(QK_WIDTH) + 1) / 2 * 8;  // of one warpgroup's columns
constexpr int WARPS_PER_SUM = DQ_IS_SPLIT_BY_ROWS ? 4 : 8;
struct WarpSum { float4 elements[DQ_OCTETS][32]; };
struct QuerySum { WarpSum warps[WARPS_PER_SUM]; };  // for the queries of one `Statistics`

// Where one of a warp's octets lies in a row of dQ.
DEVICE int octet_in_row(int warp, int octet) {
  if (IS_CROWDED) return octet < 8 ? warp / 4 * 8 + octet : 8 + warp / 4 * 4 + octet;
  return warp / 4 * DQ_OCTETS + octet;
}

// The rest of a warp's part is padding, which nobody clears, adds to or reads.
DEVICE int used_octets(int warp) {
  if (IS_CROWDED) return warp % 4 * 16 < TILE_QUERIES ? DQ_OCTETS : 0;
  constexpr int ALL = QK_WIDTH / 8, FIRST = ALL < DQ_OCTETS ? ALL : DQ_OCTETS;
  return DQ_IS_SPLIT_BY_ROWS || warp < 4 ? FIRST : ALL - FIRST;
}

struct Upstream {
  Rows out, grad_out;
  const float *lse, *grad_lse;
  const float* sinks;  // null unless they are trained
  float* sink_terms;   // like lse: what each query adds to the gradient of its head's sink
  float dropout_gain;
};

// Both kernels go against the backward kernel's order, so that each of the three starts on what is still in L2.
DEVICE u32 own_group() { return gridDim.x - 1 - blockIdx.x; }

DEVICE float dot(uint4 a, uint4 b) {
  const u32 x[4] = {a.x, a.y, a.z, a.w}, y[4] = {b.x, b.y, b.z, b.w};
  float sum = 0;
  UNROLL for (int i = 0; i < 8; ++i) sum += unpack(x[i / 2], i % 2) * unpack(y[i / 2], i % 2);
  return sum;
}

// This is backends/spec.py's `coarse_lse`. An lse above it is rounded up, so that it keeps the weights finite.
constexpr float COARSE_LSE = 1 << 24;
DEVICE float shift_for(float lse) { return (lse + (lse > COARSE_LSE ? lse * 0x1p-21f : 0)) * LOG2E; }

DEVICE void write_statistics(const Queries& queries, const Upstream& upstream, Row query, int row, float delta) {
  const i64 at = (i64(query.b) * queries.heads + query.h) * queries.order.q_len + query.position;
  const bool exists = queries.order.is_query(query.position), sees = exists && !(upstream.lse[at] < -COARSE_LSE);
  const float minus_delta = sees ? (upstream.grad_lse ? upstream.grad_lse[at] : 0) - delta : 0;
  Statistics& statistics = queries.statistics[own_group()];
  const float log_gain = DROPS ? log2f(upstream.dropout_gain) : 0;
  statistics.log_sum[row] = sees ? shift_for(upstream.lse[at]) - log_gain : infinity();
  statistics.minus_delta[row] = DROPS ? minus_delta / upstream.dropout_gain : minus_delta;
  if (upstream.sinks && exists)
    upstream.sink_terms[at] = sees ? fast::exp(upstream.sinks[query.h] - upstream.lse[at]) * minus_delta : 0;
}

// Eight lanes take a row.
DEVICE void fill_statistics(const Queries& queries, const Upstream& upstream) {
  const auto [b, h, first] = queries.first_row(own_group());
  float delta[2] = {};
  UNROLL for (int pass = 0; pass < 2; ++pass) {
    const int q = queries.order.token_at(first + 32 * pass + threadIdx.x / 8);
    UNROLL for (int chunk = 0; chunk < chunks_of(V_WIDTH); ++chunk) {
      const int column = 8 * chunk + threadIdx.x % 8;
      if (queries.order.is_query(q) && column < upstream.out.width)
        delta[pass] += dot(upstream.out.at(b, h, q)[column], upstream.grad_out.at(b, h, q)[column]);
    }
  }
  UNROLL for (int distance = 1; distance < 8; distance *= 2) {
    UNROLL for (int pass = 0; pass < 2; ++pass) delta[pass] += __shfl_xor_sync(WHOLE_WARP, delta[pass], distance);
  }
  if (const int pass = threadIdx.x % 8, row = 32 * pass + threadIdx.x / 8; pass < 2)
    write_statistics(queries, upstream, {b, h, queries.order.token_at(first + row)}, row, pass ? delta[1] : delta[0]);
}

// A block fills one `Statistics`, and clears its sum.
extern "C" __global__ __launch_bounds__(256) void prepare(const __grid_constant__ Queries queries,
                                                          const __grid_constant__ Upstream upstream, QuerySum* sums) {
  if (SOFTMAX) fill_statistics(queries, upstream);
  if (!sums) return;
  UNROLL for (int i = 0; i < sizeof(QuerySum) / sizeof(float4); i += 256) {
    const int warp = (i + threadIdx.x) / 32 / DQ_OCTETS, octet = (i + threadIdx.x) / 32 % DQ_OCTETS;
    if (octet < used_octets(warp)) sums[own_group()].warps[warp].elements[octet][lane()] = {};
  }
}

// A block scales and rounds one sum. A thread takes eight columns of two rows, which four lanes held.
extern "C" __global__ __launch_bounds__(64 * WARPS_PER_SUM) void finish(const __grid_constant__ Queries queries,
                                                                        const __grid_constant__ Rows grad_query,
                                                                        const QuerySum* sums) {
  const auto [b, h, first] = queries.first_row(own_group());
  const int warp = threadIdx.x / 64, down = threadIdx.x / 8 % 8;
  UNROLL for (int chunk = 0; 8 * chunk < DQ_OCTETS; ++chunk) {
    const int octet = 8 * chunk + threadIdx.x % 8, column = octet_in_row(warp, octet);
    if (octet >= used_octets(warp) || column >= grad_query.width) continue;
    u32 pairs[2][4];
    UNROLL for (int i = 0; i < 4; ++i) {
      const float4 x = sums[own_group()].warps[warp].elements[octet][4 * down + i];
      pairs[0][i] = pack(x.x * queries.scale, x.y * queries.scale);
      pairs[1][i] = pack(x.z * queries.scale, x.w * queries.scale);
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      const int q = queries.order.token_at(first + 16 * (warp % 4) + 8 * half + down);
      if (queries.order.is_query(q))
        grad_query.at(b, h, q)[column] = {pairs[half][0], pairs[half][1], pairs[half][2], pairs[half][3]};
    }
  }
}
