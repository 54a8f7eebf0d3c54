// A `MaskMod`. The results are `visible` and `poisoned`.
#include "stages.hpp"

extern "C" void mask(const Captures& c, Window at, Real* __restrict veil) {
  evaluate(c, at, 1, nullptr, nullptr, [=](int place, const Mod::Result* results) {
    veil[place] = results[1] ? not_a_number() : results[0] ? 0 : -infinity();
  });
}
