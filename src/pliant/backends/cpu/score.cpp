// A `ScoreMod`.
#include "stages.hpp"

extern "C" void score(const Captures& c, Window at, Real scale, const Real* __restrict raw,
                      const Real* __restrict tangents, Real* __restrict scores) {
  evaluate(c, at, scale, raw, tangents, [=](int place, const Real* results) { scores[place] = results[0]; });
}
