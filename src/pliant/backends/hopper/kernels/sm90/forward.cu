// Block-sparse attention, forward. A persistent block has a scheduler thread, a loader thread, and a consumer warpgroup
// for each 64 queries of a tile. The consumers' pipeline runs straight through the boundary between two work items, so
// short rows do not drain it. Under a fine mask a block has one consumer warpgroup, which so has a list of its own, and
// several BLOCKS share a multiprocessor.
//
// If the call IS_LATENT, the values are the keys' first columns, and are too wide for one warpgroup's registers. A tile
// then has 64 heads of one token. Both warpgroups compute its scores, and each sums V_WIDTH columns of the values.
#include "config.h"  // generated: sizes and policies
#include "dropout.cuh"
#include "no_softmax.cuh"
#include "roles.cuh"
#include "staged.cuh"
#ifdef EIGHT_BITS
#include "eight_bits.cuh"
#else
#include "sixteen_bits.cuh"
#endif

constexpr int QK_COLUMNS = QK_WIDTH / PER_COLUMN, WEIGHT_WORDS = SCORES / 2 / PER_COLUMN;

struct Arguments {
  Schedule schedule;
  Order order;
  float* lse;  // or null
  float* max_scores;
  const float* sinks;  // or null
  Dropout dropout;
  Scales scales;
  Gather gather;
  Rows out;  // for rows that are stored without the TMA
  int heads, heads_per_kv_head, kv_batch_step;
  float scale;
  u32 zero;
};

struct Maps { TensorMap query, key, value, out; };

struct Shared {
  Tile<ROWS, QK_COLUMNS> query[QUERY_STAGES];
  Tile<TILE_KEYS, QK_COLUMNS> key[STAGES];
  ValueTiles value;
  Tile<16, 64> staging[IS_LATENT ? 1 : WARPS];
  Staged staged;
  Step steps[STAGES], following[HAS_BIAS_TILE ? STAGES : 1];
  StepQueue queue;
  Channel<QUERY_STAGES> queries;
  Channel<STAGES> keys;  // message n is tile n's step and keys
  ValueChannels values;  // message n is tile n - 1's values, since that is when they are needed
  StagedScales scales;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void send_queries(Shared& shared, const Maps& maps, const Arguments& args, u32 count, Row first) {
  shared.queries.send(count, shared.query->BYTES + shared.scales.QUERY_BYTES, [&](u32 stage, Barrier& done) {
    load_tile<TILE_HEADS>(shared.query[stage], maps.query, args.order, first, done);
    shared.scales.load_for_queries(stage, args.scales, first, done);
  });
}

DEVICE void run_loader(Shared& shared, const Maps& maps, const Arguments& args, const Blocks& blocks) {
  Row keys, previous_keys;
  RowOffsets offsets, previous_offsets;
  Step following = HAS_BIAS_TILE ? shared.queue.pop(0) : Step{};
  NO_UNROLL for (u32 n = 0, count = 0;; ++n, previous_keys = keys, previous_offsets = offsets) {
    const Step step = HAS_BIAS_TILE ? following : shared.queue.pop(n);
    if (HAS_BIAS_TILE && !step.is(Step::DONE)) following = shared.queue.pop(n + 1);
    const Row queries{step.b, step.h, step.q};
    if (step.is(Step::FIRST)) {
      keys = {step.b * args.kv_batch_step, int(u32(step.h) / args.heads_per_kv_head)};
      if (!GATHERS || (first_gathered_row() == 0 && is_leader())) send_queries(shared, maps, args, count, queries);
      ++count;
    }
    keys.position = step.kv();
    if (GATHERS) offsets = args.gather.locate(blocks, queries, keys);
    else if (IS_LATENT) prefetch_tile<TILE_KEYS, QK_COLUMNS>(maps.key, args.order, keys);  // its stage frees up late
    const int key_bytes = step.is(Step::DONE) ? 0 : shared.key->BYTES + shared.scales.KEY_BYTES;
    shared.keys.send<GATHERS>(n, key_bytes, [&](u32 stage, Barrier& done) {
      shared.steps[stage] = step;
      if (HAS_BIAS_TILE) shared.following[stage] = following;
      if (step.is(Step::DONE)) return;
      if (GATHERS) gather_tile(shared.key[stage], args.gather.key, offsets.key);
      else load_tile(shared.key[stage], maps.key, args.order, keys, done);
      shared.scales.load_for_keys(stage, args.scales, keys, done);
    });
    if (!IS_LATENT) shared.values.loaded.send<GATHERS>(n, n ? shared.value.loaded->BYTES : 0, [&](u32 stage, Barrier& done) {
      shared.values.note(stage, step.is(Step::DONE));
      if (n && GATHERS) gather_tile(shared.value.loaded[stage], args.gather.value, previous_offsets.value);
      else if (n) load_tile(shared.value.loaded[stage], maps.value, args.order, previous_keys, done);
    });
    if (step.is(Step::DONE)) break;
  }
  if (GATHERS) finish_copies();
}

class Consumer {
  Shared& shared;
  const Maps& maps;
  const Arguments& args;
  const Masking& masking;
  const int warp;
  const PingPong<> ping_pong;
  u32 n = 0, count = ~0u;  // of tiles and of items
  Step item;               // the first step of the item that `sums` belong to
  bool out_is_stale = true;
  ResidentBias resident_bias;
  Normaliser softmax;
  float scores[SCORES];
  WeightedSums sums;

 public:
  DEVICE Consumer(Shared& shared, const Maps& maps, const Arguments& args, const Masking& masking, int warp)
      : shared(shared), maps(maps), args(args), masking(masking), warp(warp), ping_pong(warp / 4) {}

