// The online softmax of a thread's two rows, in base 2.
//
// Softmax needs a shift that keeps the weights finite, not the true maximum. So each tile first tries the old shift,
// which saves the maximum, its shuffles and the rescaling of the output, and is redone only if its sum is too large.
#pragma once
#include "patch.cuh"

// The maximum that sets a shift gets the weight 2^-BIAS, and later weights may grow until LIMIT. bfloat16 has the range
// to put all that room below 1, so that huge values overflow no sooner than in an ordinary softmax. float16 has not.
constexpr float BIAS = BFLOAT16 ? 40 : 0, UNBIAS = BFLOAT16 ? 1ull << 40 : 1, LIMIT = BFLOAT16 ? 1 : 1 << 14;

struct Softmax {
  // The shift starts finite, so that a row with nothing to see needs no second try.
  float shift[2] = {-3.4028234e38f, -3.4028234e38f};
  float total[2] = {};  // of this thread's columns alone
  float peak[2] = {-infinity(), -infinity()};

  // Gives the weights exp2(logits * factor - shift) that are `kept`, and counts all. Returns whether the shift moved:
  // then, what was summed under the old one must be multiplied by `shrink`.
  DEVICE bool weigh(u32 (&weights)[SCORES / 2], float (&logits)[SCORES], float factor, Bits kept, bool is_first,
                    float (&shrink)[2]) {
    float sum[2];
    bool moves = is_first || TRACKS_MAX;
    if (!moves) {
      exponentiate(weights, logits, factor, kept, sum);
      moves = __any_sync(WHOLE_WARP, fmaxf(sum[0], sum[1]) >= LIMIT);  // a NaN moves no other row's shift
    }
    if (moves) {
      pin(logits);  // or the compiler keeps the first try's products alive, and spills
      if (DROPS) pin(kept.rows);
      UNROLL for (int half = 0; half < 2; ++half) shrink[half] = move_shift(half, logits, factor);
      exponentiate(weights, logits, factor, kept, sum);
    }
    total[0] += sum[0], total[1] += sum[1];
    return moves;
  }

  DEVICE float log_sum(int half, float row_total) const {
    return (shift[half] - BIAS + fast::log2(row_total * UNBIAS)) * LN2;
  }

  // Adds a logit that carries no value to a row's whole `row_total` and to its `lse`. A blind row's total stays 0.
  DEVICE void add_sink(int half, float sink, float& row_total, float& lse) const {
    if (row_total != 0) row_total += fast::exp2(sink * LOG2E - shift[half]);
    const float gap = lse == sink ? 0 : fabsf(lse - sink);
    lse = fmaxf(lse, sink) + fast::log(1 + fast::exp(-gap));
  }

 private:
  DEVICE void exponentiate(u32 (&weights)[SCORES / 2], const float (&logits)[SCORES], float factor, Bits kept,
                           float (&sum)[2]) const {
    UNROLL for (int i = 0; i < SCORES; i += 2) {
      const int half = half_of(i);
      const float left = fast::exp2(logits[i] * factor - shift[half]),
                  right = fast::exp2(logits[i + 1] * factor - shift[half]);
      sum[half] = (i < 4 ? left : sum[half] + left) + right;
      weights[i / 2] = pack(kept[i] ? left : 0, kept[i + 1] ? right : 0);
    }
  }

  DEVICE float move_shift(int half, const float (&logits)[SCORES], float factor) {
    float largest = logits[element_at(half, 0)];
    UNROLL for (int rank = 1; rank < SCORES_PER_ROW; ++rank) largest = fmaxf(largest, logits[element_at(half, rank)]);
    largest = row_max(largest) * factor;
    if (TRACKS_MAX) peak[half] = fmaxf(peak[half], largest);
    const float old_shift = shift[half];
    shift[half] = fmaxf(old_shift, largest + BIAS);
    const float shrink = fast::exp2(old_shift - shift[half]);
    total[half] *= shrink;
    return shrink;
  }
};
