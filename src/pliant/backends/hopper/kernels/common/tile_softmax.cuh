// The softmax of the 8-bit kernel.
//
// e4m3 has little range, so a tile's weights are relative to that tile's own peak, and its sums are weighed afterwards,
// in float32. So a long flat tail still counts beside a strong key.
//
// The special function unit would take as long for the exponentials as the tensor cores take for both products. But the
// byte of an e4m3 number is eight times its logarithm, plus a constant, to within the rounding of its three bits. So a
// weight is made by rounding its exponent to an integer, as in Schraudolph's approximation.
#pragma once
#include "softmax.cuh"

// A tile's peak gets e4m3's largest value. There the approximation's error equals its mean, so peaks gain no advantage.
constexpr float PEAK_BYTE = 0x7e, LOG2_OF_PEAK = 8.80735492f;
constexpr float HEADROOM = 16;  // the exponent by which a peak may pass the reference before that moves
constexpr float HALF_STEP = 0x1p-24f;  // the least float16, whose bits are those of the integer 1
constexpr float FINE_STEPS = 1 << 18;  // beyond which a peak would not cancel in a fused multiply-add

// Without a score mod, the exponent's multiply-add scales the int32 products. An integer addition to this number's bits
// makes them floats. It is quicker than a conversion, and the floats still order as integers.
constexpr bool KEEPS_PRODUCTS = IS_INT8 && IS_PLAIN_SCORE;
constexpr float PRODUCT_ZERO = 0x1.8p23f;

// Rounds two multiples of HALF_STEP to integers of 16 bits. A negative one gives 0, and NaN gives e4m3's NaN.
DEVICE u32 pack_steps(float low, float high) {
  u32 pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// The `Scales` of a thread's two rows, and of the tile's keys.
struct TileScales { float2 queries[2], keys; };

// Its `total` is kept with the weighted sums, since the tensor cores add the weights up too.
struct TileSoftmax : Softmax {
  float slopes[2] = {1, 1}, offsets[2] = {};  // from a logit to the true one
  float tile_weights[2] = {}, value_step = 1;  // of the last tile

  DEVICE bool is_coarse(float) const { return false; }

  // Turns int32 products into scores.
  DEVICE void restore(float (&scores)[SCORES], const TileScales& steps) {
    value_step = steps.keys.y;
    UNROLL for (int half = 0; half < 2; ++half)
      slopes[half] = steps.queries[half].x * steps.keys.x, offsets[half] = steps.queries[half].y;
    UNROLL for (int i = 0; i < SCORES; ++i) {
      const int product = __float_as_int(scores[i]);
      scores[i] = KEEPS_PRODUCTS ? __int_as_float(product + __float_as_int(PRODUCT_ZERO))
                                 : product * slopes[half_of(i)] + offsets[half_of(i)];
    }
  }

  DEVICE bool weigh(u32 (&weights)[SCORES / 4], float (&logits)[SCORES], float factor, Bits, bool, float (&shrink)[2]) {
    float peaks[2], true_peaks[2], rates[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      peaks[half] = fmaxf(row_max(KEEPS_PRODUCTS ? largest_product(half, logits) : largest_of(half, logits)), LOWEST);
      const bool is_true = !KEEPS_PRODUCTS || peaks[half] == LOWEST;
      true_peaks[half] = is_true ? peaks[half] : (peaks[half] - PRODUCT_ZERO) * slopes[half] + offsets[half];
      rates[half] = fmaxf(KEEPS_PRODUCTS ? slopes[half] * factor : factor, 0x1p-100f) * (8 * HALF_STEP);
    }
    const bool moved = follow(true_peaks, factor, shrink);
    const float largest = fmaxf(fabsf(peaks[0]) * rates[0], fabsf(peaks[1]) * rates[1]);
    if (__any_sync(WHOLE_WARP, largest > FINE_STEPS * HALF_STEP)) {
      UNROLL for (int i = 0; i < SCORES; ++i) logits[i] -= peaks[half_of(i)];
      fill(peaks, 0);
    }
    // The tensor cores take four adjacent keys from a thread. These are not, so the values are permuted to match.
    UNROLL for (int word = 0; word < SCORES / 4; ++word) {
      const int half = word % 2, first = word / 2 * 8 + 2 * half;
      const auto byte = [&](int i) { return logits[first + i] * rates[half] + (PEAK_BYTE * HALF_STEP - peaks[half] * rates[half]); };
      weights[word] = __byte_perm(pack_steps(byte(0), byte(1)), pack_steps(byte(4), byte(5)), 0x6420);
    }
    return moved;
  }

 private:
  // One instruction takes the maximum of three integers, but of only two floats.
  DEVICE static float largest_product(int half, const float (&logits)[SCORES]) {
    const auto bits = [&](int rank) { return __float_as_int(logits[element_at(half, rank)]); };
    int largest[2] = {bits(0), bits(1)};
    UNROLL for (int pair = 1; pair < SCORES_PER_ROW / 2; ++pair)
      largest[pair % 2] = max(max(largest[pair % 2], bits(2 * pair)), bits(2 * pair + 1));
    return __int_as_float(max(largest[0], largest[1]));
  }

  // Finds the tile's weights, and returns whether the reference had to move for them.
  DEVICE bool follow(const float (&peaks)[2], float factor, float (&shrink)[2]) {
    const float lead = fmaxf(peaks[0] - reference[0], peaks[1] - reference[1]) * factor;
    const bool moves = __any_sync(WHOLE_WARP, lead > (TRACKS_MAX ? 0 : HEADROOM));
    UNROLL for (int half = 0; half < 2; ++half) {
      const float old = reference[half];
      if (moves) reference[half] = fmaxf(old, peaks[half]), shrink[half] = fast::exp2((old - reference[half]) * factor);
      tile_weights[half] = fast::exp2((peaks[half] - reference[half]) * factor - (BIAS + LOG2_OF_PEAK));
    }
    return moves;
  }
};
