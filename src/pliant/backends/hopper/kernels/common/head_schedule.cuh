// The backward pass's scheduler for short rows. A work item has all the keys of a head group, and one split of its
// queries, so no other block adds to their dQ. A split's tiles are a power of two, and lie in one word of a tile list.
#pragma once
#include "schedule.cuh"

// A bit for each query tile of an item.
class Split {
  const TileLists& lists;
  const int slice;
  u32 own;

 public:
  const int word;

  DEVICE Split(const TileLists& lists, int slice, int first_tile, int tiles)
      : lists(lists), slice(slice), word(first_tile / 32) {
    own = ~0u >> 32 - min(tiles, lists.inner_tiles - first_tile) << first_tile % 32;
  }

  DEVICE uint2 kinds(int key_tile) const {
    if (!MASKED) return {own, 0};
    const uint2 all = lists.kinds_of(slice, key_tile)[word];
    return {all.x & own, all.y & own};
  }

  // Those that no key tile from `key_tile` on visits.
  DEVICE u32 unvisited_from(int key_tile) const {
    u32 left = own;
    NO_UNROLL for (; key_tile < lists.outer_tiles && left; ++key_tile) left &= ~(kinds(key_tile).x | kinds(key_tile).y);
    return left;
  }
};

template <class Queue>
DEVICE void run_head_scheduler(Queue& queue, const Schedule& schedule, const TileLists& lists, const Blocks& blocks) {
  u32 n = 0;
  const auto push_for_each_head = [&](Step step, bool is_last) {
    NO_UNROLL for (int heads_left = schedule.heads_per_group; heads_left; --heads_left, ++step.h) {
      if (is_last && heads_left == 1) step.flags |= Step::LAST;
      queue.push(n++, step);
      step.flags &= ~Step::FIRST;
    }
  };
  NO_UNROLL for (u32 item = blockIdx.x; item < schedule.items; item = schedule.next_item()) {
    const u32 group = item / schedule.splits, first_tile = item % schedule.splits * schedule.split_tiles;
    const int b = group / schedule.groups_per_batch, h = group % schedule.groups_per_batch * schedule.heads_per_group;
    const Split split(lists, blocks.slice(b, h), first_tile, schedule.split_tiles);
    // A tile of queries that see nothing gets one SKIPPED visit, so that its dQ is still written.
    NO_UNROLL for (u32 blind = MASKED ? split.unvisited_from(0) : 0; blind; blind &= blind - 1)
      push_for_each_head({{}, b, h, (32 * split.word + __ffs(blind) - 1) * TILE_QUERIES, Step::LAST_VISIT}, false);
    u32 visited = 0;
    NO_UNROLL for (int key_tile = 0; key_tile < lists.outer_tiles; ++key_tile) {
      const uint2 kinds = split.kinds(key_tile);
      const u32 live = kinds.x | kinds.y, done = split.unvisited_from(key_tile + 1);
      if (!live) queue.push(n++, {{}, b, h, int(first_tile * TILE_QUERIES), u32(key_tile) * Step::KEY_TILE});
      NO_UNROLL for (u32 left = live; left; left &= left - 1) {
        const int bit = __ffs(left) - 1;
        Step step{{}, b, h, 0, u32(key_tile) * Step::KEY_TILE | (left == live ? Step::FIRST : 0)};
        step.flags |= (visited >> bit & 1 ? 0 : Step::FIRST_VISIT) | (done >> bit & 1 ? Step::LAST_VISIT : 0);
        step.move_to(32 * split.word + bit, kind_in(kinds, bit), blocks);
        push_for_each_head(step, left >> bit == 1);
      }
      visited |= live;
    }
  }
  queue.push(n, {{}, 0, 0, 0, Step::DONE});
}
