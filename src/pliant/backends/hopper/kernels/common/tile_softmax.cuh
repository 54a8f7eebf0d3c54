// The softmax of the 8-bit kernel. e4m3 has little range, so a tile's weights are relative to that tile's own peak, and
// its sums are weighed afterwards, in float32. So a long flat tail still counts beside a strong key.
#pragma once
#include "softmax.cuh"

constexpr float PEAK_EXPONENT = 8;  // of a tile's largest weight; e4m3 ends at 448
constexpr float HEADROOM = 16;      // the exponent by which a peak may pass the reference before that moves

// Its `total` is kept with the weighted sums, since the tensor cores add the weights up too.
struct TileSoftmax : Softmax {
  float slopes[2] = {1, 1}, offsets[2] = {};  // from a logit to the true one
  float tile_weights[2] = {}, value_step = 1;  // of the last tile

  DEVICE bool is_coarse(float) const { return false; }

  // Turns int32 products into scores. Without a score mod, the exponential's own multiply-add does most of that.
  DEVICE void restore(float (&scores)[SCORES], const float2* of_queries, float2 of_keys) {
    const float2 rows[2] = {__ldg(of_queries), __ldg(of_queries + 8)};
    value_step = of_keys.y;
    UNROLL for (int i = 0; i < SCORES; ++i) {
      scores[i] = __float_as_int(scores[i]);
      if (!IS_PLAIN_SCORE) scores[i] = scores[i] * (rows[half_of(i)].x * of_keys.x) + rows[half_of(i)].y;
    }
    UNROLL for (int half = 0; half < 2 * IS_PLAIN_SCORE; ++half)
      slopes[half] = rows[half].x * of_keys.x, offsets[half] = rows[half].y;
  }

  DEVICE bool weigh(u32 (&weights)[SCORES / 4], float (&logits)[SCORES], float factor, Bits, bool, float (&shrink)[2]) {
    float peaks[2], true_peaks[2], rates[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      peaks[half] = fmaxf(row_max(largest_of(half, logits)), LOWEST);
      true_peaks[half] = peaks[half] == LOWEST ? LOWEST : peaks[half] * slope(half) + offset(half);
      rates[half] = fmaxf(slope(half) * factor, 0x1p-126f);
    }
    const bool moved = follow(true_peaks, factor, shrink);
    // A huge peak would not cancel in a fused multiply-add.
    if (__any_sync(WHOLE_WARP, fmaxf(fabsf(peaks[0]) * rates[0], fabsf(peaks[1]) * rates[1]) > FINE_EXPONENT)) {
      UNROLL for (int i = 0; i < SCORES; ++i) logits[i] -= peaks[half_of(i)];
      fill(peaks, 0);
    }
    // The tensor cores take four adjacent keys from a thread. These are not, so the values are permuted to match.
    UNROLL for (int word = 0; word < SCORES / 4; ++word) {
      const int half = word % 2, first = word / 2 * 8 + 2 * half;
      const auto weight = [&](int i) { return fast::exp2(logits[i] * rates[half] + (PEAK_EXPONENT - peaks[half] * rates[half])); };
      weights[word] = pack_e4m3({weight(first), weight(first + 1), weight(first + 4), weight(first + 5)});
    }
    return moved;
  }

 private:
  DEVICE float slope(int half) const { return IS_INT8 && IS_PLAIN_SCORE ? slopes[half] : 1; }
  DEVICE float offset(int half) const { return IS_INT8 && IS_PLAIN_SCORE ? offsets[half] : 0; }

  // Finds the tile's weights, and returns whether the reference had to move for them.
  DEVICE bool follow(const float (&peaks)[2], float factor, float (&shrink)[2]) {
    const float lead = fmaxf(peaks[0] - reference[0], peaks[1] - reference[1]) * factor;
    const bool moves = __any_sync(WHOLE_WARP, lead > (TRACKS_MAX ? 0 : HEADROOM));
    UNROLL for (int half = 0; half < 2; ++half) {
      const float old = reference[half];
      if (moves) reference[half] = fmaxf(old, peaks[half]), shrink[half] = fast::exp2((old - reference[half]) * factor);
      tile_weights[half] = fast::exp2((peaks[half] - reference[half]) * factor - (BIAS + PEAK_EXPONENT));
    }
    return moves;
  }
};
