// Loads a tile of keys whose rows lie anywhere: in pages, or where an index mask lists them. The TMA would need an
// instruction for each 128 bytes, so two warps copy half of the rows each, into the same swizzled layout.
#pragma once
#include "entries.cuh"
#include "pipeline.cuh"
#include "rows.cuh"

constexpr bool GATHERS = PAGE_SIZE || ENTRY_SIZE;
constexpr int LOADERS = GATHERS ? 2 : 1;
constexpr int LOOKUPS = (TILE_KEYS / LOADERS + 31) / 32;  // of a lane, for one tile

// Where the rows that a lane looked up start, in units of 16 bytes. The host sees to it that those count in 32 bits.
struct RowOffsets {
  static constexpr u32 NONE = ~0u;  // such a row reads as zeros, since a weight of zero would not cancel its junk
  u32 key[LOOKUPS], value[LOOKUPS];
};

// A `PageTable`, as backends/spec.py describes it.
struct Pages {
  const int *table, *lengths;
  u32 table_width, count;

  // Turns a batch entry and a position into a page and a slot. The slot is negative if it holds no token.
  DEVICE Row slot_of(int b, int h, u32 position) const {
    constexpr u32 SIZE = PAGE_SIZE ? PAGE_SIZE : 1;
    const u32 entry = position / SIZE, page = __ldg(table + i64(b) * table_width + min(entry, table_width - 1));
    const bool is_token = (entry < table_width) & (int(position) < __ldg(lengths + b)) & (page < count);
    return {int(page), h, is_token ? int(position % SIZE) : NO_KEY};
  }
};

DEVICE int first_gathered_row() { return threadIdx.x / 32 % LOADERS * (TILE_KEYS / LOADERS); }

struct Gather {
  Rows key, value;
  Pages pages;

  // `first` is the tile's first key, as the TMA would be given it.
  DEVICE RowOffsets locate(const Blocks& blocks, Row query, Row first) const {
    RowOffsets offsets;
    UNROLL for (int i = 0; i < LOOKUPS; ++i) {
      const u32 place = first.position + first_gathered_row() + 32 * i + lane();
      const Row row = PAGE_SIZE ? pages.slot_of(query.b, first.h, place)
                                : Row{first.b, first.h, listed_key(blocks, query.b, query.h, query.position, place)};
      offsets.key[i] = offset_of(key, row), offsets.value[i] = offset_of(value, row);
    }
    return offsets;
  }

 private:
  DEVICE static u32 offset_of(const Rows& x, Row row) {
    const u32 offset = row.b * u32(x.batch_stride) + row.h * u32(x.head_stride) + row.position * u32(x.row_stride);
    return row.position < 0 ? RowOffsets::NONE : offset;
  }
};

DEVICE void copy_or_clear(u32 shared, const uint4* global, bool clears) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, p;}"
               ::"r"(shared), "l"(global), "r"(int(clears)) : "memory");
}

// Eight lanes copy a row's 64 columns, so an instruction takes four rows.
template <int ROWS, int WIDTH>
DEVICE void gather_tile(Tile<ROWS, WIDTH>& tile, const Rows& x, const u32 (&offsets)[LOOKUPS]) {
  const u32 octet = lane() % 8, own_row = lane() / 8;
  const bool overhangs = 8 * (chunks_of(WIDTH) - 1) + octet >= u32(x.width);
  const u32 first = address_of(&tile) + (first_gathered_row() + own_row) * ROW_BYTES + 16 * (octet ^ own_row);
  UNROLL for (int top = 0; top < ROWS / LOADERS; top += 4) {
    const u32 offset = __shfl_sync(WHOLE_WARP, offsets[top / 32], top % 32 + own_row);
    const u32 to = (first ^ 16 * (top % 8)) + top * ROW_BYTES;
    UNROLL for (int chunk = 0; chunk < chunks_of(WIDTH); ++chunk) {
      const bool clears = offset == RowOffsets::NONE || (chunk == chunks_of(WIDTH) - 1 && overhangs);
      copy_or_clear(to + chunk * tile.CHUNK_BYTES, x.data + octet + offset + 8 * chunk, clears);
    }
  }
}
