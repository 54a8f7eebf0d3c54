// Which of a thread's scores are visible.
#pragma once
#include "fragment.cuh"
#include "mods.h"  // generated: Captures, and the mods as functions

struct Visibility {
  Bits visible, poisoned;

  DEVICE float apply(int i, float value, float hidden) const {
    return MASK_CAN_FAIL && poisoned[i] ? not_a_number() : visible[i] ? value : hidden;
  }
};

template <bool CLAMPED> DEVICE Visibility ask_mask_mod(const Captures& captures, const Fragment& fragment) {
  Visibility result{};
  UNROLL for (int i = 0; i < SCORES; ++i) {
    const Position p = fragment.at<CLAMPED>(i);
    if (visible(captures, AT(p))) result.visible.set(i);
    if (poisoned(captures, AT(p))) result.poisoned.set(i);
  }
  return result;
}

// Marks the columns of one of the thread's rows that lie in full blocks, and those in partial ones.
DEVICE void read_blocks(const Fragment& fragment, int row, u32& full, u32& partial) {
  const Blocks& blocks = fragment.blocks;
  const int end = min(fragment.column + COLUMNS - 6, KEYS_ARE_ROWS ? blocks.q_len : blocks.kv_len);
  full = partial = 0;
  if (KEYS_ARE_ROWS && row >= blocks.kv_len) return;
  if (!KEYS_ARE_ROWS) row = min(row, blocks.q_len - 1);  // a row that saw nothing would slow its warp's softmax
  if (!MASKED) {
    full = fragment.columns_before(end);
    return;
  }
  const u32 size = KEYS_ARE_ROWS ? blocks.q_size : blocks.kv_size;
  const u32 own = u32(row) / (KEYS_ARE_ROWS ? blocks.kv_size : blocks.q_size);
  NO_UNROLL for (u32 block = fragment.column / size; block * size < end; ++block) {
    const u32 key_block = KEYS_ARE_ROWS ? own : block;
    const uint2 bits = blocks.row(blocks.slice(fragment.b, fragment.h), KEYS_ARE_ROWS ? block : own)[key_block / 32];
    const u32 covered =
        fragment.columns_before(min((block + 1) * size, u32(end))) & ~fragment.columns_before(block * size);
    if (bits.x >> key_block % 32 & 1) (bits.y >> key_block % 32 & 1) ? full |= covered : partial |= covered;
  }
}

// Returns a thread's bits, where lane i has decided the column of rank i % 16 for quad lanes i / 16 and 2 + i / 16.
DEVICE Bits by_vote(bool for_first_pair, bool for_second_pair) {
  const u32 first = __ballot_sync(WHOLE_WARP, for_first_pair), second = __ballot_sync(WHOLE_WARP, for_second_pair);
  const u32 own = (lane() & 2 ? second : first) >> lane() % 2 * 16 & 0xffff;
  return {own, own};
}

// A warp's rows are of one token, so its lanes look up two of a tile's 64 keys each.
DEVICE Visibility ask_index_mask(const Captures& captures, const Fragment& fragment) {
  const int column = column_of(element_at(0, lane() % 16)) + lane() / 16 * 2 - lane() % 4 * 2;
  const int first = fragment.key_at(column), second = fragment.key_at(column + 4);
  const Bits listed = by_vote(first >= 0, second >= 0);
  const Bits broken = by_vote(first == PAST_THE_KEYS, second == PAST_THE_KEYS);
  const Visibility asked = ask_mask_mod<false>(captures, fragment);
  return {listed & asked.visible, (listed & asked.poisoned) | broken};
}

// For a PARTIAL or a MIXED tile.
DEVICE Visibility evaluate_visibility(const Captures& captures, const Fragment& fragment, Kind kind) {
  if (ENTRY_SIZE) return ask_index_mask(captures, fragment);
  if (MASKED && kind == PARTIAL) return ask_mask_mod<false>(captures, fragment);
  Bits full, partial;
  UNROLL for (int half = 0; half < 2; ++half)
    read_blocks(fragment, fragment.row + positions_in(8 * half), full.rows[half], partial.rows[half]);
  if (!MASKED || !__any_sync(WHOLE_WARP, partial.any())) return {full, {}};
  const Visibility asked = ask_mask_mod<true>(captures, fragment);
  return {full | (partial & asked.visible), partial & asked.poisoned};
}

static_assert(sizeof(Bits) == 8, "the host sizes the buffer of mask bits");

// The visibility of the tiles that are neither full nor skipped, found once for all the heads that share it. The host
// does not know how many there are: for those past the capacity, each head asks the mask mod itself.
struct MaskBits {
  Bits* bits;  // [slice][tile][thread]
  int batch_step, head_step;
  u32 capacity;

  DEVICE Bits& of(Step step, int warp) const {
    const u32 number = (step.b * batch_step + step.h * head_step) * capacity + step.bits_index;
    return bits[u64(number) * (32 * WARPS) + (32 * warp + lane())];
  }
};

// All that says which positions are visible, and what the mods read.
struct Masking {
  Blocks blocks;
  TileLists lists;
  MaskBits mask_bits;
  Captures captures;

  DEVICE Visibility visibility(Step step, int warp) const {
    if (step.kind() == FULL || step.kind() == SKIPPED) return {};
    if (USES_MASK_BITS && step.bits_index < mask_bits.capacity) return {mask_bits.of(step, warp), {}};
    return evaluate_visibility(captures, Fragment(blocks, step, warp), step.kind());
  }
};

// A block takes a few of an outer tile's inner tiles. `heads` is the number of slices of bits in a batch entry.
extern "C" __global__ void evaluate_mask_bits(const __grid_constant__ Masking masking, int heads, int blocks_per_outer) {
  if constexpr (USES_MASK_BITS) {
    const TileLists& lists = masking.lists;
    const int rank = blockIdx.x / blocks_per_outer % lists.outer_tiles;
    const int slice = blockIdx.x / blocks_per_outer / lists.outer_tiles;
    const int b = slice / heads, h = slice % heads, warp = threadIdx.x / 32;
    const OuterTile outer = Walk::outer_at(lists, masking.blocks.slice(b, h), rank);
    const uint2* kinds = lists.kinds_of(masking.blocks.slice(b, h), outer.index);
    Step step = Step::opening(b, h, outer);
    u32 own = step.bits_index + blockIdx.x % blocks_per_outer;
    for (int word = outer.start; word >= 0; --word) {
      for (u32 left = __brev(kinds[word].y); left; left &= left - 1, step.advance(1)) {
        if (step.bits_index != own || own >= masking.mask_bits.capacity) continue;
        const int bit = 32 - __ffs(left);
        step.move_to(32 * word + bit, kind_in(kinds[word], bit), masking.blocks);
        masking.mask_bits.of(step, warp) =
            evaluate_visibility(masking.captures, Fragment(masking.blocks, step, warp), step.kind()).visible;
        own += blocks_per_outer;
      }
    }
  }
}
