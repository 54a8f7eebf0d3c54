// The pattern that `Dropout` in problem.py defines, a tile at a time.
#pragma once
#include "problem.hpp"

class Dropper {
 public:
  Dropper(const Problem& problem, Arena& arena)
      : p(problem), factors(arena.take(p.seeds ? KEYS + DEPTH_STEP + SIDE : 0, PITCH)) {
    if (arena.memory && p.seeds) fill<Real>(factors.data, (KEYS + DEPTH_STEP + SIDE) * PITCH, 0);
  }

  // What multiplies each weight of a tile: the gain, or 0. Null without dropout.
  const Real* draw(const Strip& strip, Span keys) const {
    if (!p.seeds) return nullptr;
    const int first = keys.first - keys.first % SIDE;
    for (int head = 0; head < strip.heads; ++head) {  // in order, since a square may spill into the next head's lanes
      const Seed seed = p.seeds[strip.b * p.kv_heads * p.group + strip.h + head];
      for (int kv = first; kv < keys.end(); kv += SIDE)
        for (int i = 0; i < strip.queries; i += SIDE)
          draw_square(seed, strip.q + i, kv, factors[kv - first] + head * strip.queries + i);
    }
    return factors[keys.first - first];
  }

 private:
  static constexpr int SIDE = 16, HALF = SIDE / 2, DRAWS = HALF * HALF, ROUNDS = 7;
  static constexpr u32 MULTIPLIER = 0xD256D193, KEY_STEP = 0x9E3779B9;
  static_assert(QUERIES % SIDE == 0 && QUERIES + SIDE <= PITCH);

  const Problem& p;
  const Matrix factors;

  // Each draw serves one place in each quarter of the square. A round at a time, so that no multiply waits for another.
  void draw_square(Seed seed, u32 q, u32 kv, Real* __restrict to) const {
    u32 left[DRAWS], right[DRAWS];
    for (int n = 0; n < DRAWS; ++n) left[n] = q + n % HALF + seed.salt, right[n] = kv + n / HALF;
    for (u32 round = 0, key = seed.key; round < ROUNDS; ++round, key += KEY_STEP) {
#pragma omp simd
      for (int n = 0; n < DRAWS; ++n) {
        const u64 product = u64(left[n]) * MULTIPLIER;
        left[n] = u32(product >> 32) ^ right[n] ^ key, right[n] = product;
      }
    }
    const u32 keep_below = p.keep_below;
    const Real gain = p.gain;
    const auto factor = [=](u32 word) { return word < keep_below ? gain : 0; };
    const auto turned = [](u32 word) { return word << 16 | word >> 16; };
    for (int j = 0; j < HALF; ++j) {
      Real *const near = to + j * PITCH, *const far = near + HALF * PITCH;
#pragma omp simd
      for (int i = 0; i < HALF; ++i) {
        const u32 first = left[j * HALF + i], second = right[j * HALF + i];
        near[i] = factor(first), near[i + HALF] = factor(second);
        far[i] = factor(turned(first)), far[i + HALF] = factor(turned(second));
      }
    }
  }
};
