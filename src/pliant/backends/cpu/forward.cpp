// The forward pass. A task is one band against one part of the keys.
#include "dropout.hpp"
#include "scores.hpp"

struct Job {
  Queue queue;
  Problem problem;
  Tensor out;
  Real *lse, *max_scores;  // the latter may be null
  const Real* sinks;       // null for none
  Real* partials;          // with several parts: the `Softmax` of each strip of each task

  Band band(i64 number) const {
    const i64 slices = problem.batch * problem.kv_heads, slice = number % slices;
    return problem.band(slice / problem.kv_heads, slice % problem.kv_heads, problem.band_in_turn(number / slices));
  }
};

// Four rows at a time, so that the loop does not wait for each maximum.
INLINE Reals highest_in(Matrix tile, int rows) {
  const auto of_two = [&](int row) { return max(load(tile[row]), load(tile[row + 1])); };
  Reals highest = splat(-INFINITE);
  for (int row = 0; row < rows; row += 4) highest = max(max(of_two(row), of_two(row + 2)), highest);
  return highest;
}

// The running softmax of a strip: for each lane the greatest score, and the sums of weights and of weighted values.
struct Softmax {
  const int width;
  const Exponential exponential;
  Real *const peak, *const total;
  const Matrix weighted;

  static i64 rows_for(const Problem& p) { return 2 + padded(p.value_width); }

  Softmax(const Problem& p, Real* all, i64 index)
      : width(p.value_width),
        exponential(p.unit()),
        peak(all + index * rows_for(p) * PITCH),
        total(peak + PITCH),
        weighted{total + PITCH, PITCH} {}

  void clear(int lanes) const {
    for (int lane = 0; lane < lanes; lane += LANES) {
      store(peak + lane, splat(-INFINITE)), store(total + lane, Reals{});
      for (int row = 0; row < width; ++row) store(weighted[row] + lane, Reals{});
    }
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
      const Reals theirs = load(other.peak + lane), share = exponential(theirs - raise(lane, theirs));
      store(total + lane, load(total + lane) + share * load(other.total + lane));
      for (int row = 0; row < width; ++row)
        store(weighted[row] + lane, load(weighted[row] + lane) + share * load(other.weighted[row] + lane));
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

INLINE float logarithm(float x) { return __builtin_logf(x); }
INLINE double logarithm(double x) { return __builtin_log(x); }

// Under a sink far above the peak, the total overflows, and the output is rightly 0.
static void add_sink(double sink, double peak, Real& total, Real& lse) {
  if (sink == -INFINITE) return;
  if (total != 0) total += __builtin_exp(sink - peak);
  lse = max<double>(lse, sink) + __builtin_log1p(__builtin_exp(-__builtin_fabs(lse - sink)));
}

static void write_results(const Job& job, const Strip& strip, const Softmax& softmax, Matrix spare) {
  for (int head = 0, lane = 0; head < strip.heads; ++head) {
    const i64 first = job.problem.statistic_index(strip, head);
    for (i64 index = first; index < first + strip.queries; ++index, ++lane) {
      const Real peak = softmax.peak[lane] * job.problem.unit(), total = softmax.total[lane];
      job.lse[index] = peak + logarithm(total);
      if (job.max_scores) job.max_scores[index] = total == total ? peak : total;
      if (job.sinks) add_sink(job.sinks[strip.h + head], peak, softmax.total[lane], job.lse[index]);
    }
  }
  softmax.normalise(strip.lanes());
  write_strip(job.out, strip, softmax.weighted, softmax.width, job.problem.gain, spare);
}

class Attender {
 public:
  Attender(const Job& job, Arena& arena)
      : job(job),
        p(job.problem),
        scorer(p, captures_of(job), arena),
        dropper(p, arena),
        keys(p.key, p.width, arena),
        values(p.value, p.value_width, arena),
        own_states(arena.take(p.strips_per_band * Softmax::rows_for(p), PITCH)),
        spare(arena.take(QUERIES, pitch_for(p.value_width))) {
    for (int i = 0; i < p.strips_per_band; ++i) query_rows[i] = Rows(arena, QUERIES, p.width);
  }

  void run(i64 task) {
    band = job.band(task / p.parts);
    states = p.parts == 1 ? own_states.data : job.partials;
    first_state = p.parts == 1 ? 0 : task * p.strips_per_band;
    for (int i = 0; i < band.count; ++i) {
      read_strip(query_rows[i], p.query, band.strips[i]);
      queries[i] = query_rows[i].right_by_features();
      softmax(i).clear(band.strips[i].lanes());
    }
    for_each_tile(p, band, task % p.parts, [&](Span tile) { attend(tile, p.next_key(tile.end(), task % p.parts)); });
    for (int i = 0; p.parts == 1 && i < band.count; ++i) write_results(job, band.strips[i], softmax(i), spare);
  }

 private:
  const Job& job;
  const Problem& p;
  Scorer scorer;
  Dropper dropper;
  KeyRows keys, values;
  Rows query_rows[MAX_STRIPS];
  Matrix own_states, spare, queries[MAX_STRIPS];
  Real* states;
  i64 first_state;
  Band band;

  Softmax softmax(int strip) const { return Softmax(p, states, first_state + strip); }

  // Null unless a tile from there is one run of memory.
  const Stored* run_at(const Tensor& tensor, i64 width, i64 kv) const {
    return tensor.row_step == width && kv < p.kv_len ? tensor.row(band.b, band.kv_head, kv) : nullptr;
  }

  void attend(Span tile, i64 next) {
    const Stored *next_keys = run_at(p.key, p.width, next), *next_values = run_at(p.value, p.value_width, next);
    keys.move_to(band, tile), values.move_to(band, tile);
    for (int i = 0; i < band.count; ++i) {
      const Strip& strip = band.strips[i];
      const Span seen = scorer.uncover(strip, tile);
      if (!seen.count) continue;
      const Left seen_values = values.by_positions(seen);
      const Matrix weights = scorer.score(strip, seen, keys.by_features(seen), queries[i], next_keys);
      const Softmax state = softmax(i);
      const Real* const factors = dropper.draw(strip, seen);
      if (factors) state.weigh<true>(weights.data, factors, seen.count, strip.lanes());
      else state.weigh<false>(weights.data, factors, seen.count, strip.lanes());
      const Product product{seen_values, weights, state.weighted, words_in(seen.count), ADD, next_values};
      multiply(product, p.value_width, strip.lanes());
    }
  }
};

// Joins the parts of a band, always in the same order.
class Merger {
 public:
  Merger(const Job& job, Arena& arena) : job(job), spare(arena.take(QUERIES, pitch_for(job.problem.value_width))) {}

  void run(i64 task) const {
    const Problem& p = job.problem;
    const Band band = job.band(task);
    for (int i = 0; i < band.count; ++i) {
      const auto part = [&](i64 number) {
        return Softmax(p, job.partials, (task * p.parts + number) * p.strips_per_band + i);
      };
      for (i64 number = 1; number < p.parts; ++number) part(0).absorb(part(number), band.strips[i].lanes());
      write_results(job, band.strips[i], part(0), spare);
    }
  }

 private:
  const Job& job;
  const Matrix spare;
};

extern "C" void attend(Job& job) { work<Attender>(job); }
extern "C" void merge(Job& job) { work<Merger>(job); }
