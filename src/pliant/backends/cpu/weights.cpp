// The pass that gives the weights: for each pair, summed for each key, or summed for each entry of an index mask.
//
// A task is one hand of the panels of `head_span` key heads, against one part of the keys. No two tasks add to one
// element: each hand has its own copy of the keys' sums, and all the heads of a query's entries are in one task.
#include "normalisers.hpp"
#include "scores.hpp"

enum Per { PAIR, KEY, ENTRY };

struct Job {
  Queue queue;
  Problem problem;
  const Real* lse;
  Real* weights;  // contiguous zeros
  i64 per, hands, run, head_span;
};

INLINE Real sum_of(const Real* numbers, int count) {
  Real sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < count; ++i) sum += numbers[i];
  return sum;
}

// The caller's lse may lie so far below a score that the weight overflows.
static void weigh(Real* scores, Real unit, const Real* lse, int keys, int lanes) {
  constexpr Real OVERFLOWS = Format<Real>::BIAS * LN2;
  for (int lane = 0; lane < lanes; lane += LANES) {
    for (int at = lane; at < keys * PITCH; at += PITCH) {
      const Weight weight(load(scores + at), unit, load(lse + lane));
      store(scores + at, weight.if_seen(weight.logarithm > OVERFLOWS ? splat(INFINITE) : weight.value));
    }
  }
}

class Weigher {
 public:
  Weigher(const Job& job, Arena& arena)
      : job(job),
        p(job.problem),
        scorer(p, captures_of(job), arena),
        keys(p.key, p.width, arena),
        queries(p, p.query, arena),
        lse(arena.take(p.panel_size, PITCH)),
        turned(arena.take(QUERIES, pitch_for(KEYS))) {}

  void run(i64 task) {
    const i64 first = task / p.parts / job.hands * job.head_span;
    part = task % p.parts, hand = task / p.parts % job.hands;
    for (i64 slice = first; slice < first + job.head_span; ++slice) {
      const int b = slice / p.kv_heads, head = slice % p.kv_heads;
      p.for_each_panel(hand, job.hands, job.run, [&](i64 index) { add_panel(p.panel(b, head, index)); });
    }
  }

 private:
  const Job& job;
  const Problem& p;
  Scorer scorer;
  KeyRows keys;
  PanelRows queries;
  const Matrix lse, turned;
  i64 hand, part;

  void add_panel(const Panel& panel) {
    queries.read(panel);
    for (int i = 0; i < panel.count; ++i) read_lse(lse[i], p, job.lse, panel.q_tiles[i]);
    for_each_tile(p, panel, part, [&](Span tile) { add_tiles(panel, tile); });
  }

  void add_tiles(const Panel& panel, Span tile) {
    keys.move_to(panel, tile);
    for (int i = 0; i < panel.count; ++i) {
      const QueryTile& q_tile = panel.q_tiles[i];
      const Span seen = scorer.uncover(q_tile, tile);
      if (!seen.count) continue;
      const Matrix weights = scorer.score(q_tile, seen, keys.by_features(seen), queries[i]);
      weigh(weights.data, p.unit(), lse[i], seen.count, q_tile.lanes());
      if (job.per == PAIR) write_pairs(q_tile, seen, weights);
      else if (job.per == KEY) add_to_keys(q_tile, seen, weights);
      else if constexpr (INDEXED) add_to_entries(q_tile, seen, weights);
    }
  }

  // Into `[B, Hq, Lq, Lkv]`.
  void write_pairs(const QueryTile& q_tile, Span tile, Matrix weights) const {
    transpose(weights, tile.count, q_tile.lanes(), turned);
    for (int lane = 0; lane < q_tile.lanes(); ++lane) {
      Real* const row = job.weights + p.row_of(q_tile, lane) * p.kv_len;
      for (int j = 0; j < tile.count; ++j) row[tile.key(j)] = turned[lane][j];
    }
  }

  // Into `[B, Hq, hands, Lkv]`.
  void add_to_keys(const QueryTile& q_tile, Span tile, Matrix weights) const {
    for (int head = 0; head < q_tile.heads; ++head) {
      const i64 slice = q_tile.b * p.kv_heads * p.group + q_tile.h + head;
      Real* const sums = job.weights + (slice * job.hands + hand) * p.kv_len;
      for (int j = 0; j < tile.count; ++j)
        sums[tile.key(j)] += sum_of(weights[j] + head * q_tile.queries, q_tile.queries);
    }
  }

  // Into `[B, lists, Lq, count]`.
  void add_to_entries(const QueryTile& q_tile, Span tile, Matrix weights) const {
    const i64 list = (q_tile.b * p.kv_heads * p.group + q_tile.h) / p.entries.heads_per_list;
    Real* const sums = job.weights + (list * p.q_len + q_tile.q) * p.entries.count;
    for (int j = 0; j < tile.count; ++j)
      sums[tile.gathered->entries[tile.first + j]] += sum_of(weights[j], q_tile.lanes());
  }
};

extern "C" void find_weights(Job& job) { work<Weigher>(job); }
