// The online softmax of a thread's two rows, in base 2.
//
// Softmax needs a reference that keeps the weights finite, not the true maximum. So each tile first tries the old one,
// which saves the maximum, its shuffles and the rescaling of the output, and is redone only if its sum is too large.
#pragma once
#include "fragment.cuh"

// The reference gets the weight 2^-BIAS, and later weights may grow until LIMIT. bfloat16 has the range to put all
// that room below 1, so that huge values overflow no sooner than in an ordinary softmax. float16 has not.
constexpr float BIAS = BFLOAT16 ? 40 : 0, UNBIAS = BFLOAT16 ? 1ull << 40 : 1, LIMIT = BFLOAT16 ? 1 : 1 << 14;
// A thread's sum over one tile may hold most of its row's weight once it is this many times the thread's total.
constexpr float DOMINANCE = 8;
// Beyond this exponent, one fused multiply-add would leave too much of the reference uncancelled.
constexpr float FINE_EXPONENT = 4096;
constexpr float LOWEST = -3.4028234e38f;

struct Softmax {
  // A logit that the row has met. It starts finite, so that a hidden one still weighs 0.
  float reference[2] = {LOWEST, LOWEST};
  float total[2] = {};  // the thread's part
  // A reference's weight is exact in 16 bits, and a later peak's is not. This is what rounding has added to such peaks.
  // The output is divided by a total that has it too, or a row that copies one value would miss that value.
  u32 excesses = 0;  // a pair of the 16-bit type, which has bits enough

  // Whether any reference in the warp is too large to be fused, as it is before the first tile.
  DEVICE bool is_coarse(float factor) const {
    return __any_sync(WHOLE_WARP, fmaxf(fabsf(reference[0]), fabsf(reference[1])) * factor > FINE_EXPONENT);
  }

  // Gives the weights exp2((logits - reference) * factor - BIAS) that are `kept`, and counts all. Returns whether the
  // reference moved: then, what was summed under the old one must be multiplied by `shrink`. If coarse, it `must_move`.
  DEVICE bool weigh(u32 (&weights)[SCORES / 2], float (&logits)[SCORES], float factor, Bits kept, bool must_move,
                    float (&shrink)[2]) {
    float sum[2];
    if (!must_move) {
      exponentiate(weights, logits, factor, kept, false, sum);
      if (!__any_sync(WHOLE_WARP, is_large(0, sum[0]) || is_large(1, sum[1]))) {
        total[0] += sum[0], total[1] += sum[1];
        return false;
      }
      if (!DROPS && !__any_sync(WHOLE_WARP, fmaxf(sum[0], sum[1]) >= LIMIT)) {  // a NaN moves no other row
        note_rounding(logits, factor), add_evenly(sum);
        return false;
      }
    }
    pin(logits);  // or the compiler keeps the first try's products alive, and spills
    if (DROPS) pin(kept.rows);
    move(logits, factor, shrink);
    const bool subtracts_first = is_coarse(factor);
    if (subtracts_first) {
      UNROLL for (int i = 0; i < SCORES; ++i) logits[i] -= reference[half_of(i)];
    }
    exponentiate(weights, logits, factor, kept, subtracts_first, sum);
    add_evenly(sum);
    return true;
  }

  DEVICE float excess(int half) const { return unpack(excesses, half); }

  // The reference as a score. It is the row's maximum if TRACKS_MAX.
  DEVICE float score(int half, float factor) const { return __fmul_rn(reference[half], factor * LN2); }

  DEVICE float lse(int half, float factor, float row_total) const {
    return score(half, factor) + fast::log2(row_total * UNBIAS) * LN2;
  }

  // Adds a logit that carries no value to a row's whole `row_total` and to its `lse`. A blind row's total stays 0.
  DEVICE void add_sink(int half, float factor, float sink, float& row_total, float& lse) const {
    if (row_total != 0) row_total += fast::exp2((sink - score(half, factor)) * LOG2E - BIAS);
    const float gap = lse == sink ? 0 : fabsf(lse - sink);
    lse = fmaxf(lse, sink) + fast::log(1 + fast::exp(-gap));
  }

 protected:
  DEVICE bool is_large(int half, float sum) const { return sum > fminf(DOMINANCE * total[half], LIMIT); }

  DEVICE float weight_of(int half, float logit, float factor, bool is_relative = false) const {
    return fast::exp2(logit * factor - (is_relative ? BIAS : reference[half] * factor + BIAS));
  }

  DEVICE void exponentiate(u32 (&weights)[SCORES / 2], const float (&logits)[SCORES], float factor, Bits kept,
                           bool are_relative, float (&sum)[2]) const {
    UNROLL for (int i = 0; i < SCORES; i += 2) {
      const int half = half_of(i);
      const float left = weight_of(half, logits[i], factor, are_relative),
                  right = weight_of(half, logits[i + 1], factor, are_relative);
      sum[half] = (i < 4 ? left : sum[half] + left) + right;
      weights[i / 2] = pack(kept[i] ? left : 0, kept[i + 1] ? right : 0);
    }
  }

  DEVICE static float largest_of(int half, const float (&logits)[SCORES]) {
    float largest[2] = {logits[element_at(half, 0)], logits[element_at(half, 1)]};  // two chains halve the wait
    UNROLL for (int rank = 2; rank < SCORES_PER_ROW; ++rank)
      largest[rank % 2] = fmaxf(largest[rank % 2], logits[element_at(half, rank)]);
    return fmaxf(largest[0], largest[1]);
  }

  // Even parts let each thread tell by itself whether a tile is large beside its row's total.
  DEVICE void add_evenly(const float (&sum)[2]) {
    UNROLL for (int half = 0; half < 2; ++half)
      total[half] = TRACKS_MAX ? total[half] + sum[half] : row_sum(total[half] + sum[half]) / 4;
  }

  DEVICE void note_rounding(const float (&logits)[SCORES], float factor) {
    const float upper = weight_of(0, largest_of(0, logits), factor), lower = weight_of(1, largest_of(1, logits), factor);
    const u32 rounded = pack(upper, lower);
    excesses = pack(excess(0) + (unpack(rounded, 0) - upper), excess(1) + (unpack(rounded, 1) - lower));
  }

  DEVICE void move(const float (&logits)[SCORES], float factor, float (&shrink)[2]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const float old = reference[half];
      reference[half] = fmaxf(old, row_max(largest_of(half, logits)));
      shrink[half] = fast::exp2((old - reference[half]) * factor);
      total[half] *= shrink[half];
    }
    excesses = pack(excess(0) * shrink[0], excess(1) * shrink[1]);
  }
};
