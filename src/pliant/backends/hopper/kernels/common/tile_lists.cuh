// A mask restated in a kernel's own tiles. A work item owns an outer tile, of queries in the forward pass and of keys
// in the backward pass, and visits the inner tiles that are listed for it.
#pragma once
#include "mod_support.cuh"

enum Kind {
  SKIPPED,
  FULL,     // every position is visible
  PARTIAL,  // the mask mod decides every position
  MIXED,    // the tile crosses an end of the sequences, or covers blocks of different kinds
};

// A tile map's planes, as sparsity/tile_map.py describes them, or an index mask's entries. What a call lacks is null.
struct Blocks {
  const uint2* planes;
  const int* entries;
  u32 entries_per_list, heads_per_list;
  int batch_step, head_step;  // to the next slice of the mask; zero where it broadcasts
  int q_len, kv_len, q_size, kv_size, rows, words;

  MOD_FUNCTION int slice(int b, int h) const { return b * batch_step + h * head_step; }
  MOD_FUNCTION const uint2* row(int slice, int query_block) const {
    return planes + (i64(slice) * rows + query_block) * words;
  }
  MOD_FUNCTION bool is_broken(int slice, int query_block) const {
    const uint2 first = *row(slice, query_block);
    return first.y & ~first.x & 1;
  }
};

struct alignas(16) OuterTile {
  int index;
  int tiles;               // that are not skipped
  int start;               // the last word that has any
  u32 is_broken : 1;       // whether the block list of one of its queries is
  u32 first_bits : 31;  // its PARTIAL and MIXED tiles are numbered from here, the last first, through the slice
};

struct TileLists {
  uint2* kinds;  // [slice][outer tile][word]: the low and the high bit of the kinds of 32 tiles
  OuterTile* order;   // [slice][outer tile], the longest first
  int outer_tiles, inner_tiles;

  MOD_FUNCTION int words() const { return u32(inner_tiles + 31) / 32; }
  MOD_FUNCTION uint2* kinds_of(int slice, int outer) const {
    return kinds + u64(u32(slice * outer_tiles + outer)) * u32(words());
  }
};

MOD_FUNCTION Kind kind_in(uint2 word, int bit) { return Kind((word.x >> bit & 1) | (word.y >> bit & 1) << 1); }
