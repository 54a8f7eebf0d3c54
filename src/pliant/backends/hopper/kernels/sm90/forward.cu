// Block-sparse attention, forward. A persistent block has a scheduler thread, a loader thread, and a consumer warpgroup
// for each 64 queries of a tile. The consumers' pipeline runs straight through the boundary between two work items, so
// short rows do not drain it. Under a fine mask a block has one consumer warpgroup, which so has a list of its own, and
// several BLOCKS share a multiprocessor.
//
// If the call IS_LATENT, the values are the keys' first columns, and are too wide for one warpgroup's registers. A tile
// then has 64 heads of one token. One warpgroup finds its weights, and each of two sums V_WIDTH columns of the values.
#include "config.h"  // generated: sizes and policies
#include "forward_loader.cuh"
#include "forward_results.cuh"

DEVICE Step receive_step(Shared& shared, u32 n) {
  shared.keys.receive(n);
  if (GATHERS) fence_async();
  return shared.steps[n % STAGES];
}

DEVICE void shrink_sums(WeightedSums& sums, const float (&shrink)[2]) {
  UNROLL for (int i = 0; i < sizeof(sums.out) / sizeof(float); ++i) sums.out[i] *= shrink[half_of(i)];
}

// Adds a warpgroup's half of tile n's latent values to its sums, with no overlap: shared memory has room for just two
// tiles, and were one kept through the next one's scores, none could be loading.
DEVICE void sum_latent_values(Shared& shared, u32 n, int group, WeightedSums& sums, bool is_stale) {
  sums.start(Operand(shared.key[n % STAGES], 0, V_WIDTH / 64 * group), is_stale);
  sums.await({});
  shared.keys.release(n);
}

class Consumer {
  Shared& shared;
  const ForwardArguments& args;
  const Masking& masking;
  const int warp;
  const PingPong<SCORING_GROUPS> ping_pong;
  u32 n = 0, count = ~0u;  // of tiles and of items
  ResultWriter results;    // of the item that `sums` belong to
  bool out_is_stale = true;
  ResidentBias resident_bias;
  Normaliser softmax;
  float scores[SCORES];
  WeightedSums sums;

 public:
  DEVICE explicit Consumer(const ResultWriter& results)
      : shared(results.shared), args(results.args), masking(results.masking), warp(results.warp), ping_pong(warp / 4),
        results(results) {}

  DEVICE void run() {
    if (HAS_BIAS_TILE) start_bias_tile(receive_step(shared, n));
    for (Step step = receive_step(shared, n); !step.is(Step::DONE); step = receive_step(shared, ++n)) take(step);
    if (IS_LATENT) return;
    start_values();
    finish_values(softmax);
    if (n) write_rows(sums.completed(softmax));
    shared.staged.finish_fill(warp);
    reclaim_staging();
  }

 private:
  // Tile n's scores and softmax, overlapped with tile n - 1's values. The very first call multiplies nothing of use.
  DEVICE void take(Step step) {
    const Fragment fragment(masking.blocks, step, warp);
    const Visibility visibility = masking.visibility(step, warp);
    shared.staged.hoisted[warp].fill(masking.captures, fragment, args.scale);
    const Step following = shared.following[HAS_BIAS_TILE ? n % STAGES : 0];
    if (step.is(Step::FIRST)) shared.queries.receive(++count);
    ping_pong.await();
    start_scores();
    if (!IS_LATENT) start_values();
    ping_pong.pass();
    const Bits kept = args.dropout.kept(fragment, args.heads);
    const float factor = exponent_factor(masking.captures, args.scale);
    const bool must_move = TRACKS_MAX || softmax.is_coarse(factor) || step.is(Step::FIRST);
    const TileScales scales = finish_scores(step);
    const Normaliser finished = softmax;
    if (IS_LATENT) out_is_stale = step.is(Step::FIRST);
    else if (!OVERLAPS_VALUES) retire_values(step, finished);  // then the old and the new weights can share registers

    if (step.is(Step::FIRST)) softmax = {};
    restore_scores(softmax, scores, scales);
    modify_scores(step, visibility);
    if (HAS_BIAS_TILE) pin(scores), start_bias_tile(following);
    u32 new_weights[WEIGHT_WORDS];
    float shrink[2];
    const bool moved = softmax.weigh(new_weights, scores, factor, kept, must_move, shrink);
    if (OVERLAPS_VALUES) retire_values(step, finished);
    // ptxas would merge a plain copy into registers that a product is still reading, and then serialise all products.
    UNROLL for (int i = 0; i < WEIGHT_WORDS; ++i) sums.weights[i] = new_weights[i] ^ (OVERLAPS_VALUES ? args.zero : 0);
    const bool shrinks = moved && !out_is_stale;
    if (IS_LATENT) finish_latent_tile(step, {{shrinks ? shrink[0] : 1, shrinks ? shrink[1] : 1}}, shrinks);
    else if (shrinks) shrink_sums(sums, shrink);
  }

