// A `ScoreMod`.
#include "stages.hpp"

extern "C" void score(const Captures& c, Patch at, Real scale, const Real* __restrict raw, Real* __restrict scores) {
  evaluate(c, at, scale, raw, nullptr, [=](int place, const Real* results) { scores[place] = results[0]; });
}
