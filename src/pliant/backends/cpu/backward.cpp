// The backward pass, with no atomics and a fixed order of every sum.
//
// Chunks of queries are dealt into `rounds` hands, as chunks of keys are into parts. In round r, hand i meets part
// i + r. So no two threads ever add to one gradient, and one long head keeps them all busy with no copy for each.
// The chunks have one size on both sides, so that a mask along the diagonal gives every hand the same work in a round.
// Where the queries are too few for that, the parts are split further, and each split has a copy of their gradient.
//
// Under an index mask, parts would leave each query a few keys a round. So there is one round and one part, and each
// hand has a copy of the keys' gradients instead.
#include "dropout.hpp"
#include "normalisers.hpp"
#include "scores.hpp"

struct Job {
  Queue queue;
  i64 round;
  Problem problem;
  Tensor out, grad_out, grad_query, grad_key, grad_value;
  const Real *lse, *grad_lse;                // the latter may be null
  Real *query_sums, *key_sums, *value_sums;  // with several hands or parts: what outlasts a task
  Derivative* derivative;                    // null where the gradient passes unchanged
  i64 scatters, rounds, hands, shares_keys, batch_span, head_span;

  i64 splits() const { return problem.parts / rounds; }
  i64 key_copies() const { return INDEXED ? hands : 1; }

  Matrix sums_of(i64 slice, i64 q_tile, i64 split) const {
    const i64 place = (slice * problem.q_tiles + q_tile) * splits() + split;
    return Matrix{query_sums, PITCH}.from(place * padded(problem.width));
  }
};

// What a query tile brings to each of its tiles. It is read when the first of them turns out to be visible.
struct Queries {
  Rows query, grad_out;
  Matrix statistics, own_sums;
  bool is_read;
  Matrix query_by_features, query_by_positions, grad_by_features, grad_by_positions, sums;

  Queries() = default;
  Queries(const Problem& p, Arena& arena)
      : query(arena, QUERIES, p.width),
        grad_out(arena, QUERIES, p.value_width),
        statistics(arena.take(2, PITCH)),
        own_sums(arena.take(padded(p.width), PITCH)) {}

  Real* lse() const { return statistics[0]; }
  Real* delta() const { return statistics[1]; }  // the mean gradient of a row's weights, less that of its lse

  void read(const Job& job, const QueryTile& q_tile, Matrix spare) {
    read_queries(query, job.problem.query, q_tile);
    read_queries(grad_out, job.grad_out, q_tile);
    query_by_positions = query.right_by_positions(), query_by_features = query.right_by_features();
    grad_by_positions = grad_out.right_by_positions(), grad_by_features = grad_out.right_by_features();
    read_lse(lse(), job.problem, job.lse, q_tile), fill<Real>(delta(), QUERIES, 0);
    for (int lane = 0; SOFTMAX && lane < q_tile.lanes(); ++lane) {
      delta()[lane] = out_times_grad(job, q_tile.b, q_tile.head(lane), q_tile.query(lane), spare);
      if (job.grad_lse) delta()[lane] -= job.grad_lse[job.problem.row_of(q_tile, lane)];
    }
    is_read = true;
  }

  static Real out_times_grad(const Job& job, int b, int h, int q, Matrix spare) {
    const int width = job.problem.value_width, whole = width - width % LANES;
    read_reals(spare[0], job.out.row(b, h, q), job.out.step, width);
    read_reals(spare[1], job.grad_out.row(b, h, q), job.grad_out.step, width);
    Reals sums{};
    for (int i = 0; i < whole; i += LANES) sums += load(spare[0] + i) * load(spare[1] + i);
    Real sum = sum_of_lanes(sums);
    for (int i = whole; i < width; ++i) sum += spare[0][i] * spare[1][i];
    return sum;
  }
};

// Replaces a tile's scores by their weights, and the gradients of the weights by those of the scores.
template <bool DROPS>
static void weigh(Real* scores, Real unit, Real* grads, const Real* factors, const Queries& queries, int keys,
                  int lanes) {
  for (int lane = 0; lane < round_up(lanes, DEPTH_STEP); lane += LANES) {
    const Reals lse = load(queries.lse() + lane), delta = load(queries.delta() + lane);
    for (int at = lane; at < keys * PITCH; at += PITCH) {
      const Weight weight(load(scores + at), unit, lse);
      const auto dropped = [&](Reals x) { return DROPS ? x * load(factors + at) : x; };
      store(scores + at, weight.if_seen(dropped(weight.value)));
      store(grads + at, weight.if_seen(weight.times_slope(dropped(load(grads + at)) - delta)));
    }
  }
}

