// The forward-mode pass. With weights P, tangents dS of the scores and dropout's factors F, it sums over the keys:
//
//   tangent of lse = sum(P dS)        tangent of out = sum(F P dS v + F P dv) - out * sum(P dS)
//
// Without a softmax, P dS is dS alone, and nothing is subtracted.
#include "dropout.hpp"
#include "scores.hpp"
#include "sweep.hpp"

struct Job {
  Queue queue;
  Problem problem;
  Tensor out, tangent_out;
  Tensor tangent_query, tangent_key, tangent_value;  // without data where they are zero
  const Real* lse;
  Real *tangent_lse, *partials;
  ScoreMod* tangent_score;  // null where the tangent passes unchanged
};

class TangentAttender {
 public:
  typedef RowSums Sums;

  TangentAttender(const Job& job, Arena& arena)
      : job(job),
        p(job.problem),
        scorer(p, captures_of(job), arena),
        dropper(p, arena),
        keys(p.key, p.width, arena),
        values(p.value, p.value_width, arena),
        tangent_keys(job.tangent_key, p.width, arena),
        tangent_values(job.tangent_value, p.value_width, arena),
        queries(p, p.query, arena),
        tangent_queries(p, job.tangent_query, arena),
        lse(arena.take(p.panel_size, PITCH)),
        raw(arena.take(KEYS, PITCH)),
        modified(job.tangent_score ? arena.take(KEYS, PITCH) : raw) {
    if (arena.memory) fill<Real>(modified.data, KEYS * PITCH, 0);  // for the spare lanes, as the scorer's
  }

  void read(const Panel& panel) {
    queries.read(panel);
    if (job.tangent_query.data) tangent_queries.read(panel);
    for (int i = 0; i < panel.count; ++i) read_lse(lse[i], p, job.lse, panel.q_tiles[i]);
  }

  void add(const Panel& panel, i64, Span tile, PanelSums<Sums> sums) {
    keys.move_to(panel, tile), tangent_keys.move_to(panel, tile);
    values.move_to(panel, tile), tangent_values.move_to(panel, tile);
    for (int i = 0; i < panel.count; ++i) {
      const Span seen = scorer.uncover(panel.q_tiles[i], tile);
      if (seen.count) add_tile(i, panel.q_tiles[i], seen, sums[i]);
    }
  }

  OUTLINED static void write(const Job& job, const QueryTile& q_tile, const Sums& sums, Matrix spare) {
    for (int lane = 0; lane < q_tile.lanes(); ++lane) {
      const Real total = job.tangent_lse[job.problem.row_of(q_tile, lane)] = sums.total[lane];
      if constexpr (!SOFTMAX) continue;
      read_reals(spare[0], job.out.row(q_tile.b, q_tile.head(lane), q_tile.query(lane)), job.out.step, sums.width);
      for (int row = 0; row < sums.width; ++row) sums.weighted[row][lane] -= spare[0][row] * total;
    }
    write_queries(job.tangent_out, q_tile, sums.weighted, sums.width, 1, spare);
  }

 private:
  const Job& job;
  const Problem& p;
  Scorer scorer;
  Dropper dropper;
  KeyRows keys, values, tangent_keys, tangent_values;
  PanelRows queries, tangent_queries;
  const Matrix lse, raw, modified;  // the last two hold the tangents of `q . k` and of the modified scores

  void add_tile(int i, const QueryTile& q_tile, Span tile, const Sums& sums) {
    const int lanes = q_tile.lanes(), rows = tile.count;
    const Matrix weights = scorer.score(q_tile, tile, keys.by_features(tile), queries[i]);
    find_score_tangents(i, q_tile, tile);
    weigh(weights.data, dropper.draw(q_tile, tile), lse[i], sums.total, rows, lanes);
    const auto add_product = [&](KeyRows& of, Matrix amounts) {
      const Product product{of.by_positions(tile), pair_rows(amounts, rows, lanes), sums.weighted, words_in(rows), ADD};
      multiply(product, p.value_width, lanes);
    };
    add_product(values, modified);
    if (job.tangent_value.data) add_product(tangent_values, weights);
  }

  void find_score_tangents(int i, const QueryTile& q_tile, Span tile) {
    const int lanes = q_tile.lanes(), words = words_in(p.width);
    const bool by_query = job.tangent_query.data, by_key = job.tangent_key.data;
    if (by_query) multiply({keys.by_features(tile), tangent_queries[i], raw, words, SET}, tile.count, lanes);
    else fill<Real>(raw.data, tile.count * PITCH, 0);
    if (by_key) multiply({tangent_keys.by_features(tile), queries[i], raw, words, ADD}, tile.count, lanes);
    if (!job.tangent_score) return;
    for_each_window(q_tile, tile, [&](Window at, int lane) {
      job.tangent_score(captures_of(job), at, p.scale, scorer.raw[0] + lane, raw[0] + lane, modified[0] + lane);
    });
  }

  // Replaces a tile's scores by F P, and their tangents by F P dS.
  void weigh(Real* scores, const Real* factors, const Real* lse, Real* total, int keys, int lanes) const {
    const Real unit = p.unit(), tangent_unit = job.tangent_score ? 1 : p.scale;
    Real* const tangents = modified.data;
    for (int lane = 0; lane < lanes; lane += LANES) {
      Reals sum{};
      for (int at = lane; at < keys * PITCH; at += PITCH) {
        const Weight weight(load(scores + at), unit, load(lse + lane));
        const Reals tangent = weight.if_seen(weight.times_slope(load(tangents + at) * tangent_unit));
        const Reals factor = factors ? load(factors + at) : splat<Real>(1);
        store(scores + at, weight.if_seen(weight.value) * factor), store(tangents + at, tangent * factor);
        sum += tangent;
      }
      store(total + lane, load(total + lane) + sum);
    }
  }
};

extern "C" void attend(Job& job) { work<Sweeper<Job, TangentAttender>>(job); }
extern "C" void merge(Job& job) { work<Merger<Job, TangentAttender>>(job); }
