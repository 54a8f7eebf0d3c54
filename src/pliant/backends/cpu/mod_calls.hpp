// How the kernels call the mods, which are compiled apart so that a new mod costs only its own small loops.
#pragma once
#include "config.h"
#include "floats.hpp"

// The positions that a mod is asked about at once. A tile holds the score of key j and lane i at [j * PITCH + i].
// The lanes are queries of one head, and the keys a run. Under an index mask they are heads of one query, and any keys.
struct Window {
  int b, h, q, kv, lanes, keys;
  const int* positions;

  INLINE int head(int i) const { return INDEXED ? h + i : h; }
  INLINE int query(int i) const { return INDEXED ? q : q + i; }
  INLINE int key(int j) const { return INDEXED ? positions[j] : kv + j; }
  INLINE int diagonal(int i, int j) const { return query(i) - key(j); }
};

struct Captures;

// Writes 0 where a position is visible, and elsewhere what replaces its score: -inf, or NaN for poison.
typedef void MaskMod(const Captures& c, Window at, Real* veil);
// From `q . k` to the modified score. Or else from that and its tangent to the modified score's tangent.
typedef void ScoreMod(const Captures& c, Window at, Real scale, const Real* raw, const Real* tangents, Real* scores);
// From the gradient of the modified score to that of the scaled one, in place. It also adds to one copy of each trained
// capture's gradient, for which it needs `room` for a tile for each load from one.
typedef void Derivative(const Captures& c, Window at, Real scale, const Real* raw, Real* grads, Real* room,
                        long long copy);
