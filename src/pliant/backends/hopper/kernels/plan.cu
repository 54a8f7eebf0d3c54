// Makes a plan from a tile map, for tiles and blocks of any sizes.
#include "plan.cuh"

struct Tiling {
  Line* unordered;
  i64 lines_in_all;
  int tile_queries, tile_keys, lines_are_keys, padding;
};

MOD_FUNCTION Kind classify_tile(const Blocks& blocks, int slice, int q, int q_end, int kv, int kv_end) {
  const int first = kv / blocks.kv_size, last = (min(kv_end, blocks.kv_len) - 1) / blocks.kv_size;
  bool any_live = false, all_full = true, all_partial = true;
  for (int row = q / blocks.q_size; row <= (min(q_end, blocks.q_len) - 1) / blocks.q_size; ++row) {
    for (int word = first / 32; word <= last / 32; ++word) {
      const u32 covered = ~0u << max(first - 32 * word, 0) & ~0u >> max(32 * word + 31 - last, 0);
      const uint2 bits = blocks.row(slice, row)[word];
      any_live |= (bits.x & covered) != 0;
      all_full &= (bits.x & bits.y & covered) == covered;
      all_partial &= (bits.x & ~bits.y & covered) == covered;
    }
  }
  if (!any_live) return SKIPPED;
  if (q_end > blocks.q_len || kv_end > blocks.kv_len) return MIXED;
  return all_full ? FULL : all_partial ? PARTIAL : MIXED;
}

MOD_FUNCTION bool has_broken_row(const Blocks& blocks, int slice, int q, int q_end) {
  bool broken = false;
  for (int row = q / blocks.q_size + threadIdx.x % 32; row <= (min(q_end, blocks.q_len) - 1) / blocks.q_size; row += 32)
    broken |= blocks.is_broken(slice, row);
  return __any_sync(WHOLE_WARP, broken);
}

// A warp takes one line, 32 tiles at a time. Until `rank`, its `first_stencil` is the count of its own.
extern "C" __global__ void classify(const __grid_constant__ Blocks blocks, const __grid_constant__ Plan plan,
                                    const __grid_constant__ Tiling t) {
  const i64 item = warp_in_grid();
  if (item >= t.lines_in_all) return;
  const int slice = item / plan.lines, lane = threadIdx.x % 32;
  Line line{int(item % plan.lines)};
  for (int word = 0; word < plan.words(); ++word) {
    const int tile = 32 * word + lane;
    const int q = (t.lines_are_keys ? tile : line.index) * t.tile_queries;
    const int kv = (t.lines_are_keys ? line.index : tile) * t.tile_keys;
    const bool exists = tile < plan.tiles_per_line;
    const Kind kind = exists ? classify_tile(blocks, slice, q, q + t.tile_queries, kv, kv + t.tile_keys) : SKIPPED;
    const uint2 bits{__ballot_sync(WHOLE_WARP, kind & 1), __ballot_sync(WHOLE_WARP, kind & 2)};
    if (lane == 0) plan.kinds_of(slice, line.index)[word] = bits;
    if (bits.x | bits.y) line.start = word;
    line.tiles += __popc(bits.x | bits.y), line.first_stencil += __popc(bits.y);
  }
  const int q = line.index * t.tile_queries;
  line.is_broken = !t.lines_are_keys && has_broken_row(blocks, slice, q, q + t.tile_queries);
  if (lane == 0) t.unordered[item] = line;
}

// A stable sort of each slice's lines, in which a warp counts the lines that go before its own.
extern "C" __global__ void rank(const __grid_constant__ Plan plan, const __grid_constant__ Tiling t) {
  const i64 item = warp_in_grid();
  if (item >= t.lines_in_all) return;
  Line line = t.unordered[item];
  const i64 first = item - line.index;
  int before = 0;
  float stencils = 0;  // exact as far as any buffer reaches, and then it cannot wrap around
  for (int other = threadIdx.x % 32; other < plan.lines; other += 32) {
    const Line rival = t.unordered[first + other];
    if (rival.tiles > line.tiles || (rival.tiles == line.tiles && other < line.index))
      ++before, stencils += rival.first_stencil;
  }
  before = __reduce_add_sync(WHOLE_WARP, before);
  line.first_stencil = __reduce_add_sync(WHOLE_WARP, u32(fminf(stencils, 1 << 24)));
  if (threadIdx.x % 32 == 0) plan.order[first + before] = line;
}
