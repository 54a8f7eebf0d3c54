// The arithmetic of a backward pass, between its first two products and the rest.
#pragma once
#include "dropout.cuh"
#include "no_softmax.cuh"
#include "staged.cuh"

// A thread's part of one tile, on its way from S and dP to the weights P and the gradients of the raw scores, dS.
struct Derivative {
  float scores[SCORES];
  float grads[SCORES];  // at first dP, on top of its query's `minus_delta`; at last, of the modified scores
  u32 weights[SCORES / 2], grad_scores[SCORES / 2];

  // `queries.log_sum(i)` and `queries.minus_delta(i)` are the statistics of element i's query. Under a softmax, they
  // have dropout's `gain` in them.
  template <bool HIDES, bool CLAMPED, class Queries>
  DEVICE void find(const Captures& captures, const Fragment& fragment, const Visibility& visibility, Bits kept,
                   const StagedTile& staged, const Queries& queries, float scale, float gain) {
    const float factor = exponent_factor(captures, scale);
    const auto unless_hidden = [&](int i, float x) { return HIDES ? visibility.apply(i, x, 0) : x; };
    UNROLL for (int pair = 0; pair < SCORES / 2; ++pair) {
      float weight[2], grad_raw[2];
      UNROLL for (int side = 0; side < 2; ++side) {
        const int i = 2 * pair + side;
        const Position p = fragment.at<CLAMPED>(i);
        const StagedValues shared = staged.at(i);
        const float modified = logit(captures, AT(p), scores[i], scale, shared.values);
        if (SOFTMAX) {
          weight[side] = unless_hidden(i, fast::exp2(modified * factor - queries.log_sum(i)));
          const float if_dropped = DROPS ? queries.minus_delta(i) : 0;
          grads[i] = weight[side] * (kept[i] ? grads[i] : if_dropped);
        } else {
          const auto counted = [&](float x) { return unless_hidden(i, is_shown(modified) ? DROPS ? x * gain : x : 0); };
          weight[side] = counted(modified), grads[i] = kept[i] ? counted(grads[i]) : 0;
        }
        if (!kept[i]) weight[side] = 0;
        grad_raw[side] = grad_score(captures, AT(p), scores[i], scale, shared.values, grads[i]);
        if (HAS_SLOPE) grad_raw[side] = unless_hidden(i, grad_raw[side]);  // there, a slope may be anything
      }
      weights[pair] = pack(weight[0], weight[1]), grad_scores[pair] = pack(grad_raw[0], grad_raw[1]);
    }
  }
};
