// A *strip* is a part of the score mod that varies only with the column or only with the diagonal, such as a bias
// loaded by distance. A warp's 16 rows have under 150 of either, so its lanes compute a few each and share them.
#pragma once
#include "patch.cuh"

class Strips {
  static constexpr int LEFTMOST_DIAGONAL = -15, LENGTH = COLUMNS + 32;
  float values[STRIPS ? STRIPS : 1][STRIPS ? LENGTH : 1];

  DEVICE static constexpr bool is_diagonal(int strip) { return DIAGONAL_STRIPS >> strip & 1; }

 public:
  template <int I = 0> DEVICE void fill(const Captures& captures, const Patch& patch, float scale) {
    if constexpr (I < STRIPS) {
      __syncwarp();
      UNROLL for (int first = 0; first < (is_diagonal(I) ? LENGTH : COLUMNS); first += 32) {
        const Position p = patch.in_warps_first_row(first + lane() + (is_diagonal(I) ? LEFTMOST_DIAGONAL : 0));
        values[I][first + lane()] = strip_value(captures, Index<I>{}, AT(p), scale);
      }
      __syncwarp();
      fill<I + 1>(captures, patch, scale);
    }
  }

  DEVICE float at(int strip, int i) const {
    const float* first = values[strip] + lane() % 4 * 2 - (is_diagonal(strip) ? lane() / 4 + LEFTMOST_DIAGONAL : 0);
    return first[column_of(i) - (is_diagonal(strip) ? row_of(i) : 0)];
  }
};
