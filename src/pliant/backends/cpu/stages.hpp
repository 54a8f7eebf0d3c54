// Runs a mod over a patch. What depends on fewer axes than both is computed first, once a query, key or diagonal, so
// that the loop over the scores is left with arithmetic on neighbouring elements, which the compiler vectorises.
#pragma once
#include "mod_support.hpp"
#include "patch.hpp"
#include "mod.h"  // generated: Captures, Mod, RESULTS, READS_SCORE, READS_GRAD

INLINE int diagonal_index(Patch at, int i, int j) { return i - j + at.keys - 1; }
INLINE int diagonals_in(Patch at) { return at.queries + at.keys - 1; }
INLINE int diagonal_at(Patch at, int d) { return at.q - at.kv - (at.keys - 1) + d; }

// Calls `visit(place, results)` for each position, where `place` counts in a tile. A mask has no `scores` or `grads`.
template <class Visit>
INLINE void evaluate(const Captures& c, Patch at, Real scale, const Real* scores, const Real* grads, Visit visit) {
  Mod mod;
  const auto [b, h, q, kv, queries, keys] = at;
  mod.stage_steady(c, scale, b, h);
  for (int i = 0; i < queries; ++i) mod.stage_query(c, scale, b, h, q + i, i);
  for (int j = 0; j < keys; ++j) mod.stage_key(c, scale, b, h, kv + j, j);
  for (int d = 0; d < diagonals_in(at); ++d) mod.stage_diagonal(c, scale, b, h, diagonal_at(at, d), d);
  for (int i = 0; i < queries; ++i)  // along the keys, as a table mostly lies in memory
    for (int j = 0; j < keys; ++j) mod.stage_gathered(c, scale, b, h, q + i, kv + j, q + i - kv - j, j * PITCH + i);

  for (int j = 0; j < keys; ++j) {
    for (int i = 0; i < queries; ++i) {  // the loop that must vectorise
      const int place = j * PITCH + i;
      Mod::Result results[RESULTS];
      mod.finish(c, READS_SCORE ? scores[place] : 0, READS_GRAD ? grads[place] : 0, i, j,
                 diagonal_index(at, i, j), place, results);
      visit(place, results);
    }
  }
}
