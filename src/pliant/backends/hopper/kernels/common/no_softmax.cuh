// Without a SOFTMAX, a logit is its own weight, and there is nothing to keep for a row.
#pragma once
#include "fragment.cuh"

// A score mod may hide a position, as it does under a softmax.
DEVICE bool is_shown(float logit) { return !SCORE_CAN_HIDE || logit != -infinity(); }

// It stands in for softmax.cuh's `Softmax`.
struct NoSoftmax {
  DEVICE bool is_coarse(float) const { return false; }

  DEVICE bool weigh(u32 (&weights)[SCORES / 2], float (&logits)[SCORES], float, Bits kept, bool, float (&)[2]) {
    const auto weight = [&](int i) { return kept[i] && is_shown(logits[i]) ? logits[i] : 0; };
    UNROLL for (int i = 0; i < SCORES; i += 2) weights[i / 2] = pack(weight(i), weight(i + 1));
    return false;
  }
};
