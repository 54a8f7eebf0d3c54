// The scheduler: one thread of a persistent block, which draws work items and turns them into one stream of tiles.
#pragma once
#include "pipeline.cuh"
#include "plan.cuh"

// A work item is one line of one *stream*: a batch entry's head, or a run of heads that share their keys. Streams go in
// sections whose operands fit in L2 together, and each section's items go longest first.
struct Schedule {
  u32* ticket;  // zero before a launch, and again after it
  u32 items, streams, streams_per_batch, section_streams, last_section, heads_per_stream;

  // Every item draws one ticket, so the last draw wraps the counter.
  DEVICE u32 next_item() const { return gridDim.x + atomicInc(ticket, items - 1); }
};

// The last section may be far larger than L2. So a stream's lines start in bands, and a band reads its operands once.
struct Work {
  static constexpr u32 BAND = 4;
  int b, first_head, rank;

  DEVICE Work(const Schedule& schedule, u32 lines, u32 item) {
    const u32 section = min(item / (schedule.section_streams * lines), schedule.last_section);
    const u32 first = section * schedule.section_streams, within = item - first * lines;
    const u32 size = section == schedule.last_section ? schedule.streams - first : schedule.section_streams;
    const u32 first_rank = within / (size * BAND) * BAND, in_band = within - first_rank * size;
    const u32 width = min(BAND, lines - first_rank), stream = first + in_band / width;
    b = stream / schedule.streams_per_batch, rank = first_rank + in_band % width;
    first_head = stream % schedule.streams_per_batch * schedule.heads_per_stream;
  }
};

// Which of patch.cuh's stencils is a tile's. It takes no room in a kernel that has none.
template <bool IS_USED> struct StencilNumber {
  u32 stencil;
  DEVICE void advance(u32 count) { stencil += count; }
};

template <> struct StencilNumber<false> {
  static constexpr u32 stencil = 0;
  DEVICE void advance(u32) {}
};

// One tile of one head. Keys start at a multiple of 64, which leaves the low bits for the kind and the flags.
// A line that has no tile is one SKIPPED step, so that its rows still get written.
struct alignas(16) Step : StencilNumber<USES_STENCILS> {
  enum Flags { FIRST = 4, LAST = 8, DONE = 16, BROKEN = 32 };
  int b, h, q, kv_and_flags;

  DEVICE int kv() const { return kv_and_flags & ~63; }
  DEVICE Kind kind() const { return Kind(kv_and_flags & 3); }
  DEVICE bool is(Flags flag) const { return kv_and_flags & flag; }

  // It has yet to `move_to` a tile of the line.
  DEVICE static Step opening(int b, int h, Line line) {
    const int flags = FIRST | (line.is_broken ? BROKEN : 0);
    Step step{{}, b, h, line.index * TILE_QUERIES, (KEYS_ARE_ROWS ? line.index * TILE_KEYS : 0) | flags};
    step.advance(line.first_stencil);
    return step;
  }

  DEVICE void move_to(int tile, Kind kind, const Blocks& blocks) {
    if (KEYS_ARE_ROWS) q = tile * TILE_QUERIES, kv_and_flags &= ~3;
    else kv_and_flags = tile * TILE_KEYS | kv_and_flags & (FIRST | BROKEN);
    const bool is_edge = q + TILE_QUERIES > blocks.q_len || kv() + TILE_KEYS > blocks.kv_len;
    kv_and_flags |= !MASKED && is_edge ? MIXED : kind;
  }
};

// From the scheduler to the loader. It is short, because drawing items late keeps the blocks' loads even.
struct StepQueue {
  static constexpr int LENGTH = 2;
  Step steps[LENGTH];
  Channel<LENGTH> channel;

  DEVICE void push(u32 n, Step step) { channel.send(n, 0, [&](u32 slot, Barrier&) { steps[slot] = step; }); }
  DEVICE Step pop(u32 n) {
    channel.receive(n);
    const Step step = steps[n % LENGTH];
    channel.emptied[n % LENGTH].arrive();
    return step;
  }
};

// The tiles of one line that are not skipped, from the last to the first. In the forward pass that meets the nearest
// keys first, which tend to score highest, so the softmax's shift settles at once. In the backward pass, the blocks
// that work on one head stay close to one another, and share its queries and sums in L2.
class Walk {
  const uint2* kinds;
  uint2 word;
  int at;  // with a mask, the word; without one, the tile

 public:
  DEVICE static Line line_at(const Plan& plan, int slice, int rank) {
    if (MASKED) return plan.order[slice * plan.lines + rank];
    return {rank, plan.tiles_per_line, plan.tiles_per_line - 1};
  }

  DEVICE Walk(const Plan& plan, int slice, Line line) : at(line.start) {
    if (MASKED) kinds = plan.kinds_of(slice, line.index) + at, word = *kinds;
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

DEVICE void run_scheduler(StepQueue& queue, const Schedule& schedule, const Plan& plan, const Blocks& blocks) {
  u32 n = 0;
  NO_UNROLL for (u32 item = blockIdx.x; item < schedule.items; item = schedule.next_item()) {
    const Work work(schedule, plan.lines, item);
    const int slice = blocks.slice(work.b, work.first_head);
    const Line line = Walk::line_at(plan, slice, work.rank);
    Walk walk(plan, slice, line);
    Step step = Step::opening(work.b, work.first_head, line);
    int tiles_left = line.tiles;
    NO_UNROLL do {
      Kind kind = SKIPPED;
      const int tile = tiles_left ? walk.next(kind) : 0;
      step.move_to(tile, kind, blocks);
      const int heads = KEYS_ARE_ROWS && tiles_left ? schedule.heads_per_stream : 1;
      NO_UNROLL for (int heads_left = heads; heads_left; --heads_left, ++step.h) {
        if (tiles_left <= 1 && heads_left == 1) step.kv_and_flags |= Step::LAST;
        queue.push(n++, step);
        step.kv_and_flags &= ~(Step::FIRST | Step::BROKEN);
      }
      step.h -= KEYS_ARE_ROWS ? schedule.heads_per_stream : 1;
      step.advance(step.kind() >= PARTIAL);
    } while (--tiles_left > 0);
  }
  queue.push(n, {{}, 0, 0, 0, Step::DONE});
}
