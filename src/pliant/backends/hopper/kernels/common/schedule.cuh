// The scheduler: one thread of a persistent block, which draws work items and turns them into one sequence of tiles.
#pragma once
#include "tile_lists.cuh"
#include "warp.cuh"

// A work item is one outer tile of one head group: a batch entry's head, or a run of heads that share their keys. The
// L2 swizzle takes `swizzle` groups at a time, whose operands fit in L2 together, and their items go longest first.
struct Schedule {
  u32* ticket;  // zero before a launch, and again after it
  u32 items, groups, groups_per_batch, swizzle, last_swizzle, heads_per_group;
  u32 splits, split_tiles;  // of a head's queries, in head_schedule.cuh
  u32 sharing_groups;       // that read one head of keys
  // Or null. If two forward kernels share a call, each `takes` the heads whose word here, [batch][head], is that.
  const int* falls_back;
  int takes;

  DEVICE bool leaves_out(int b, int h) const {
    return !KEYS_ARE_ROWS && falls_back && falls_back[b * groups_per_batch * heads_per_group + h] != takes;
  }
  // Every item draws one ticket, so the last draw wraps the counter.
  DEVICE u32 next_item() const { return gridDim.x + atomicInc(ticket, items - 1); }
  // A block that keeps a bias in shared memory draws no tickets. It takes one run of items, from here.
  DEVICE u32 run_start(u32 block) const { return u64(items) * block / gridDim.x; }
};

// The last swizzle may be far larger than L2. So a group's outer tiles start four at a time, and share their reads.
struct Work {
  static constexpr u32 ABREAST = 4;
  int b, first_head, rank;

  DEVICE Work(const Schedule& schedule, u32 outer_tiles, u32 item) {
    if (BIAS_SLOTS) {  // the batch entries of one tile come together
      const u32 batch = schedule.groups / schedule.groups_per_batch;
      b = item % batch, rank = item / batch % outer_tiles, first_head = item / batch / outer_tiles;
      return;
    }
    const u32 turn = min(item / (schedule.swizzle * outer_tiles), schedule.last_swizzle);
    const u32 first = turn * schedule.swizzle, within = item - first * outer_tiles;
    const u32 size = turn == schedule.last_swizzle ? schedule.groups - first : schedule.swizzle;
    const u32 first_rank = within / (size * ABREAST) * ABREAST, in_run = within - first_rank * size;
    const u32 width = min(ABREAST, outer_tiles - first_rank), group = first + in_run / width;
    b = group / schedule.groups_per_batch, rank = first_rank + in_run % width;
    first_head = group % schedule.groups_per_batch * schedule.heads_per_group;
    if (PAGE_SIZE) take_by_key_head(schedule, group);
  }

  // A server's single tokens wait on memory, and its chunks on the tensor cores. Taken through the batch for one head
  // of keys at a time, the two kinds run side by side.
  DEVICE void take_by_key_head(const Schedule& schedule, u32 group) {
    const u32 batch = schedule.groups / schedule.groups_per_batch, keys = group / schedule.sharing_groups;
    b = keys % batch;
    first_head = (keys / batch * schedule.sharing_groups + group % schedule.sharing_groups) * schedule.heads_per_group;
  }
};

// Where a tile's mask bits lie. It takes no room in a kernel that has none.
template <bool IS_USED> struct BitsIndex {
  u32 bits_index;
  DEVICE void advance(u32 count) { bits_index += count; }
};

template <> struct BitsIndex<false> {
  static constexpr u32 bits_index = 0;
  DEVICE void advance(u32) {}
};

// One tile of one head. An outer tile with nothing to see is one SKIPPED step, so that its rows still get written.
struct alignas(16) Step : BitsIndex<USES_MASK_BITS> {
  // FIRST and LAST are of an outer tile. The visits are those to a tile of queries, in head_schedule.cuh.
  enum Flags { FIRST = 4, LAST = 8, DONE = 16, BROKEN = 32, FIRST_VISIT = 64, LAST_VISIT = 128, KEY_TILE = 256 };
  int b, h, q;
  u32 flags;  // above the kind, and below the number of the key tile

  DEVICE int kv() const { return flags / KEY_TILE * TILE_KEYS; }
  DEVICE Kind kind() const { return Kind(flags & 3); }
  DEVICE bool is(Flags flag) const { return flags & flag; }

