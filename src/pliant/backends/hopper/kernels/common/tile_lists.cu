// Makes tile lists from a tile map, for tiles and blocks of any sizes.
#include "tile_lists.cuh"

struct Listing {
  OuterTile* unordered;
  i64 outer_tiles_in_all;
  int tile_queries, tile_keys, keys_are_outer;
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

// A warp takes one outer tile, 32 inner tiles at a time. Until `rank`, `first_bits` counts those that need mask bits.
extern "C" __global__ void classify(const __grid_constant__ Blocks blocks, const __grid_constant__ TileLists lists,
                                    const __grid_constant__ Listing t) {
  const i64 item = warp_in_grid();
  if (item >= t.outer_tiles_in_all) return;
  const int slice = item / lists.outer_tiles, lane = threadIdx.x % 32;
  OuterTile outer{int(item % lists.outer_tiles)};
  for (int word = 0; word < lists.words(); ++word) {
    const int tile = 32 * word + lane;
    const int q = (t.keys_are_outer ? tile : outer.index) * t.tile_queries;
    const int kv = (t.keys_are_outer ? outer.index : tile) * t.tile_keys;
    const bool exists = tile < lists.inner_tiles;
    const Kind kind = exists ? classify_tile(blocks, slice, q, q + t.tile_queries, kv, kv + t.tile_keys) : SKIPPED;
    const uint2 bits{__ballot_sync(WHOLE_WARP, kind & 1), __ballot_sync(WHOLE_WARP, kind & 2)};
    if (lane == 0) lists.kinds_of(slice, outer.index)[word] = bits;
    if (bits.x | bits.y) outer.start = word;
    outer.tiles += __popc(bits.x | bits.y), outer.first_bits += __popc(bits.y);
  }
  const int q = outer.index * t.tile_queries;
  outer.is_broken = !t.keys_are_outer && has_broken_row(blocks, slice, q, q + t.tile_queries);
  if (lane == 0) t.unordered[item] = outer;
}

// A stable sort of each slice's outer tiles, in which a warp counts those that go before its own.
extern "C" __global__ void rank(const __grid_constant__ TileLists lists, const __grid_constant__ Listing t) {
  const i64 item = warp_in_grid();
  if (item >= t.outer_tiles_in_all) return;
  OuterTile outer = t.unordered[item];
  const i64 first = item - outer.index;
  int before = 0;
  float with_bits = 0;  // exact as far as any buffer reaches, and then it cannot wrap around
  for (int other = threadIdx.x % 32; other < lists.outer_tiles; other += 32) {
    const OuterTile rival = t.unordered[first + other];
    if (rival.tiles > outer.tiles || (rival.tiles == outer.tiles && other < outer.index))
      ++before, with_bits += rival.first_bits;
  }
  before = __reduce_add_sync(WHOLE_WARP, before);
  outer.first_bits = __reduce_add_sync(WHOLE_WARP, u32(fminf(with_bits, 1 << 24)));
  if (threadIdx.x % 32 == 0) lists.order[first + before] = outer;
}
