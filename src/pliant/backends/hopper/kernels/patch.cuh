// Where a thread's scores lie, and which of them are visible.
// The forward pass has queries as the rows of its scores. backward.cu has keys (KEYS_ARE_ROWS).
#pragma once
#include "matrix.cuh"
#include "mods.h"  // generated: Captures, and the mods as functions
#include "schedule.cuh"

// The warpgroups take 64 rows of a tile each or, if it has no more than that, half of its columns.
constexpr int ROWS = KEYS_ARE_ROWS ? TILE_KEYS : TILE_QUERIES;
constexpr bool GROUPS_SHARE_ROWS = ROWS == 64;
constexpr int COLUMNS = (KEYS_ARE_ROWS ? TILE_QUERIES : TILE_KEYS) / (GROUPS_SHARE_ROWS ? 2 : 1);  // of one group
constexpr int SCORES = COLUMNS / 2, SCORES_PER_ROW = COLUMNS / 4, WARPS = GROUPS_SHARE_ROWS ? 8 : ROWS / 16;

DEVICE int first_row_of(int warp) { return 16 * (GROUPS_SHARE_ROWS ? warp % 4 : warp); }
DEVICE int first_column_of(int warp) { return GROUPS_SHARE_ROWS ? warp / 4 * COLUMNS : 0; }

struct Position { int b, h, q, kv, diagonal; };
#define AT(position) (position).b, (position).h, (position).q, (position).kv, (position).diagonal

// A thread's part of a tile.
struct Patch {
  const Blocks& blocks;
  int b, h, row, column;  // of the thread's first element

  DEVICE Patch(const Blocks& blocks, Step step, int warp)
      : blocks(blocks), b(step.b), h(step.h),
        row((KEYS_ARE_ROWS ? step.kv() : step.q) + first_row_of(warp) + lane() / 4),
        column((KEYS_ARE_ROWS ? step.q : step.kv()) + first_column_of(warp) + lane() % 4 * 2) {}

  // Mods are safe only inside the sequences, and a MIXED tile may reach past them. Their bounds were proved for each
  // coordinate alone, so each is clamped alone, and elements on one diagonal still share their work.
  template <bool CLAMPED> DEVICE Position at(int rows_down, int columns_right) const {
    const int r = row + rows_down, c = column + columns_right, offset = (column - row) + (columns_right - rows_down);
    const Position p = KEYS_ARE_ROWS ? Position{b, h, c, r, offset} : Position{b, h, r, c, -offset};
    if (!CLAMPED) return p;
    const int last_q = blocks.q_len - 1, last_kv = blocks.kv_len - 1;
    return {b, h, min(p.q, last_q), min(p.kv, last_kv), max(min(p.diagonal, last_q), -last_kv)};
  }
  template <bool CLAMPED> DEVICE Position at(int i) const { return at<CLAMPED>(row_of(i), column_of(i)); }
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

struct Visibility {
  Bits visible, poisoned;

