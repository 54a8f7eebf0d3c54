// Values hoisted out of the score mod: each varies only with the column or only with the diagonal, such as a bias
// loaded by distance. A warp's 16 rows have under 150 of either, so its lanes compute a few each and share them.
#pragma once
#include "masking.cuh"

class HoistedValues {
  static constexpr int LEFTMOST_DIAGONAL = -15, LENGTH = (COLUMNS + 15 + 31) / 32 * 32;
  float values[HOISTED ? HOISTED : 1][HOISTED ? LENGTH : 1];

  DEVICE static constexpr bool is_diagonal(int slot) { return HOISTED_BY_DIAGONAL >> slot & 1; }

 public:
  template <int I = 0> DEVICE void fill(const Captures& captures, const Fragment& fragment, float scale) {
    if constexpr (I < HOISTED) {
      __syncwarp();
      UNROLL for (int first = 0; first < (is_diagonal(I) ? LENGTH : COLUMNS); first += 32) {
        const Position p = fragment.in_warps_first_row(first + lane() + (is_diagonal(I) ? LEFTMOST_DIAGONAL : 0));
        values[I][first + lane()] = hoisted_value(captures, Index<I>{}, AT(p), scale);
      }
      __syncwarp();
      fill<I + 1>(captures, fragment, scale);
    }
  }

  DEVICE float at(int slot, int i) const {
    const float* first = values[slot] + lane() % 4 * 2 - (is_diagonal(slot) ? lane() / 4 + LEFTMOST_DIAGONAL : 0);
    return first[column_of(i) - (is_diagonal(slot) ? row_of(i) : 0)];
  }
};
