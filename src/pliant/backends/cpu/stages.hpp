// Runs a mod over a window. What depends on fewer axes than both is computed first, once a lane, key or diagonal, so
// that the loop over the scores is left with arithmetic on neighbouring elements, which the compiler vectorises.
#pragma once
#include "mod_support.hpp"
#include "mod_calls.hpp"
#include "mod.h"  // generated: Captures, Mod, RESULTS, READS_SCORE, READS_GRAD

INLINE int diagonal_index(Window at, int i, int j) { return i - j + at.keys - 1; }
INLINE int diagonals_in(Window at) { return INDEXED ? 0 : at.lanes + at.keys - 1; }
INLINE int diagonal_at(Window at, int d) { return at.q - at.kv - (at.keys - 1) + d; }

// Calls `visit(place, results)` for each position, where `place` counts in a tile. A mask has no `scores` or `grads`.
template <class Visit>
INLINE void evaluate(const Captures& c, Window at, Real scale, const Real* scores, const Real* grads, Visit visit) {
  Mod mod;
  const int b = at.b, h = at.h, q = at.q, lanes = at.lanes, keys = at.keys;
  mod.stage_steady(c, scale, b, h, q);
  for (int i = 0; i < lanes; ++i) mod.stage_lane(c, scale, b, at.head(i), at.query(i), i);
  for (int j = 0; j < keys; ++j) mod.stage_key(c, scale, b, h, q, at.key(j), at.diagonal(0, j), j);
  for (int d = 0; d < diagonals_in(at); ++d) mod.stage_diagonal(c, scale, b, h, diagonal_at(at, d), d);
  for (int i = 0; i < lanes; ++i)  // along the keys, as a table mostly lies in memory
    for (int j = 0; j < keys; ++j)
      mod.stage_gathered(c, scale, b, at.head(i), at.query(i), at.key(j), at.diagonal(i, j), j * PITCH + i);

  for (int j = 0; j < keys; ++j) {
    for (int i = 0; i < lanes; ++i) {  // the loop that must vectorise
      const int place = j * PITCH + i;
      Mod::Result results[RESULTS];
      mod.finish(c, READS_SCORE ? scores[place] : 0, READS_GRAD ? grads[place] : 0, i, j,
                 diagonal_index(at, i, j), place, results);
      visit(place, results);
    }
  }
}
