// Finds the tiles of keys that a panel may see, from a tile map or from an index mask's list.
#pragma once
#include "problem.hpp"

constexpr int WORD = 32;

// Calls `visit(head, row)` for each row of blocks that a query tile lies in.
template <class Visit> INLINE void for_each_block_row(const Planes& planes, const QueryTile& q_tile, Visit visit) {
  const int size = planes.q_size, first = q_tile.q / size, last = (q_tile.q + q_tile.queries - 1) / size;
  for (int head = 0; head < q_tile.heads; ++head)
    for (int row = first; row <= last; ++row) visit(head, row);
}

inline u32 blocks_in_use(const Planes& planes, const Panel& panel, i64 word) {
  u32 used = 0;
  for (int i = 0; i < panel.count; ++i) {
    const QueryTile& q_tile = panel.q_tiles[i];
    for_each_block_row(planes, q_tile, [&](int head, int row) {
      const Word bits = planes.at(q_tile.b, q_tile.h + head, row, word);
      used |= bits.live | bits.full;
    });
  }
  return used;
}

// A tile's blocks lie in one word.
template <class Visit> INLINE void walk_blocks(const Problem& p, const Panel& panel, i64 part, Visit visit) {
  const i64 size = p.planes.kv_size;
  for (i64 word = 0; word * WORD * size < p.kv_len; ++word) {
    for (u64 used = blocks_in_use(p.planes, panel, word); used;) {
      const u64 carried = used + (used & -used);  // clears the lowest run of ones, and sets the bit after it
      const i64 first = (word * WORD + __builtin_ctzll(used)) * size;
      const i64 end = min((word * WORD + __builtin_ctzll(carried)) * size, p.kv_len);
      for (i64 kv = p.next_key(first, part); kv < end; kv = p.next_key(kv - kv % KEYS + KEYS, part))
        visit(Span{int(kv), int(min(kv - kv % KEYS + KEYS, end) - kv)});
      used &= carried;
    }
  }
}

// Tiles are filled in the list's order, whatever the block size. An entry past the keys shows the last one, poisoned.
template <class Visit> INLINE void walk_list(const Problem& p, const QueryTile& q_tile, i64 part, Visit visit) {
  const int* const list = p.entries.of(q_tile.b, q_tile.h, q_tile.q);
  const i64 size = p.entries.block_size, kv_len = p.kv_len, last = (part + 1) * p.entries.count / p.parts;
  Gathered gathered;
  int count = 0;
  for (i64 place = part * p.entries.count / p.parts; place < last; ++place) {
    const i64 first = list[place] * size;
    if (first < 0) continue;
    if (first >= kv_len) gathered.poisoned = count;
    for (i64 kv = min(first, kv_len - 1); kv < min(first + size, kv_len); ++kv) {
      gathered.positions[count] = kv, gathered.entries[count] = place;
      if (++count == KEYS) visit(Span{0, count, &gathered}), count = 0, gathered.poisoned = -1;
    }
  }
  if (count) visit(Span{0, count, &gathered});
}

// Calls `visit(keys)` for each tile of a part that some query of the panel may see.
template <class Visit> INLINE void for_each_tile(const Problem& p, const Panel& panel, i64 part, Visit visit) {
  if constexpr (INDEXED) walk_list(p, panel.q_tiles[0], part, visit);
  else walk_blocks(p, panel, part, visit);
}
