// Classifies the blocks of a mask from its mod. Runs on any NVIDIA GPU.
#include "mod_support.cuh"
#include "mask.h"   // generated: Captures, visible, poisoned, ever, always
#include "terms.h"  // generated: for_each_term

struct Geometry {
  uint2* planes;
  i64 slices;
  int heads, rows, columns, words, q_len, kv_len, q_size, kv_size;
};

struct Span { int first, last; };

MOD_FUNCTION Span span_of(int block, int size, int length) {
  return {block * size, block * size + min(size, length - block * size) - 1};
}

// A warp finds the least and the greatest value of every term in one block, of the queries or else of the keys.
// NaN wins both, and so leaves the block's pairs undecided.
extern "C" __global__ void summarise(const __grid_constant__ Geometry g, const __grid_constant__ Captures captures) {
  const i64 warp = warp_in_grid(), blocks = i64(g.rows) + g.columns, slice = warp / blocks, place = warp % blocks;
  if (slice >= g.slices) return;
  const bool of_queries = place < g.rows;
  const int lane = threadIdx.x % 32, b = slice / g.heads, h = slice % g.heads;
  const int block = of_queries ? place : place - g.rows;
  const Span span = of_queries ? span_of(block, g.q_size, g.q_len) : span_of(block, g.kv_size, g.kv_len);

  for_each_term(captures, b, h, [&](bool reads_query, auto term, auto* lows, auto* highs, const i64* strides) {
    const bool is_shared = (b && !strides[0]) || (h && !strides[1]);  // with a slice that another warp has
    if (reads_query != of_queries || is_shared) return;
    auto low = term(span.last), high = low;
#pragma unroll 1
    for (int i = lane; i < span.last - span.first; i += 32) {
      const auto value = term(span.first + i);
      low = minimum(low, value), high = maximum(high, value);
    }
    for (int across = 16; across; across /= 2) {
      low = minimum<decltype(low)>(low, __shfl_xor_sync(WHOLE_WARP, low, across));
      high = maximum<decltype(low)>(high, __shfl_xor_sync(WHOLE_WARP, high, across));
    }
    const i64 at = b * strides[0] + h * strides[1] + block;
    if (lane == 0) lows[at] = low, highs[at] = high;
  });
}

struct Seen { bool some, every; };

// The warp evaluates one block. Most such blocks are partial, which the first few rows usually show.
MOD_FUNCTION Seen evaluate_block(const Captures& captures, int b, int h, Span queries, Span keys) {
  constexpr int ROWS_AT_ONCE = 4;
  Seen seen{false, true};
  for (int row = queries.first; row <= queries.last && (seen.every || !seen.some); row += ROWS_AT_ONCE) {
    for (int kv = keys.first + threadIdx.x % 32; kv <= keys.last; kv += 32) {
#pragma unroll
      for (int i = 0; i < ROWS_AT_ONCE; ++i) {
        const int q = min(row + i, queries.last);
        const bool is_visible = visible(captures, b, h, q, kv, q - kv);
        seen.some |= is_visible;
        seen.every &= is_visible & !poisoned(captures, b, h, q, kv, q - kv);
      }
    }
    seen = {bool(__any_sync(WHOLE_WARP, seen.some)), bool(__all_sync(WHOLE_WARP, seen.every))};
  }
  return seen;
}

// A warp makes one word: each lane bounds one block, and then all lanes evaluate each block that is left undecided.
extern "C" __global__ void build(const __grid_constant__ Geometry g, const __grid_constant__ Captures captures) {
  const i64 word = warp_in_grid();
  if (word >= g.slices * g.rows * g.words) return;
  const int lane = threadIdx.x % 32, first_column = word % g.words * 32, row = word / g.words % g.rows;
  const int slice = word / g.words / g.rows, b = slice / g.heads, h = slice % g.heads;
  const int column = min(first_column + lane, g.columns - 1);
  const Span queries = span_of(row, g.q_size, g.q_len), keys = span_of(column, g.kv_size, g.kv_len);

  const bool exists = first_column + lane < g.columns;
  bool live = exists && ever(captures, b, h, row, column, queries.first, queries.last, keys.first, keys.last);
  bool full = live && always(captures, b, h, row, column, queries.first, queries.last, keys.first, keys.last);
  for (u32 undecided = __ballot_sync(WHOLE_WARP, live && !full); undecided; undecided &= undecided - 1) {
    const int owner = __ffs(undecided) - 1;
    const Seen seen = evaluate_block(captures, b, h, queries, span_of(first_column + owner, g.kv_size, g.kv_len));
    if (lane == owner) live = seen.some, full = seen.every;
  }
  const bool whole = queries.last - queries.first == g.q_size - 1 && keys.last - keys.first == g.kv_size - 1;
  const uint2 bits{__ballot_sync(WHOLE_WARP, live), __ballot_sync(WHOLE_WARP, full && whole)};
  if (lane == 0) g.planes[word] = bits;
}
