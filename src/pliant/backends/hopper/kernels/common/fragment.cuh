// Where a thread's scores lie.
// The forward pass has queries as the rows of its scores. backward.cu has keys (KEYS_ARE_ROWS).
#pragma once
#include "element.cuh"
#include "entries.cuh"
#include "schedule.cuh"

// The warpgroups take 64 rows of a tile each. If it has too few, a backward pass halves its columns, and a forward pass
// leaves its scores to the first. A tile of several heads has the queries of one after those of the other.
constexpr int ROWS = KEYS_ARE_ROWS ? TILE_KEYS : TILE_HEADS * TILE_QUERIES, GROUPS = WARPS / 4;
constexpr bool GROUPS_SHARE_ROWS = ROWS < 16 * WARPS, HALVES_COLUMNS = GROUPS_SHARE_ROWS && KEYS_ARE_ROWS;
constexpr bool HEADS_ARE_ROWS = TILE_QUERIES == 1;
constexpr int COLUMNS = (KEYS_ARE_ROWS ? TILE_QUERIES : TILE_KEYS) / (HALVES_COLUMNS ? 2 : 1);  // of one group
constexpr int SCORES = COLUMNS / 2, SCORES_PER_ROW = COLUMNS / 4;

DEVICE int top_of(int warp) { return 16 * (GROUPS_SHARE_ROWS ? warp % 4 : warp); }
DEVICE int head_of(int warp) { return TILE_HEADS > 1 ? u32(top_of(warp)) / TILE_QUERIES : 0; }
DEVICE int first_row_of(int warp) { return top_of(warp) - head_of(warp) * TILE_QUERIES; }
DEVICE int first_column_of(int warp) { return HALVES_COLUMNS ? warp / 4 * COLUMNS : 0; }

// How far the head and the position move, some rows further down a warp's part of a tile.
DEVICE int heads_in(int rows) { return HEADS_ARE_ROWS ? rows : 0; }
DEVICE int positions_in(int rows) { return HEADS_ARE_ROWS ? 0 : rows; }

struct Position { int b, h, q, kv, diagonal; };
#define AT(position) (position).b, (position).h, (position).q, (position).kv, (position).diagonal

// A thread's part of a tile.
struct Fragment {
  const Blocks& blocks;
  int b, h, row, column;  // of the thread's first element

  DEVICE Fragment(const Blocks& blocks, Step step, int warp)
      : blocks(blocks), b(step.b), h(step.h + head_of(warp) + heads_in(lane() / 4)),
        row((KEYS_ARE_ROWS ? step.kv() : step.q) + first_row_of(warp) + positions_in(lane() / 4)),
        column((KEYS_ARE_ROWS ? step.q : step.kv()) + first_column_of(warp) + lane() % 4 * 2) {}

  // Mods are safe only inside the sequences, and a MIXED tile may reach past them. Their bounds were proved for each
  // coordinate alone, so each is clamped alone, and elements on one diagonal still share their work.
  template <bool CLAMPED> DEVICE Position at(int rows_down, int columns_right) const {
    const int head = h + heads_in(rows_down), down = positions_in(rows_down);
    if (ENTRY_SIZE) {
      const int key = max(key_at(columns_right), 0);
      return {b, head, row, key, row - key};
    }
    const int r = row + down, c = column + columns_right, offset = (column - row) + (columns_right - down);
    const Position p = KEYS_ARE_ROWS ? Position{b, head, c, r, offset} : Position{b, head, r, c, -offset};
    if (!CLAMPED) return p;
    const int last_q = blocks.q_len - 1, last_kv = blocks.kv_len - 1;
    return {b, head, min(p.q, last_q), min(p.kv, last_kv), max(min(p.diagonal, last_q), -last_kv)};
  }
  template <bool CLAMPED> DEVICE Position at(int i) const { return at<CLAMPED>(row_of(i), column_of(i)); }
  DEVICE int key_at(int columns_right) const { return listed_key(blocks, b, h, row, column + columns_right); }
  DEVICE Position in_warps_first_row(int column) const { return at<true>(-(lane() / 4), column - lane() % 4 * 2); }

  // A bit for each of the thread's columns that comes before `end`.
  DEVICE u32 columns_before(int end) const {
    const int span = max(end - column, 0);
    return __funnelshift_lc(~0u, 0, span / 8 * 2 + min(span % 8, 2));
  }
};

// A bit for each of a thread's scores.
struct alignas(8) Bits {
  u32 rows[2];

  DEVICE bool operator[](int i) const { return rows[half_of(i)] >> rank_in_row(i) & 1; }
  DEVICE void set(int i) { rows[half_of(i)] |= 1u << rank_in_row(i); }
  DEVICE Bits operator&(Bits other) const { return {rows[0] & other.rows[0], rows[1] & other.rows[1]}; }
  DEVICE Bits operator|(Bits other) const { return {rows[0] | other.rows[0], rows[1] | other.rows[1]}; }
  DEVICE bool any() const { return rows[0] | rows[1]; }
};
