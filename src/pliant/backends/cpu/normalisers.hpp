// From scores to weights: by a softmax or, without SOFTMAX, as they are.
#pragma once
#include "problem.hpp"

// e^(x * unit), where that is up to about 1. A negligible weight becomes 0, as subnormal products are very slow on x86.
struct Exponential {
  static constexpr int TERMS = PAIRED ? 4 : Format<Real>::SERIES_TERMS;  // 4 are a hundredth of a bfloat16 rounding
  const Real rate, negligible;

  explicit Exponential(Real unit) : rate(unit * LOG2E), negligible(-0.75 * Format<Real>::BIAS / rate) {}
  INLINE Reals operator()(Reals x) const { return x < negligible ? Reals{} : Exp2<Reals>::of<TERMS>(x * rate).value(); }
};

// A query tile's running sums over the keys: a total for each lane, and weighted values as `[feature][lane]`.
struct RowSums {
  const int width;
  Real* const total;
  const Matrix weighted;

  static i64 rows_for(const Problem& p) { return 2 + padded(p.value_width); }  // the first is for a softmax's peak

  RowSums(const Problem& p, Real* all, i64 index)
      : width(p.value_width), total(all + (index * rows_for(p) + 1) * PITCH), weighted{total + PITCH, PITCH} {}

  void clear(int lanes) const {
    for (int lane = 0; lane < lanes; lane += LANES) {
      store(total + lane, Reals{});
      for (int row = 0; row < width; ++row) store(weighted[row] + lane, Reals{});
    }
  }

  INLINE void add(const RowSums& other, int lane, Reals share) const {
    store(total + lane, load(total + lane) + share * load(other.total + lane));
    for (int row = 0; row < width; ++row)
      store(weighted[row] + lane, load(weighted[row] + lane) + share * load(other.weighted[row] + lane));
  }

  void absorb(const RowSums& other, int lanes) const {
    for (int lane = 0; lane < lanes; lane += LANES) add(other, lane, splat<Real>(1));
  }
};

// Four rows at a time, so that the loop does not wait for each maximum.
INLINE Reals highest_in(Matrix tile, int rows) {
  const auto of_two = [&](int row) { return max(load(tile[row]), load(tile[row + 1])); };
  Reals highest = splat(-INFINITE);
  for (int row = 0; row < rows; row += 4) highest = max(max(of_two(row), of_two(row + 2)), highest);
  return highest;
}

// The online softmax. Its sums are relative to each lane's greatest score so far.
struct Softmax : RowSums {
  const Exponential exponential;
  Real* const peak;

  Softmax(const Problem& p, Real* all, i64 index)
      : RowSums(p, all, index), exponential(p.unit()), peak(total - PITCH) {}

  void clear(int lanes) const {
    RowSums::clear(lanes);
    for (int lane = 0; lane < lanes; lane += LANES) store(peak + lane, splat(-INFINITE));
  }

  // Makes room for scores up to `highest`, and returns what to subtract from them.
  INLINE Reals raise(int lane, Reals highest) const {
    const Reals old = load(peak + lane), raised = max(highest, old), shift = raised == -INFINITE ? Reals{} : raised;
    store(peak + lane, raised);
    if (any((raised > old) & (old > -INFINITE))) {
      const Reals shrink = exponential(old - shift);
      store(total + lane, load(total + lane) * shrink);
      for (int row = 0; row < width; ++row) store(weighted[row] + lane, load(weighted[row] + lane) * shrink);
    }
    return shift;
  }

  // Replaces a tile's scores by their weights, as words for a sum over the keys. Dropout's gain comes at the end.
  template <bool DROPS> void weigh(Real* scores, const Real* factors, int keys, int lanes) const {
    const Matrix tile{scores, PITCH};
    const int rows = round_up(keys, max(DEPTH_STEP, 4));
    fill(tile[keys], (rows - keys) * PITCH, -INFINITE);
    for (int lane = 0; lane < lanes; lane += LANES) {
      const Reals shift = raise(lane, highest_in(tile.from(0, lane), rows));
      Reals sum{};
      to_words_by_rows(tile.from(0, lane), keys, [&](Reals score, int row) {
        const Reals weight = exponential(score - shift);
        sum += weight;
        if constexpr (DROPS) return load(factors + row * PITCH + lane) == 0 ? Reals{} : weight;
        return weight;
      });
      store(total + lane, load(total + lane) + sum);
    }
  }

  void absorb(const Softmax& other, int lanes) const {
    for (int lane = 0; lane < lanes; lane += LANES) {
      const Reals theirs = load(other.peak + lane);
      add(other, lane, exponential(theirs - raise(lane, theirs)));
    }
  }

  void normalise(int lanes) const {
    for (int lane = 0; lane < lanes; lane += LANES) {
      const Reals sum = load(total + lane), inverse = 1 / sum;
      for (int row = 0; row < width; ++row)
        store(weighted[row] + lane, sum == 0 ? Reals{} : load(weighted[row] + lane) * inverse);
    }
  }
};

// Each score is its own weight, but for `-inf`.
struct Unnormalised : RowSums {
  const Real unit;

  Unnormalised(const Problem& p, Real* all, i64 index) : RowSums(p, all, index), unit(p.unit()) {}

  // As the softmax's. No total carries poison to the output here, so a NaN must outlive dropout.
  template <bool DROPS> void weigh(Real* scores, const Real* factors, int keys, int lanes) const {
    const Matrix tile{scores, PITCH};
    fill(tile[keys], (round_up(keys, DEPTH_STEP) - keys) * PITCH, -INFINITE);
    for (int lane = 0; lane < lanes; lane += LANES) {
      to_words_by_rows(tile.from(0, lane), keys, [&](Reals score, int row) {
        const Reals weight = score == -INFINITE ? Reals{} : score * unit;
        if constexpr (DROPS) return load(factors + row * PITCH + lane) == 0 ? weight * 0 : weight;
        return weight;
      });
    }
  }
};

constexpr Real COARSE_LSE = 1ull << (sizeof(Real) == 4 ? 24 : 53);  // as backends/spec.py explains

// Reads a query tile's lse for `Weight`. Spare lanes, and rows below `-COARSE_LSE`, get `-inf` and so see nothing.
inline void read_lse(Real* to, const Problem& p, const Real* lse, const QueryTile& q_tile) {
  fill(to, QUERIES, -INFINITE);
  for (int lane = 0; lane < q_tile.lanes(); ++lane) {
    const Real found = SOFTMAX ? lse[p.row_of(q_tile, lane)] : 0;
    to[lane] = found < -COARSE_LSE ? -INFINITE : found;
  }
}

// A vector of weights, in a pass that is given lse.
struct Weight {
  Truths is_seen;
  Reals logarithm, value;

  INLINE Weight(Reals score, Real unit, Reals lse) : is_seen((score != -INFINITE) & (lse != -INFINITE)) {
    // The choice keeps the product from being fused. It must round as the peak in `lse` did, or a huge one is left.
    const Reals scaled = if_seen(score * unit);
    logarithm = scaled - lse, value = SOFTMAX ? Exponential(1)(logarithm) : scaled;
  }

  // Times the weight's derivative by its own score, at a fixed lse.
  INLINE Reals times_slope(Reals x) const { return SOFTMAX ? value * x : x; }

  // Exactly 0 where a position is hidden and in spare lanes, whatever NaN lies there.
  INLINE Reals if_seen(Reals x) const { return is_seen ? x : Reals{}; }
};
