// What a warp puts in shared memory for the score mod, ahead of each tile: hoisted values, and any bias tile.
#pragma once
#include "hoisted.cuh"
#ifdef BIAS_MATRIX
#include "bias_tile.cuh"
constexpr bool HAS_BIAS_TILE = true;
#else
constexpr bool HAS_BIAS_TILE = false;
struct BiasTile {
  struct View { DEVICE float at(int) const { return 0; } };
  DEVICE void start_fill(const Captures&, const Fragment&) {}
  DEVICE View finish_fill() const { return {}; }
};
#endif

// Those of one position, as mods take them.
struct StagedValues { float values[HOISTED + 1]; };

struct StagedTile {
  const HoistedValues& hoisted;
  const BiasTile::View bias;

  DEVICE StagedValues at(int i) const {
    StagedValues result;
    UNROLL for (int slot = 0; slot < HOISTED; ++slot) result.values[slot] = hoisted.at(slot, i);
    result.values[HOISTED] = bias.at(i);
    return result;
  }
};

// With BIAS_SLOTS, the bias of a whole row of tiles stays here, a slot for each, while batch entries stream past.
struct Staged {
  BiasTile bias_tiles[BIAS_SLOTS ? BIAS_SLOTS : 1][WARPS];
  HoistedValues hoisted[WARPS];

  DEVICE static u32 slot_of(Step step) { return BIAS_SLOTS > 1 ? step.kv() / TILE_KEYS : 0; }

  DEVICE void start_bias_tile(const Masking& masking, Step step, int warp) {
    bias_tiles[slot_of(step)][warp].start_fill(masking.captures, Fragment(masking.blocks, step, warp));
  }
  DEVICE StagedTile finish_fill(int warp, u32 slot = 0) const {
    return {hoisted[warp], bias_tiles[slot][warp].finish_fill()};
  }
};

// Which of a warp's slots hold the bias of its present head and queries.
class ResidentBias {
  int h = -1, q = 0;
  u32 filled = 0;

 public:
  // Returns whether the step's bias is there already. If not, the caller must fill it.
  DEVICE bool claim(Step step) {
    if (!BIAS_SLOTS) return false;
    const u32 before = step.h == h && step.q == q ? filled : 0;
    h = step.h, q = step.q, filled = before | 1u << Staged::slot_of(step);
    return filled == before;
  }
};