  // It has yet to `move_to` an inner tile.
  DEVICE static Step opening(int b, int h, OuterTile outer) {
    const u32 flags = FIRST | (outer.is_broken ? BROKEN : 0) | (KEYS_ARE_ROWS ? u32(outer.index) * KEY_TILE : 0);
    Step step{{}, b, h, outer.index * TILE_QUERIES, flags};
    step.advance(outer.first_bits);
    return step;
  }

  DEVICE void move_to(int tile, Kind kind, const Blocks& blocks) {
    if (KEYS_ARE_ROWS) q = tile * TILE_QUERIES, flags &= ~3;
    else flags = u32(tile) * KEY_TILE | flags & (FIRST | BROKEN);
    // A row of queries that does not exist is never stored, so it may hold anything that is safe to compute.
    const bool has_query_edge = (KEYS_ARE_ROWS || SCORE_NEEDS_CLAMP) && q + TILE_QUERIES > blocks.q_len;
    const bool is_edge = has_query_edge || kv() + TILE_KEYS > blocks.kv_len;
    flags |= ENTRY_SIZE ? PARTIAL : !MASKED && is_edge ? MIXED : kind;
  }
};

// The inner tiles that are not skipped, from the last to the first. In the forward pass that meets the nearest
// keys first, which tend to score highest, so the softmax's reference settles at once. In the backward pass, the blocks
// that work on one head stay close to one another, and share its queries and sums in L2.
class Walk {
  const uint2* kinds;
  uint2 word;
  int at;  // with a mask, the word; without one, the tile

 public:
  DEVICE static OuterTile outer_at(const TileLists& lists, int slice, int rank) {
    if (MASKED) return lists.order[slice * lists.outer_tiles + rank];
    return {rank, lists.inner_tiles, lists.inner_tiles - 1};
  }

  DEVICE Walk(const TileLists& lists, int slice, OuterTile outer) : at(outer.start) {
    if (MASKED) kinds = lists.kinds_of(slice, outer.index) + at, word = *kinds;
  }

  // Returns the next tile. Without a mask, its kind is FULL even at an edge.
  DEVICE int next(Kind& kind) {
    kind = FULL;
    return MASKED ? next_marked(kind) : at--;
  }

 private:
  DEVICE int next_marked(Kind& kind) {
    NO_UNROLL while (!(word.x | word.y)) --at, word = *--kinds;
    const int bit = 31 - __clz(word.x | word.y);
    kind = kind_in(word, bit);
    word.x &= ~(1u << bit), word.y &= ~(1u << bit);
    return 32 * at + bit;
  }
};

template <class Queue>
DEVICE void run_scheduler(Queue& queue, const Schedule& schedule, const TileLists& lists, const Blocks& blocks) {
  u32 n = 0;
  const u32 first = BIAS_SLOTS ? schedule.run_start(blockIdx.x) : blockIdx.x;
  const u32 end = BIAS_SLOTS ? schedule.run_start(blockIdx.x + 1) : schedule.items;
  NO_UNROLL for (u32 item = first; item < end; item = BIAS_SLOTS ? item + 1 : schedule.next_item()) {
    const Work work(schedule, lists.outer_tiles, item);
    if (schedule.leaves_out(work.b, work.first_head)) continue;
    const int slice = blocks.slice(work.b, work.first_head);
    const OuterTile outer = Walk::outer_at(lists, slice, work.rank);
    Walk walk(lists, slice, outer);
    Step step = Step::opening(work.b, work.first_head, outer);
    int tiles_left = outer.tiles;
    NO_UNROLL do {
      Kind kind = SKIPPED;
      const int tile = tiles_left ? walk.next(kind) : 0;
      step.move_to(tile, kind, blocks);
      const int heads = KEYS_ARE_ROWS && tiles_left ? schedule.heads_per_group : 1;
      NO_UNROLL for (int heads_left = heads; heads_left; --heads_left, ++step.h) {
        if (tiles_left <= 1 && heads_left == 1) step.flags |= Step::LAST;
        queue.push(n++, step);
        step.flags &= ~(Step::FIRST | Step::BROKEN);
      }
      step.h -= KEYS_ARE_ROWS ? schedule.heads_per_group : 1;
      step.advance(step.kind() >= PARTIAL);
    } while (--tiles_left > 0);
  }
  queue.push(n, {{}, 0, 0, 0, Step::DONE});
}
