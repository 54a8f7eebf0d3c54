// What a warp puts in shared memory for the score mod, ahead of each tile: its strips, and its sheet if it has one.
#pragma once
#include "strips.cuh"
#ifdef SHEET
#include "sheet.cuh"
constexpr bool HAS_SHEET = true;
#else
constexpr bool HAS_SHEET = false;
struct Sheet {
  struct View { DEVICE float at(int) const { return 0; } };
  DEVICE void start_fill(const Captures&, const Patch&) {}
  DEVICE View finish_fill() const { return {}; }
};
#endif

// Those of one position, as mods take them.
struct StagedValues { float values[STRIPS + 1]; };

struct StagedTile {
  const Strips& strips;
  const Sheet::View sheet;

  DEVICE StagedValues at(int i) const {
    StagedValues result;
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) result.values[strip] = strips.at(strip, i);
    result.values[STRIPS] = sheet.at(i);
    return result;
  }
};

struct Staged {
  Sheet sheets[WARPS];
  Strips strips[WARPS];

  DEVICE void start_fill(const Captures& captures, const Patch& patch, float scale, int warp) {
    sheets[warp].start_fill(captures, patch);
    strips[warp].fill(captures, patch, scale);
  }
  DEVICE StagedTile finish_fill(int warp) const { return {strips[warp], sheets[warp].finish_fill()}; }
};
