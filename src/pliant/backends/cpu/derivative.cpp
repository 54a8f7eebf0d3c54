// A `Derivative`. The results are the score's gradient, and then the amount for each load from a trained capture.
#include "stages.hpp"

// One for each trained capture, in memory after `Captures`.
struct Gradient {
  void* copies;
  i64 elements;
};

// Adds a tile of amounts to a gradient, having summed them along whatever their element does not depend on.
struct Scatter {
  const Captures& c;
  const Window at;
  const Real scale, *raw;
  const i64 copy;

  template <class Sum> INLINE Sum* sums(int trained) const {
    const Gradient& gradient = reinterpret_cast<const Gradient*>(&c + 1)[trained];
    return static_cast<Sum*>(gradient.copies) + copy * gradient.elements;
  }

  template <auto offset> INLINE auto element(int i, int j) const {
    return offset(c, at.b, at.head(i), at.query(i), at.key(j), at.diagonal(i, j), scale, raw[j * PITCH + i]);
  }

  template <auto offset, class Sum> INLINE void by_lane(Sum* to, const Real* amounts) const {
    Real totals[QUERIES] = {};
    for (int j = 0; j < at.keys; ++j)
      for (int i = 0; i < at.lanes; ++i) totals[i] += amounts[j * PITCH + i];
    for (int i = 0; i < at.lanes; ++i) to[element<offset>(i, 0)] += totals[i];
  }

  template <auto offset, class Sum> INLINE void by_key(Sum* to, const Real* amounts) const {
    for (int j = 0; j < at.keys; ++j) {
      Real total = 0;
#pragma omp simd reduction(+ : total)
      for (int i = 0; i < at.lanes; ++i) total += amounts[j * PITCH + i];
      to[element<offset>(0, j)] += total;
    }
  }

  template <auto offset, class Sum> INLINE void by_diagonal(Sum* to, const Real* amounts) const {
    Real totals[QUERIES + KEYS] = {};
    for (int j = 0; j < at.keys; ++j)
      for (int i = 0; i < at.lanes; ++i) totals[diagonal_index(at, i, j)] += amounts[j * PITCH + i];
    for (int d = 0; d < diagonals_in(at); ++d)
      to[offset(c, at.b, at.h, 0, 0, diagonal_at(at, d), scale, 0)] += totals[d];
  }

  template <auto offset, class Sum> INLINE void by_position(Sum* to, const Real* amounts) const {
    for (int i = 0; i < at.lanes; ++i)
      for (int j = 0; j < at.keys; ++j) to[element<offset>(i, j)] += amounts[j * PITCH + i];
  }
};

typedef Real Tile[KEYS * PITCH];
#include "scatters.h"  // generated: scatter_all

extern "C" void derivative(const Captures& c, Window at, Real scale, const Real* __restrict raw, Real* __restrict grads,
                           Real* room, i64 copy) {
  Tile* const __restrict amounts = reinterpret_cast<Tile*>(room);
  evaluate(c, at, scale, raw, grads, [&](int place, const Real* results) {
    // A hidden position has no gradient, and the mod's slope there may be anything, NaN too.
    const bool is_hidden = grads[place] == 0;
    grads[place] = is_hidden ? 0 : results[0];
    UNROLLED for (int n = 1; n < RESULTS; ++n) amounts[n - 1][place] = is_hidden ? 0 : results[n];
  });
  scatter_all(Scatter{c, at, scale, raw, copy}, amounts);
}
