// Adds a tile's share to the gradient of a capture. What the capture's index depends on decides how much of the sum
// can be done on chip. In the backward pass a thread's rows are keys, and its columns are queries.
#pragma once
#include "masking.cuh"

enum Dependence { ON_NOTHING, ON_KEY, ON_QUERY, ON_DIAGONAL, ON_ANYTHING };

// An element of a capture's gradient, as backends/capture_sums.py describes it.
template <bool IS_FIXED_POINT> struct Total {
  float sum;

  DEVICE void add(float x) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(&sum), "f"(x)); }
};

template <> struct Total<true> {
  u64 peak, sum;

  DEVICE void add(float x) {
    const u64 exponent = atomicMax(&peak, u64(__float_as_uint(fabsf(x)))) >> 23;
    atomicAdd(&sum, u64(__double2ll_rn(x * __longlong_as_double(1023 + FIXED_POINT - exponent << 52))));
  }
};

using CaptureTotal = Total<IS_REPEATABLE>;

// One load of a trained capture. mods.h has its `scatter_offset` and `scatter_amount`, under the tag `Which<I>`.
template <int I> class Scatter {
  const Captures& captures;
  // While whole tiles add to one element, the sum stays here. Atomics on one address from every warp would queue up.
  decltype(scatter_offset(captures, Which<I>{}, 0, 0, 0, 0, 0, 0, 0)) pending_offset = 0;
  float pending = 0;

 public:
  static constexpr bool IS_MATRIX = I == MATRIX_SCATTER;  // then matrix_gradient.cuh does the adding
  CaptureTotal* const gradient;

  DEVICE Scatter(const Captures& captures, CaptureTotal* const* gradients)
      : captures(captures), gradient(gradients[Which<I>::TARGET]) {}

  // `grads` are those of the modified scores, and zero where hidden.
  template <bool CLAMPED>
  DEVICE void add(const Fragment& fragment, const float (&grads)[SCORES], const float (&scores)[SCORES], float scale) {
    const auto amount = [&](int i) {
      const float value = scatter_amount(captures, Which<I>{}, AT(fragment.at<CLAMPED>(i)), scores[i], scale, grads[i]);
      return Which<I>::IS_PLAIN || grads[i] != 0 ? value : 0;
    };
    constexpr int DEPENDENCE = Which<I>::DEPENDENCE;
    if constexpr (DEPENDENCE == ON_NOTHING) add_to_one(offset_at(fragment.at<true>(0)), amount);
    if constexpr (DEPENDENCE == ON_KEY) add_by_key(fragment, amount);
    if constexpr (DEPENDENCE == ON_QUERY) add_by_query(fragment, amount);
    if constexpr (DEPENDENCE == ON_DIAGONAL) add_by_diagonal(fragment, amount);
    if constexpr (DEPENDENCE == ON_ANYTHING && !IS_MATRIX) {
      UNROLL for (int i = 0; i < SCORES; ++i) add_at(offset_at(fragment.at<CLAMPED>(i), scores[i], scale), amount(i));
    }
  }

  DEVICE void flush() {
    pending = warp_sum(pending);
    if (lane() == 0) add_at(pending_offset, pending);
    pending = 0;
  }

  DEVICE auto offset_at(Position p, float score = 0, float scale = 0) const {
    return scatter_offset(captures, Which<I>{}, AT(p), score, scale);
  }

  DEVICE void add_at(i64 offset, float amount) const {
    if (amount != 0) gradient[offset].add(amount);
  }

 private:
  // Atomics on one address queue up, and a bucket may hold many diagonals. Up to two such are summed here first.
  template <class Offset> DEVICE void add_merging(Offset offset, float amount) const {
    u32 left = WHOLE_WARP;
    UNROLL for (int round = 0; round < 2 * HAS_BUCKETS; ++round) {
      const int first = __ffs(left) - 1;
      const bool is_same = offset == __shfl_sync(WHOLE_WARP, offset, first);
      const u32 same = __ballot_sync(WHOLE_WARP, is_same);
      if (!left || __popc(same) < 4) break;
      const float sum = warp_sum(is_same ? amount : 0);
      if (is_same) amount = lane() == first ? sum : 0;
      left &= ~same;
    }
    add_at(offset, amount);
  }

  template <class Offset, class Amount> DEVICE void add_to_one(Offset offset, Amount amount) {
    if (offset != pending_offset) flush(), pending_offset = offset;
    float sums[4] = {};
    UNROLL for (int i = 0; i < SCORES; ++i) sums[i % 4] += amount(i);
    pending += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  template <class Amount> DEVICE void add_by_key(const Fragment& fragment, Amount amount) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      float sum = 0;
      UNROLL for (int rank = 0; rank < SCORES_PER_ROW; ++rank) sum += amount(element_at(half, rank));
      sum = row_sum(sum);
      if (lane() % 4 == 0) add_at(offset_at(fragment.at<true>(8 * half, 0)), sum);
    }
  }

  // Eight lanes share each column. Three times, a lane gives half of its columns to a partner and takes the other half.
  template <class Amount> DEVICE void add_by_query(const Fragment& fragment, Amount amount) const {
    float sums[SCORES_PER_ROW];
    UNROLL for (int rank = 0; rank < SCORES_PER_ROW; ++rank)
      sums[rank] = amount(element_at(0, rank)) + amount(element_at(1, rank));
    UNROLL for (int round = 0; round < 3; ++round) {
      const int distance = 16 >> round, kept = SCORES_PER_ROW / 2 >> round;
      const bool is_upper = lane() & distance;
      UNROLL for (int i = 0; i < kept; ++i) {
        const float mine = is_upper ? sums[kept + i] : sums[i], theirs = is_upper ? sums[i] : sums[kept + i];
        sums[i] = mine + __shfl_xor_sync(WHOLE_WARP, theirs, distance);
      }
    }
    UNROLL for (int i = 0; i < SCORES_PER_ROW / 8; ++i)
      add_at(offset_at(fragment.at<true>(0, column_of(element_at(0, lane() / 4 * (SCORES_PER_ROW / 8) + i)))), sums[i]);
  }

  // The offset of the diagonal that lies `distance` right of the first element of the warp's first lane.
  DEVICE auto diagonal_offset(const Fragment& fragment, int distance) const {
    return offset_at(fragment.in_warps_first_row(distance));
  }

  // Far from the main diagonal, a clamped or bucketed index is the same for the whole tile.
  template <class Amount> DEVICE void add_by_diagonal(const Fragment& fragment, Amount amount) {
    const auto first = diagonal_offset(fragment, -15);
    bool is_same = true;
    UNROLL for (int distance = -15; distance < COLUMNS; distance += 32)
      is_same &= diagonal_offset(fragment, min(distance + lane(), COLUMNS - 1)) == first;
    if (__all_sync(WHOLE_WARP, is_same)) add_to_one(first, amount);
    else add_each_diagonal(fragment, amount);
  }

  // Diagonals go in octets. In each octet a lane holds parts of two diagonals, and three shuffles complete all eight.
  template <class Amount> DEVICE void add_each_diagonal(const Fragment& fragment, Amount amount) const {
    constexpr int OCTETS = COLUMNS / 8;
    const int down = lane() / 4, across = lane() % 4, distance = 2 * across - down;
    const auto lane_at = [&](int rows, int pairs) { return (down + rows) % 8 * 4 + (across + pairs) % 4; };
    const auto own = [&](int octet, int side) {  // the thread's sum at `distance + side + 8 * octet`
      const float upper = 0 <= octet && octet < OCTETS ? amount(4 * octet + side) : 0;
      return upper + (-1 <= octet && octet < OCTETS - 1 ? amount(4 * (octet + 1) + 2 + side) : 0);
    };
    float kept = 0;
    UNROLL for (int octet = -2; octet < OCTETS; ++octet) {
      const float left = distance < 0 ? own(octet + 1, 0) : own(octet, 0);
      const float right = distance + 1 < 0 ? own(octet + 1, 1) : own(octet, 1);
      float sum = left + __shfl_sync(WHOLE_WARP, right, lane_at(1, 0));
      sum += __shfl_sync(WHOLE_WARP, sum, lane_at(2, 1));
      sum += __shfl_sync(WHOLE_WARP, sum, lane_at(4, 2));
      // Four lanes now have each sum. They take turns to keep one, so that one atomic serves four octets.
      const int turn = (octet + 2) % 4;
      if (across == turn) kept = sum;
      if (turn == 3 || octet == OCTETS - 1) {
        add_merging(diagonal_offset(fragment, 8 * (octet - turn + across) + (distance & 7)), kept);
        kept = 0;
      }
    }
  }
};

// All the loads of trained captures.
template <int COUNT> struct Scatters : Scatters<COUNT - 1> {
  Scatter<COUNT - 1> last;

  DEVICE Scatters(const Captures& captures, CaptureTotal* const* gradients)
      : Scatters<COUNT - 1>(captures, gradients), last(captures, gradients) {}
  template <class Action> DEVICE void each(Action action) { Scatters<COUNT - 1>::each(action), action(last); }
};

template <> struct Scatters<0> {
  DEVICE Scatters(const Captures&, CaptureTotal* const*) {}
  template <class Action> DEVICE void each(Action) {}
};