  DEVICE float apply(int i, float value, float hidden) const {
    return MASK_CAN_FAIL && poisoned[i] ? not_a_number() : visible[i] ? value : hidden;
  }
};

template <bool CLAMPED> DEVICE Visibility ask_mask_mod(const Captures& captures, const Patch& patch) {
  Visibility result{};
  UNROLL for (int i = 0; i < SCORES; ++i) {
    const Position p = patch.at<CLAMPED>(i);
    if (visible(captures, AT(p))) result.visible.set(i);
    if (poisoned(captures, AT(p))) result.poisoned.set(i);
  }
  return result;
}

// Marks the columns of one of the thread's rows that lie in full blocks, and those in partial ones.
DEVICE void read_blocks(const Patch& patch, int row, u32& full, u32& partial) {
  const Blocks& blocks = patch.blocks;
  const int end = min(patch.column + COLUMNS - 6, KEYS_ARE_ROWS ? blocks.q_len : blocks.kv_len);
  full = partial = 0;
  if (row >= (KEYS_ARE_ROWS ? blocks.kv_len : blocks.q_len)) return;
  if (!MASKED) {
    full = patch.columns_before(end);
    return;
  }
  const u32 size = KEYS_ARE_ROWS ? blocks.q_size : blocks.kv_size;
  const u32 own = u32(row) / (KEYS_ARE_ROWS ? blocks.kv_size : blocks.q_size);
  NO_UNROLL for (u32 block = patch.column / size; block * size < end; ++block) {
    const u32 key_block = KEYS_ARE_ROWS ? own : block;
    const uint2 bits = blocks.row(blocks.slice(patch.b, patch.h), KEYS_ARE_ROWS ? block : own)[key_block / 32];
    const u32 covered = patch.columns_before(min((block + 1) * size, u32(end))) & ~patch.columns_before(block * size);
    if (bits.x >> key_block % 32 & 1) (bits.y >> key_block % 32 & 1) ? full |= covered : partial |= covered;
  }
}

// For a PARTIAL or a MIXED tile.
DEVICE Visibility evaluate_visibility(const Captures& captures, const Patch& patch, Kind kind) {
  if (MASKED && kind == PARTIAL) return ask_mask_mod<false>(captures, patch);
  Bits full, partial;
  UNROLL for (int half = 0; half < 2; ++half)
    read_blocks(patch, patch.row + 8 * half, full.rows[half], partial.rows[half]);
  if (!MASKED || !__any_sync(WHOLE_WARP, partial.any())) return {full, {}};
  const Visibility asked = ask_mask_mod<true>(captures, patch);
  return {full | (partial & asked.visible), partial & asked.poisoned};
}

static_assert(sizeof(Bits) == 8, "masking.py sizes the stencils");

// The visibility of the tiles that are neither full nor skipped, found once for all the heads that share it. The host
// does not know how many there are: for those past the capacity, each head asks the mask mod itself.
struct Stencils {
  Bits* bits;  // [slice][stencil][thread]
  int batch_step, head_step;
  u32 capacity, padding;

  DEVICE Bits& of(Step step, int warp) const {
    const u32 number = (step.b * batch_step + step.h * head_step) * capacity + step.stencil;
    return bits[u64(number) * (32 * WARPS) + (32 * warp + lane())];
  }
};

// All that says which positions are visible, and what the mods read.
struct Masking {
  Blocks blocks;
  Plan plan;
  Stencils stencils;
  Captures captures;

  DEVICE Visibility visibility(Step step, int warp) const {
    if (step.kind() == FULL || step.kind() == SKIPPED) return {};
    if (USES_STENCILS && step.stencil < stencils.capacity) return {stencils.of(step, warp), {}};
    return evaluate_visibility(captures, Patch(blocks, step, warp), step.kind());
  }
};

// A block takes a few of a line's stencils. `heads` is the number of stencil slices in a batch entry.
extern "C" __global__ void cut_stencils(const __grid_constant__ Masking masking, int2 sizes) {
  if constexpr (USES_STENCILS) {
    const auto [heads, blocks_per_line] = sizes;
    const Plan& plan = masking.plan;
    const int rank = blockIdx.x / blocks_per_line % plan.lines, slice = blockIdx.x / blocks_per_line / plan.lines;
    const int b = slice / heads, h = slice % heads, warp = threadIdx.x / 32;
    const Line line = Walk::line_at(plan, masking.blocks.slice(b, h), rank);
    const uint2* kinds = plan.kinds_of(masking.blocks.slice(b, h), line.index);
    Step step = Step::opening(b, h, line);
    u32 own = step.stencil + blockIdx.x % blocks_per_line;
    for (int word = line.start; word >= 0; --word) {
      for (u32 left = __brev(kinds[word].y); left; left &= left - 1, step.advance(1)) {
        if (step.stencil != own || own >= masking.stencils.capacity) continue;
        const int bit = 32 - __ffs(left);
        step.move_to(32 * word + bit, kind_in(kinds[word], bit), masking.blocks);
        masking.stencils.of(step, warp) =
            evaluate_visibility(masking.captures, Patch(masking.blocks, step, warp), step.kind()).visible;
        own += blocks_per_line;
      }
    }
  }
}
