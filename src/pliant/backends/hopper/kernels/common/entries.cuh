// The keys that an index mask shows a token, as sparsity/entries.py describes them. With an ENTRY_SIZE, the columns of
// a kernel's scores are places in the token's list, and each entry takes that many.
#pragma once
#include "tile_lists.cuh"
#include "warp.cuh"

constexpr int NO_KEY = -1, PAST_THE_KEYS = -2;

DEVICE int listed_key(const Blocks& blocks, int b, int h, int q, u32 place) {
  constexpr int SIZE = ENTRY_SIZE ? ENTRY_SIZE : 1;
  const i64 list = i64(b * blocks.batch_step + u32(h) / blocks.heads_per_list) * blocks.q_len + q;
  const int* entries = blocks.entries + list * blocks.entries_per_list;
  // Were the load behind a branch, a thread's loads would wait for one another.
  const int found = __ldg(entries + min(place / SIZE, blocks.entries_per_list - 1));
  const int entry = place / SIZE < blocks.entries_per_list ? found : NO_KEY;
  const u32 key = u32(entry) * SIZE + place % SIZE;
  const int shown = (entry >= 0) & (key < blocks.kv_len) ? int(key) : NO_KEY;
  return entry > (blocks.kv_len - 1) / SIZE ? PAST_THE_KEYS : shown;
}