  DEVICE void run() {
    if (HAS_BIAS_TILE) start_bias_tile(receive_step());
    for (Step step = receive_step(); !step.is(Step::DONE); ++n, step = receive_step()) take(step);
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
    if (moved && !out_is_stale) {
      UNROLL for (int i = 0; i < sizeof(sums.out) / sizeof(float); ++i) sums.out[i] *= shrink[half_of(i)];
    }
    if (IS_LATENT) sum_keys(step);
  }

  // Shared memory has room for just two tiles of keys. Were one kept through the next one's scores, none could load.
  DEVICE void sum_keys(Step step) {
    if (out_is_stale) item = step;
    if constexpr (IS_LATENT) sums.start(Operand(shared.key[n % STAGES], 0, V_WIDTH / 64 * ping_pong.group), out_is_stale);
    sums.await(softmax);
    shared.keys.release(n);
    if (step.is(Step::LAST)) write_rows(sums.completed(softmax));
  }

  // Awaits the previous tile's values. If `step` opens a new item, that completes the old one, whose softmax is given.
  DEVICE void retire_values(Step step, const Normaliser& rows) {
    finish_values(rows);
    out_is_stale = step.is(Step::FIRST);
    if (!out_is_stale) return;
    if (n) write_rows(sums.completed(rows)), sums.clear();
    item = step;
  }

  // A bias tile takes longer to arrive than the scores take, so it starts as soon as the last one has been read.
  DEVICE void start_bias_tile(Step step) {
    if (!resident_bias.claim(step)) shared.staged.start_bias_tile(masking, step, warp);
  }

  DEVICE Step receive_step() {
    shared.keys.receive(n);
    if (GATHERS) fence_async();
    return shared.steps[n % STAGES];
  }

  DEVICE void start_scores() {
    start_dot_rows<QK_COLUMNS>(scores, Operand(shared.query[count % QUERY_STAGES], IS_LATENT ? 0 : 64 * ping_pong.group),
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

  template <class Rows> DEVICE void write_rows(const Rows& rows) {
    float inverse[2];
    UNROLL for (int half = 0; half < 2; ++half)
      inverse[half] = __fdividef(DROPS ? args.dropout.gain : 1, write_statistics(rows, half));
    u32 pairs[V_WIDTH / 4];
    UNROLL for (int i = 0; i < V_WIDTH / 4; ++i)
      pairs[i] = pack(sums.out[2 * i] * inverse[i % 2], sums.out[2 * i + 1] * inverse[i % 2]);
    // A row that saw nothing is zero, even beside values that are not finite.
    if (__any_sync(WHOLE_WARP, fmaxf(inverse[0], inverse[1]) == infinity())) {
      UNROLL for (int i = 0; i < V_WIDTH / 4; ++i) pairs[i] = inverse[i % 2] == infinity() ? 0 : pairs[i];
    }
    if (IS_LATENT) store_unstaged(pairs);
    else store_rows(Box(maps.out, args.order, query_at(0)), shared.staging[warp], pairs);
  }

  DEVICE void store_unstaged(const u32 (&pairs)[V_WIDTH / 4]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto [b, h, q] = query_at(lane() / 4 + 8 * half);
      u32* own = reinterpret_cast<u32*>(args.out.at(b, h, q) + V_WIDTH / 8 * ping_pong.group) + lane() % 4;
      UNROLL for (int octet = 0; octet < V_WIDTH / 8; ++octet) own[4 * octet] = pairs[2 * octet + half];
    }
  }

  // `row` counts through the warp's 16.
  DEVICE Row query_at(int row) const {
    return {item.b, item.h + head_of(warp) + heads_in(row), item.q + first_row_of(warp) + positions_in(row)};
  }

  DEVICE bool is_broken(int q) const {
    const Blocks& blocks = masking.blocks;
    return MASKED && item.is(Step::BROKEN) && blocks.is_broken(blocks.slice(item.b, item.h), q / blocks.q_size);
  }

  DEVICE float write_statistics(const NoSoftmax&, int half) {
    const int q = query_at(lane() / 4 + 8 * half).position;
    return q < masking.blocks.q_len && is_broken(q) ? not_a_number() : item.kind() != SKIPPED;
  }

  // Returns what the row's weighted sum is to be divided by.
  DEVICE float write_statistics(const Softmax& rows, int half) {
    const auto [b, h, q] = query_at(lane() / 4 + 8 * half);
    const int token = args.order.token_at(q);
    float total = row_sum(rows.total[half]);
    const float excess = DROPS || TRACKS_MAX ? 0 : row_sum(rows.excess(half));
    if (!args.order.is_query(token)) return total;
    if (is_broken(q)) total = not_a_number();
    const float factor = exponent_factor(masking.captures, args.scale);
    const float largest = total > 0 ? rows.score(half, factor) : total == 0 ? -infinity() : total;
    float lse = rows.lse(half, factor, total);
    if (args.sinks) rows.add_sink(half, factor, __ldg(args.sinks + h), total, lse);
    if (lane() % 4 == 0) {
      const i64 at = (i64(b) * args.heads + h) * args.order.q_len + token;
      if (args.lse) args.lse[at] = lse;
      if (TRACKS_MAX) args.max_scores[at] = largest;
    }
    return total + excess;
  }
};

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void forward(
    const __grid_constant__ Maps maps, const __grid_constant__ Arguments args,
    const __grid_constant__ Masking masking) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0)
    shared.queue.channel.init(LOADERS), shared.queries.init(WARPS), shared.keys.init(WARPS, LOADERS), shared.values.init();
  shared.value.init();
  take_roles(shared.queue, args.schedule, masking, [&] { run_loader(shared, maps, args, masking.blocks); },
             [&](int warp) { Consumer(shared, maps, args, masking, warp).run(); },
             [&](int warp) { prepare_values(shared.value, shared.values, warp); });
}
