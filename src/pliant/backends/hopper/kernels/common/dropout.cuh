// The dropout pattern, which backends/dropout.py defines for every back end.
#pragma once
#include "fragment.cuh"

struct Dropout {
  const uint2* seeds;  // of each head: a key and a salt
  u32 keep_below;
  float gain;

  // Which of a thread's weights are kept. It takes as long as a softmax, so it is best called while products run.
  DEVICE Bits kept(const Fragment& fragment, int heads) const {
    if (!DROPS) return {~0u, ~0u};
    const uint2 seed = __ldg(seeds + (fragment.b * heads + fragment.h));
    Bits bits{};
    UNROLL for (int corner = 0; corner < SCORES / 4; ++corner) {
      const int first = corner / 2 * 8 + corner % 2;  // of four elements that lie 8 rows and 8 columns apart
      const Position p = fragment.at<false>(first);
      const uint2 words = philox(p.q + seed.y, p.kv, seed.x);
      UNROLL for (int i = first; i < first + 8; i += 2) {
        const bool is_lower = half_of(i), is_right = i - first >= 4;
        const u32 word = (KEYS_ARE_ROWS ? is_right : is_lower) ? words.y : words.x;
        if (__funnelshift_l(word, word, (KEYS_ARE_ROWS ? is_lower : is_right) ? 16 : 0) < keep_below) bits.set(i);
      }
    }
    pin(bits.rows);
    return bits;
  }

 private:
  DEVICE static uint2 philox(u32 left, u32 right, u32 key) {
    UNROLL for (u32 round = 0; round < 7; ++round) {
      u32 high, low;
      asm("{.reg .u64 product; mul.wide.u32 product, %2, 0xD256D193; mov.b64 {%0, %1}, product;}"
          : "=r"(low), "=r"(high) : "r"(left));
      left = high ^ right ^ (key + round * 0x9E3779B9), right = low;
    }
    return {left, right};
  }
};