// The gradient of one head's keys or values, as it grows.
struct KeySums {
  const Tensor& gradient;
  const int width;
  Real* const shared;
  Matrix own, gathered, sums;

  KeySums(const Problem& p, const Tensor& gradient, int width, Real* shared, Arena& arena)
      : gradient(gradient),
        width(width),
        shared(shared),
        own(arena.take(shared ? 0 : p.kv_len, padded(width))),
        gathered(arena.take(INDEXED ? KEYS : 0, pitch_for(width))) {}

  void move_to(const Problem& p, i64 slice) { sums = shared ? Matrix{shared, own.pitch}.from(slice * p.kv_len) : own; }
  void clear(Span keys) const { fill<Real>(sums[keys.first], keys.count * sums.pitch, 0); }

  void add(Span keys, Left amounts, Matrix rows, int lanes) const {
    const Matrix to = INDEXED ? gathered : sums.from(keys.first);
    multiply({amounts, rows, to, words_in(lanes), INDEXED ? SET : ADD}, keys.count, width);
    for (int j = 0; INDEXED && j < keys.count; ++j) {
      Real* const sum = sums[keys.key(j)];
      for (int i = 0; i < width; i += LANES) store(sum + i, load(sum + i) + load(to[j] + i));
    }
  }

  void write(int b, int h, Span keys, Real factor) const {
    for (int kv = keys.first; kv < keys.end(); ++kv)
      write_reals(gradient.row(b, h, kv), gradient.step, sums[kv], width, factor);
  }
};

class Differentiator {
 public:
  Differentiator(const Job& job, Arena& arena)
      : job(job),
        p(job.problem),
        scorer(p, captures_of(job), arena),
        dropper(p, arena),
        keys(p.key, p.width, arena),
        values(p.value, p.value_width, arena),
        grads(arena.take(KEYS, PITCH)),
        spare(arena.take(QUERIES, pitch_for(max(p.width, p.value_width)))),
        key_sums(p, job.grad_key, p.width, job.key_sums, arena),
        value_sums(p, job.grad_value, p.value_width, job.value_sums, arena),
        amounts(arena.take(job.scatters * KEYS, PITCH).data) {
    for (int i = 0; i < p.panel_size; ++i) q_tiles[i] = Queries(p, arena);
  }

  // With trained captures there are fewer tasks than pieces, and each task has its own copy of their gradients.
  void run(i64 task) {
    const i64 across = p.kv_heads / job.head_span, per_unit = job.hands * job.splits();
    copy = task;
    for (i64 piece = task; piece < p.batch / job.batch_span * across * per_unit; piece += job.queue.tasks) {
      const i64 unit = piece / per_unit, b = unit / across * job.batch_span, head = unit % across * job.head_span;
      hand = piece % job.hands, split = piece % per_unit / job.hands;
      part = (hand + job.round) % job.rounds * job.splits() + split;
      for (i64 i = 0; i < job.head_span; ++i)
        for (i64 j = 0; j < job.batch_span; ++j) add_head(b + j, head + i);
    }
  }

 private:
  const Job& job;
  const Problem& p;
  Scorer scorer;
  Dropper dropper;
  KeyRows keys, values;
  Matrix grads, spare;
  KeySums key_sums, value_sums;
  Real* amounts;
  Queries q_tiles[MAX_PANEL];
  i64 copy, hand, split, part;

  bool is_first_round() const { return job.round == 0; }
  bool is_last_round() const { return job.round == job.rounds - 1; }

  template <class Visit> void for_each_chunk(Visit visit) const {
    for (i64 kv = part * p.chunk_size(); kv < p.kv_len; kv += p.parts * p.chunk_size())
      visit(Span{int(kv), int(min(p.chunk_size(), p.kv_len - kv))});
  }

