// The pattern that backends/dropout.py defines, a tile at a time.
#pragma once
#include "problem.hpp"

class Dropper {
 public:
  Dropper(const Problem& problem, Arena& arena)
      : p(problem), factors(arena.take(p.seeds ? KEYS + DEPTH_STEP + SIDE : 0, PITCH)) {
    if (arena.memory && p.seeds) fill<Real>(factors.data, (KEYS + DEPTH_STEP + SIDE) * PITCH, 0);
  }

  // What multiplies each weight of a tile: the gain, or 0. Null without dropout.
  const Real* draw(const QueryTile& q_tile, Span keys) const {
    if (!p.seeds) return nullptr;
    const int first = INDEXED ? keys.first : keys.first - keys.first % SIDE;
    for (int head = 0; head < q_tile.heads; ++head) {  // in order, since a square may spill into the next head's lanes
      const Seed seed = p.seeds[q_tile.b * p.kv_heads * p.group + q_tile.h + head];
      for (int kv = first; kv < keys.end(); kv += SIDE) {
        Real* const to = factors[kv - first] + head * q_tile.queries;
        if constexpr (INDEXED) draw_gathered(seed, q_tile.q, {kv, min(SIDE, keys.end() - kv), keys.gathered}, to);
        else for (int i = 0; i < q_tile.queries; i += SIDE) draw_square(seed, q_tile.q + i, kv, to + i);
      }
    }
    return factors[keys.first - first];
  }

 private:
  static constexpr int SIDE = 16, HALF = SIDE / 2, ROUNDS = 7, CHAINS = 4;
  static constexpr u32 MULTIPLIER = 0xD256D193, KEY_STEP = 0x9E3779B9;
  static_assert(QUERIES % SIDE == 0 && QUERIES + SIDE <= PITCH);

  // While they are mixed, words lie in the low halves of wide lanes, where processors multiply them without a shuffle.
  typedef u64 Wide __attribute__((vector_size(HALF * sizeof(u32))));
  typedef u32 Words __attribute__((vector_size(HALF * sizeof(u32))));

  const Problem& p;
  const Matrix factors;

  static INLINE Wide product_of(Wide words) {
#ifdef __AVX2__  // GCC would multiply all 64 bits
    typedef int Operand __attribute__((vector_size(sizeof(Wide))));
    return Wide(__builtin_ia32_pmuludq256(Operand(words), Operand(Wide{} + MULTIPLIER)));
#else
    return (words & 0xffffffff) * MULTIPLIER;
#endif
  }

  static INLINE Words joined(Wide even, Wide odd) { return Words((even & 0xffffffff) | odd << 32); }

  // Several chains run at once, to hide the multiply's latency.
  static INLINE void mix(Wide (&left)[CHAINS], Wide (&right)[CHAINS], u32 key) {
    UNROLLED for (u32 round = 0; round < ROUNDS; ++round) {
      UNROLLED for (int n = 0; n < CHAINS; ++n) {
        const Wide product = product_of(left[n]);
        left[n] = product >> 32 ^ right[n] ^ (key + round * KEY_STEP), right[n] = product;
      }
    }
  }

  // Up to SIDE keys of one query. They lie anywhere, so each needs a draw of its own.
  void draw_gathered(Seed seed, u32 q, Span keys, Real* to) const {
    Wide left[CHAINS], right[CHAINS];
    UNROLLED for (int n = 0; n < CHAINS; ++n) {
      const auto kv = [&](int i) { return u64(keys.key(min(n + i * CHAINS, keys.count - 1)) & ~HALF); };
      left[n] = Wide{} + ((q & ~HALF) + seed.salt), right[n] = Wide{kv(0), kv(1), kv(2), kv(3)};
    }
    mix(left, right, seed.key);
    for (int j = 0; j < keys.count; ++j) {
      const u32 word = (q & HALF ? right : left)[j % CHAINS][j / CHAINS], turn = keys.key(j) & HALF ? 16 : 0;
      to[j * PITCH] = Real(p.gain) * ((word << turn | word >> turn) < p.keep_below);
    }
  }

  // Each draw serves one place in each quarter of the square. The chains are the even and the odd queries of two keys.
  void draw_square(Seed seed, u32 q, u32 kv, Real* to) const {
    const u32 keep_below = p.keep_below;
    const Real gain = p.gain;
    const auto put = [=](Real* __restrict place, Words words) {
#pragma omp simd
      for (int i = 0; i < HALF; ++i) place[i] = words[i] < keep_below ? gain : 0;
    };
    for (int j = 0; j < HALF; j += CHAINS / 2) {
      Wide left[CHAINS], right[CHAINS];
      UNROLLED for (int n = 0; n < CHAINS; ++n)
        left[n] = Wide{0, 2, 4, 6} + (q + n % 2 + seed.salt), right[n] = Wide{} + (kv + j + n / 2);
      mix(left, right, seed.key);
      UNROLLED for (int n = 0; n < CHAINS; n += 2) {
        const Words first = joined(left[n], left[n + 1]), second = joined(right[n], right[n + 1]);
        Real *const near = to + (j + n / 2) * PITCH, *const far = near + HALF * PITCH;
        put(near, first), put(near + HALF, second);
        put(far, first << 16 | first >> 16), put(far + HALF, second << 16 | second >> 16);
      }
    }
  }
};
