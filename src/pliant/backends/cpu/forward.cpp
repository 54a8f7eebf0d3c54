// The forward pass.
#include "dropout.hpp"
#include "scores.hpp"
#include "sweep.hpp"

struct Job {
  Queue queue;
  Problem problem;
  Tensor out;
  Real *lse, *max_scores;  // the latter may be null
  const Real* sinks;       // null for none
  Real* partials;
};

INLINE float logarithm(float x) { return __builtin_logf(x); }
INLINE double logarithm(double x) { return __builtin_log(x); }

// Under a sink far above the peak, the total overflows, and the output is rightly 0.
static void add_sink(double sink, double peak, Real& total, Real& lse) {
  if (sink == -INFINITE) return;
  if (total != 0) total += __builtin_exp(sink - peak);
  lse = max<double>(lse, sink) + __builtin_log1p(__builtin_exp(-__builtin_fabs(lse - sink)));
}

// Writes the rows' statistics, and divides their sums by their totals.
INLINE void normalise(const Job& job, const QueryTile& q_tile, const Softmax& softmax) {
  for (int lane = 0; lane < q_tile.lanes(); ++lane) {
    const i64 row = job.problem.row_of(q_tile, lane);
    const Real peak = softmax.peak[lane] * job.problem.unit(), total = softmax.total[lane];
    job.lse[row] = peak + logarithm(total);
    if (job.max_scores) job.max_scores[row] = total == total ? peak : total;
    if (job.sinks) add_sink(job.sinks[q_tile.head(lane)], peak, softmax.total[lane], job.lse[row]);
  }
  softmax.normalise(q_tile.lanes());
}

// Nobody reads this lse, but a result is never left as whatever its memory held.
INLINE void normalise(const Job& job, const QueryTile& q_tile, const Unnormalised&) {
  for (int lane = 0; lane < q_tile.lanes(); ++lane) job.lse[job.problem.row_of(q_tile, lane)] = 0;
}

template <bool> struct NormaliserFor { typedef Softmax Type; };
template <> struct NormaliserFor<false> { typedef Unnormalised Type; };

class Attender {
 public:
  typedef NormaliserFor<SOFTMAX>::Type Sums;

  Attender(const Job& job, Arena& arena)
      : p(job.problem),
        scorer(p, captures_of(job), arena),
        dropper(p, arena),
        keys(p.key, p.width, arena),
        values(p.value, p.value_width, arena),
        queries(p, p.query, arena) {}

  void read(const Panel& panel) { queries.read(panel); }

  void add(const Panel& panel, i64 part, Span tile, PanelSums<Sums> all_sums) {
    const i64 next = INDEXED ? p.kv_len : p.next_key(tile.end(), part);
    const Stored* const next_keys = run_at(p.key, p.width, panel, next);
    const Stored* const next_values = run_at(p.value, p.value_width, panel, next);
    keys.move_to(panel, tile), values.move_to(panel, tile);
    for (int i = 0; i < panel.count; ++i) {
      const QueryTile& q_tile = panel.q_tiles[i];
      const Span seen = scorer.uncover(q_tile, tile);
      if (!seen.count) continue;
      const Left seen_values = values.by_positions(seen);
      const Matrix weights = scorer.score(q_tile, seen, keys.by_features(seen), queries[i], next_keys);
      const Sums sums = all_sums[i];
      const Real* const factors = dropper.draw(q_tile, seen);
      if (factors) sums.weigh<true>(weights.data, factors, seen.count, q_tile.lanes());
      else sums.weigh<false>(weights.data, factors, seen.count, q_tile.lanes());
      const Product product{seen_values, weights, sums.weighted, words_in(seen.count), ADD, next_values};
      multiply(product, p.value_width, q_tile.lanes());
    }
  }

  OUTLINED static void write(const Job& job, const QueryTile& q_tile, const Sums& sums, Matrix spare) {
    normalise(job, q_tile, sums);
    write_queries(job.out, q_tile, sums.weighted, sums.width, job.problem.gain, spare);
  }

 private:
  const Problem& p;
  Scorer scorer;
  Dropper dropper;
  KeyRows keys, values;
  PanelRows queries;

  // Null unless a tile from there is one run of memory.
  const Stored* run_at(const Tensor& tensor, i64 width, const Panel& panel, i64 kv) const {
    return tensor.row_step == width && kv < p.kv_len ? tensor.row(panel.b, panel.kv_head, kv) : nullptr;
  }
};

extern "C" void attend(Job& job) { work<Sweeper<Job, Attender>>(job); }
extern "C" void merge(Job& job) { work<Merger<Job, Attender>>(job); }