  void add_head(int b, int head) {
    const i64 key_b = job.shares_keys ? 0 : b;
    const i64 slice = (key_b * p.kv_heads + head) * job.key_copies() + hand % job.key_copies();
    key_sums.move_to(p, slice), value_sums.move_to(p, slice);
    if (is_first_round() && b == key_b) for_each_chunk([&](Span at) { key_sums.clear(at), value_sums.clear(at); });
    const i64 run = KEYS / QUERIES * p.tiles_abreast();  // the panels in a chunk
    p.for_each_panel(hand, job.hands, run, [&](i64 index) { add_panel(p.panel(b, head, index), index); });
    if (is_last_round() && job.key_copies() == 1 && (!job.shares_keys || b == p.batch - 1))
      for_each_chunk([&](Span at) { key_sums.write(key_b, head, at, p.scale), value_sums.write(key_b, head, at, 1); });
  }

  void add_panel(const Panel& panel, i64 index) {
    const i64 slice = panel.b * p.kv_heads + panel.kv_head;
    for (int i = 0; i < panel.count; ++i) {
      Queries& queries = q_tiles[i];
      queries.is_read = false;
      queries.sums = job.query_sums ? job.sums_of(slice, index * p.panel_size + i, split) : queries.own_sums;
      if (is_first_round()) fill<Real>(queries.sums.data, p.width * PITCH, 0);
    }
    for_each_tile(p, panel, part, [&](Span tile) { add_tiles(panel, tile); });
    for (int i = 0; is_last_round() && job.splits() == 1 && i < panel.count; ++i)
      write_queries(job.grad_query, panel.q_tiles[i], q_tiles[i].sums, p.width, p.scale, spare);
  }

  void add_tiles(const Panel& panel, Span tile) {
    keys.move_to(panel, tile), values.move_to(panel, tile);
    for (int i = 0; i < panel.count; ++i) {
      const Span seen = scorer.uncover(panel.q_tiles[i], tile);
      if (!seen.count) continue;
      if (!q_tiles[i].is_read) q_tiles[i].read(job, panel.q_tiles[i], spare);
      add_tile(panel.q_tiles[i], q_tiles[i], seen);
    }
  }

  void add_tile(const QueryTile& q_tile, const Queries& queries, Span tile) {
    const int lanes = q_tile.lanes(), rows = tile.count;
    const Left key_columns = keys.by_positions(tile);
    const Matrix weights = scorer.score(q_tile, tile, keys.by_features(tile), queries.query_by_features);
    multiply({values.by_features(tile), queries.grad_by_features, grads, words_in(p.value_width), SET}, rows, lanes);
    const Real* const factors = dropper.draw(q_tile, tile);
    (factors ? weigh<true> : weigh<false>)(weights.data, p.unit(), grads.data, factors, queries, rows, lanes);
    if (job.derivative) {
      for_each_window(q_tile, tile, [&](Window at, int lane) {
        job.derivative(captures_of(job), at, p.scale, scorer.raw[0] + lane, grads[0] + lane, amounts, copy);
      });
    }
    value_sums.add(tile, pair_lanes(weights, rows, lanes, weights), queries.grad_by_positions, lanes);
    key_sums.add(tile, pair_lanes(grads, rows, lanes, weights), queries.query_by_positions, lanes);
    multiply({key_columns, pair_rows(grads, rows, lanes), queries.sums, words_in(rows), ADD}, p.width, lanes);
  }
};

// Adds up the splits' gradients of one query tile.
class Merger {
 public:
  Merger(const Job& job, Arena& arena) : job(job), spare(arena.take(QUERIES, pitch_for(job.problem.width))) {}

  void run(i64 task) const {
    const Problem& p = job.problem;
    const i64 slice = task / p.q_tiles, index = task % p.q_tiles;
    const Matrix total = job.sums_of(slice, index, 0);
    for (i64 split = 1; split < job.splits(); ++split) {
      const Real* const sums = job.sums_of(slice, index, split).data;
      for (i64 i = 0; i < p.width * PITCH; i += LANES) store(total.data + i, load(total.data + i) + load(sums + i));
    }
    const QueryTile q_tile = p.q_tile(slice / p.kv_heads, slice % p.kv_heads, index);
    write_queries(job.grad_query, q_tile, total, p.width, p.scale, spare);
  }

 private:
  const Job& job;
  const Matrix spare;
};

extern "C" void differentiate(Job& job) { work<Differentiator>(job); }
extern "C" void merge(Job& job) { work<Merger>(job); }