  DEVICE void finish_latent_tile(Step step, RowFactors rows, bool shrinks) {
    if (step.is(Step::FIRST)) results.item = step;
    if (step.is(Step::LAST)) results.conclude(softmax, rows.inverse);
    shared.handover.send(n, sums.weights, rows);
    if (shrinks) shrink_sums(sums, rows.shrink);
    sum_latent_values(shared, n, 0, sums, out_is_stale);
    if (step.is(Step::LAST)) results.write_output(sums, rows.inverse);
  }

  // Awaits the previous tile's values. If `step` opens a new item, that completes the old one, whose softmax is given.
  DEVICE void retire_values(Step step, const Normaliser& rows) {
    finish_values(rows);
    out_is_stale = step.is(Step::FIRST);
    if (!out_is_stale) return;
    if (n) write_rows(sums.completed(rows)), sums.clear();
    results.item = step;
  }

  // A bias tile takes longer to arrive than the scores take, so it starts as soon as the last one has been read.
  DEVICE void start_bias_tile(Step step) {
    if (!resident_bias.claim(step)) shared.staged.start_bias_tile(masking, step, warp);
  }

  DEVICE void start_scores() {
    start_dot_rows<QK_COLUMNS>(scores, Operand(shared.query[count % QUERY_STAGES], 64 * ping_pong.group),
                               Operand(shared.key[n % STAGES]));
  }

  DEVICE TileScales finish_scores(Step step) {
    mma_wait<IS_LATENT ? 0 : 1>(), pin(scores);
    const TileScales scales = shared.scales.read(count % QUERY_STAGES, n % STAGES, warp);
    if (!IS_LATENT) shared.keys.release(n);
    if (step.is(Step::LAST)) shared.queries.release(count);
    return scales;
  }

  DEVICE void start_values() {
    shared.values.ready().receive(n);
    if (GATHERS) fence_async();
    sums.start(shared.value.ready(n % STAGES), out_is_stale);
  }

  DEVICE void finish_values(const Normaliser& rows) {
    sums.await(rows);
    shared.values.ready().release(n);
  }

  DEVICE void modify_scores(Step step, const Visibility& visibility) {
    const Fragment fragment(masking.blocks, step, warp);
    const bool is_inside = step.kind() == FULL || step.kind() == PARTIAL;
    const StagedTile staged = shared.staged.finish_fill(warp, Staged::slot_of(step));
    if (SCORE_NEEDS_CLAMP && !is_inside) apply_score_mod<true>(fragment, staged);
    else apply_score_mod<false>(fragment, staged);
    if (step.kind() != FULL) {
      UNROLL for (int i = 0; i < SCORES; ++i) scores[i] = visibility.apply(i, scores[i], SOFTMAX ? -infinity() : 0);
    }
  }

  template <bool CLAMPED> DEVICE void apply_score_mod(const Fragment& fragment, const StagedTile& staged) {
    UNROLL for (int i = 0; i < SCORES; ++i)
      scores[i] = logit(masking.captures, AT(fragment.at<CLAMPED>(i)), scores[i], args.scale, staged.at(i).values);
  }

  template <class Totals> DEVICE void write_rows(const Totals& rows) {
    float inverse[2];
    results.conclude(rows, inverse);
    results.write_output(sums, inverse);
  }
};

// The second warpgroup of latent attention.
DEVICE void sum_second_half(Shared& shared, ResultWriter results) {
  WeightedSums sums;
  NO_UNROLL for (u32 n = 0;; ++n) {
    const Step step = results.item = receive_step(shared, n);
    if (step.is(Step::DONE)) return;
    const RowFactors rows = shared.handover.receive(n, sums.weights);
    if (__any_sync(WHOLE_WARP, rows.shrink[0] != 1 || rows.shrink[1] != 1)) shrink_sums(sums, rows.shrink);
    sum_latent_values(shared, n, 1, sums, step.is(Step::FIRST));
    if (step.is(Step::LAST)) results.write_output(sums, rows.inverse);
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void forward(
    const __grid_constant__ ForwardMaps maps, const __grid_constant__ ForwardArguments args,
    const __grid_constant__ Masking masking) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) shared.init_channels();
  shared.value.init();
  const auto consume = [&](int warp) {
    const ResultWriter results{shared, maps, args, masking, warp};
    if (IS_LATENT && warp >= 4) sum_second_half(shared, results);
    else Consumer(results).run();
  };
  take_roles(shared.queue, args.schedule, masking, [&] { Loader(shared, maps, args).run(masking.blocks); }, consume,
             [&](int warp) { prepare_values(shared.value, shared.values, warp); });
}
