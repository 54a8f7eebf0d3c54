// How the kernels call the mods, which are compiled apart so that a new mod costs only its own small loops.
#pragma once
#include "config.h"

// The positions of one head in a tile. A tile holds the score of key j and query i at [j * PITCH + i].
struct Patch { int b, h, q, kv, queries, keys; };

struct Captures;

// Writes 0 where a position is visible, and elsewhere what replaces its score: -inf, or NaN for poison.
typedef void MaskMod(const Captures& c, Patch at, Real* veil);
// From `q . k` to the modified score.
typedef void ScoreMod(const Captures& c, Patch at, Real scale, const Real* raw, Real* scores);
// From the gradient of the modified score to that of the scaled one, in place. It also adds to one copy of each trained
// capture's gradient, for which it needs `room` for a tile for each load from one.
typedef void Derivative(const Captures& c, Patch at, Real scale, const Real* raw, Real* grads, Real* room,
                        long long copy);
