// Block-sparse attention, backward, in five matrix products. A work item owns a tile of keys, and walks the query tiles
// that see them. dK and dV stay in registers, and dQ is added to a float32 buffer. Scores are computed transposed, keys
// by queries, so that they feed dK and dV straight from registers.
//
// Beyond head size 128, dK and dV of 64 keys outgrow one warpgroup. Then the two GROUPS_SHARE_ROWS: each computes half
// of the scores, they exchange those, and each keeps half of the columns of dK and dV.
#include "config.h"  // generated: sizes and policies
#include "query_sums.cuh"
#include "scatter.cuh"
#include "strips.cuh"

// In shared memory, tiles are padded with zeros until the groups can halve them.
constexpr int QK_PADDED = DQ_IS_SPLIT_BY_ROWS ? 64 : 128 * DQ_CHUNKS;
constexpr int V_PADDED = GROUPS_SHARE_ROWS ? (V_WIDTH + 127) / 128 * 128 : V_WIDTH;
constexpr int DK_COLUMNS = GROUPS_SHARE_ROWS ? QK_PADDED / 2 : QK_WIDTH;
constexpr int DV_COLUMNS = GROUPS_SHARE_ROWS ? V_PADDED / 2 : V_WIDTH;
constexpr int STAGED_OCTETS = GROUPS_SHARE_ROWS ? 4 : 8;  // of a warp's columns of dQ: all that there is room for
constexpr bool PRELOADS_LOG_SUMS = COLUMNS <= 64;  // a wider tile leaves no registers for them

// Named barriers. Barrier 0 is the whole block's.
enum { EXCHANGE_BARRIERS = 1, TURN_BARRIERS = 5, MEETING_BARRIER = 7 };

struct Arguments {
  Schedule schedule;
  QueryTiles tiles;
  int heads_per_kv_head, kv_batch_step;
  float* gradients[TRAINED_CAPTURES ? TRAINED_CAPTURES : 1];
};

struct Maps { TensorMap query, key, value, grad_out, grad_key, grad_value; };

struct Shared {
  Tile<TILE_KEYS, QK_PADDED> key;
  Tile<TILE_KEYS, V_PADDED> value;
  Tile<TILE_QUERIES, QK_PADDED> query[STAGES];
  Tile<TILE_QUERIES, V_PADDED> grad_out[STAGES];
  Tile<TILE_KEYS, TILE_QUERIES> exchange[2];  // dS of even and odd tiles; or, where groups share rows, dS and P
  Tile<16, 16 * STAGED_OCTETS> staging[WARPS];
  Strips strips[WARPS];
  Statistics statistics[STAGES];
  Step steps[STAGES];
  StepQueue queue;
  Channel<1> keys;          // with their values
  Channel<STAGES> queries;  // with their step, output gradients and statistics
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void run_loader(Shared& shared, const Maps& maps, const Arguments& args) {
  NO_UNROLL for (u32 n = 0, count = 0;; ++n) {
    const Step step = shared.queue.pop(n);
    const bool has_tile = step.kind() != SKIPPED, has_new_keys = has_tile && step.is(Step::FIRST);
    const Row keys{step.b * args.kv_batch_step, int(u32(step.h) / args.heads_per_kv_head), step.kv()};
    if (has_new_keys) prefetch_tile<QK_WIDTH>(maps.key, keys), prefetch_tile<V_WIDTH>(maps.value, keys);
    constexpr int BYTES = sizeof(*shared.query) + sizeof(*shared.grad_out) + sizeof(Statistics);
    shared.queries.send(n, has_tile ? BYTES : 0, [&](u32 stage, Barrier& done) {
      shared.steps[stage] = step;
      if (!has_tile) return;
      load_tile(shared.query[stage], maps.query, {step.b, step.h, step.q}, done);
      load_tile(shared.grad_out[stage], maps.grad_out, {step.b, step.h, step.q}, done);
      load_whole(shared.statistics[stage], args.tiles.statistics + args.tiles.index(step.b, step.h, step.q), done);
    });
    if (step.is(Step::DONE)) return;
    // The keys follow the first queries, since those need not wait for the previous item to end.
    if (has_new_keys) {
      shared.keys.send(count++, shared.key.BYTES + shared.value.BYTES, [&](u32, Barrier& done) {
        load_tile(shared.key, maps.key, keys, done);
        load_tile(shared.value, maps.value, keys, done);
      });
    }
  }
}

// What a thread reads of a tile before the tile's products start. A product of two shared tiles takes all of shared
// memory's bandwidth, and a load beside it waits for hundreds of cycles.
struct Preview {
  Step step;
  Visibility visibility;
  float2 minus_expected[COLUMNS / 8], log_sums[COLUMNS / 8];
};

// The groups take turns at S and dP, so that they run half a tile apart, and one's arithmetic meets the other's
// products:
//
//     group 0    S dP | P dS | dV dK    dQ | S dP | P dS
//     group 1         | S dP | P dS | dV dK    dQ | S dP
class Consumer {
  Shared& shared;
  const Maps& maps;
  const Arguments& args;
  const Masking& masking;
  const int warp, group;
  u32 n = 0, count = 0;  // of tiles, and of items that have any
  Preview next;
  Scatters<SCATTERS> scatters;
  float grad_key[DK_COLUMNS / 2], grad_value[DV_COLUMNS / 2];
  float scores[SCORES], grads[SCORES];
  u32 weights[SCORES / 2], grad_scores[SCORES / 2];
  u32 staged_tile;  // whose dQ is in the staging buffer

 public:
  DEVICE Consumer(Shared& shared, const Maps& maps, const Arguments& args, const Masking& masking, int warp)
      : shared(shared), maps(maps), args(args), masking(masking), warp(warp), group(warp / 4),
        scatters(masking.captures, args.gradients) {}

  DEVICE void run() {
    if (!GROUPS_SHARE_ROWS && group == 1) pass_turn();
    for (Step first = receive_step(); !first.is(Step::DONE); first = receive_step()) {
      fill(grad_key, 0), fill(grad_value, 0);
      if (first.kind() == SKIPPED) signal_exchange(), await_exchange(), shared.queries.release(n++);
      else take_item();
      const Row row{first.b, int(first.h / args.schedule.heads_per_stream), first.kv() + first_row_of(warp)};
      write_rows(maps.grad_value, row, grad_value, 1);
      write_rows(maps.grad_key, row, grad_key, args.tiles.scale);
    }
    scatters.each([](auto& scatter) { scatter.flush(); });
    reclaim_staging();
  }

 private:
  DEVICE void take_item() {
    preview();
    shared.keys.receive(count);
    NO_UNROLL while (take_tile()) {}
    shared.keys.release(count++);
    send_grad_query();
  }

  // Returns whether the item has another tile.
  DEVICE bool take_tile() {
    const Step step = next.step;
    start_scores();
    if (!step.is(Step::FIRST)) send_grad_query();
    mma_wait<0>(), pin(scores), pin(grads);
    if (step.kind() == FULL) differentiate<false, false>();
    else if ((SCORE_NEEDS_CLAMP || SCATTERS) && step.kind() == MIXED) differentiate<true, true>();
    else differentiate<true, false>();

    float grad_query[4 * DQ_OCTETS];
    if constexpr (GROUPS_SHARE_ROWS) start_gradients_of_shared_keys(grad_query);
    else start_gradients_of_own_keys(grad_query);
    mma_wait<1>(), pin(grad_key), pin(grad_value);
    if (!GROUPS_SHARE_ROWS) pin(weights), pin(grad_scores);
    shared.queries.release(n++);
    preview();
    mma_wait<0>(), pin(grad_query);
    stage_grad_query(step, grad_query);
    return !step.is(Step::LAST);
  }

  DEVICE Step receive_step() {
    shared.queries.receive(n);
    return shared.steps[n % STAGES];
  }

  DEVICE void preview() {
    next.step = receive_step();
    next.visibility = masking.visibility(next.step, warp);
    shared.strips[warp].fill(masking.captures, Patch(masking.blocks, next.step, warp), args.tiles.scale);
    UNROLL for (int octet = 0; octet < COLUMNS / 8; ++octet) {
      next.minus_expected[octet] = of_queries(statistics().minus_expected, octet);
      if (PRELOADS_LOG_SUMS) next.log_sums[octet] = of_queries(statistics().log_sum, octet);
    }
  }

  DEVICE const Statistics& statistics() const { return shared.statistics[n % STAGES]; }
  DEVICE static float side_of(float2 pair, int i) { return i % 2 ? pair.y : pair.x; }
  DEVICE float2 of_queries(const float* statistic, int octet) const {
    return reinterpret_cast<const float2*>(statistic + first_column_of(warp))[4 * octet + lane() % 4];
  }

  // Starts S = K Q^T, and dP = V dO^T on top of each query's `minus_expected`.
  DEVICE void start_scores() {
    UNROLL for (int i = 0; i < SCORES; ++i) grads[i] = side_of(next.minus_expected[i / 4], i);
    pin(grads);
    const int row = GROUPS_SHARE_ROWS ? 0 : 64 * group, column = first_column_of(warp);
    if (!GROUPS_SHARE_ROWS) await_turn();
    start_dot_rows<QK_WIDTH>(scores, Operand(shared.key, row), Operand(shared.query[n % STAGES], column));
    start_dot_rows<V_WIDTH>(grads, Operand(shared.value, row), Operand(shared.grad_out[n % STAGES], column), true);
    if (!GROUPS_SHARE_ROWS) pass_turn();
  }

  DEVICE void await_turn() { named_sync(TURN_BARRIERS + group, 32 * WARPS); }
  DEVICE void pass_turn() { named_arrive(TURN_BARRIERS + 1 - group, 32 * WARPS); }

  // From S and dP to the weights P and the gradients of the raw scores, dS.
  template <bool HIDES, bool CLAMPED> DEVICE void differentiate() {
    const Captures& captures = masking.captures;
    const Patch patch(masking.blocks, next.step, warp);
    const float scale = args.tiles.scale, factor = exponent_factor(captures, scale);
    const auto unless_hidden = [&](int i, float x) { return HIDES ? next.visibility.apply(i, x, 0) : x; };
    UNROLL for (int pair = 0; pair < SCORES / 2; ++pair) {
      float weight[2], grad_raw[2];
      UNROLL for (int side = 0; side < 2; ++side) {
        const int i = 2 * pair + side;
        const Position p = patch.at<CLAMPED>(i);
        const StripValues strips = shared.strips[warp].at(i);
        const float exponent = logit(captures, AT(p), scores[i], scale, strips.values) * factor - log_sum_at(i);
        weight[side] = unless_hidden(i, fast::exp2(exponent));
        grads[i] *= weight[side];
        grad_raw[side] = grad_score(captures, AT(p), scores[i], scale, strips.values, grads[i]);
        if (HAS_SLOPE) grad_raw[side] = unless_hidden(i, grad_raw[side]);  // there, a slope may be anything
      }
      weights[pair] = pack(weight[0], weight[1]), grad_scores[pair] = pack(grad_raw[0], grad_raw[1]);
    }
    scatters.each([&](auto& scatter) { scatter.template add<CLAMPED>(patch, grads, scores, scale); });
  }

  DEVICE float log_sum_at(int i) const {
    return side_of(PRELOADS_LOG_SUMS ? next.log_sums[i / 4] : of_queries(statistics().log_sum, i / 4), i);
  }

  // dQ sums over the keys of both groups, so they exchange dS, and each computes half of it. It goes last, to give
  // the other group time.
  template <int N> DEVICE void start_gradients_of_own_keys(float (&grad_query)[N]) {
    auto& exchange = shared.exchange[n % 2];
    stash<0, COLUMNS>(exchange, 16 * warp, 0, grad_scores);
    start_weighted_sum(grad_value, weights, Operand(shared.grad_out[n % STAGES]));
    fence_async(), signal_exchange();
    start_weighted_sum(grad_key, grad_scores, Operand(shared.query[n % STAGES]));
    await_exchange();
    const int row_half = DQ_IS_SPLIT_BY_ROWS ? group : 0, column_half = group - row_half;
    start_dot_columns<TILE_KEYS>(grad_query, Operand(exchange, 0, row_half), Operand(shared.key, 0, column_half));
  }

  template <int N> DEVICE void start_gradients_of_shared_keys(float (&grad_query)[N]) {
    auto& [all_grad_scores, all_weights] = shared.exchange;
    named_sync(MEETING_BARRIER, 32 * WARPS);  // the other group has read the previous tile's
    stash<0, COLUMNS>(all_grad_scores, first_row_of(warp), first_column_of(warp), grad_scores);
    stash<0, COLUMNS>(all_weights, first_row_of(warp), first_column_of(warp), weights);
    fence_async(), named_sync(MEETING_BARRIER, 32 * WARPS);
    const int qk_chunk = group * DK_COLUMNS / 64, v_chunk = group * DV_COLUMNS / 64;
    start_weighted_sum<TILE_QUERIES>(grad_value, Operand(all_weights),
                                     Operand(shared.grad_out[n % STAGES], 0, v_chunk));
    start_weighted_sum<TILE_QUERIES>(grad_key, Operand(all_grad_scores),
                                     Operand(shared.query[n % STAGES], 0, qk_chunk));
    start_dot_columns<TILE_KEYS>(grad_query, Operand(all_grad_scores), Operand(shared.key, 0, qk_chunk));
  }

  // Each group has a barrier for even tiles and one for odd ones, since the other may be a whole signal ahead.
  DEVICE void signal_exchange() { named_arrive(EXCHANGE_BARRIERS + n % 2 * 2 + (1 - group), 32 * WARPS); }
  DEVICE void await_exchange() { named_sync(EXCHANGE_BARRIERS + n % 2 * 2 + group, 32 * WARPS); }

  // The copy engine adds what fits in the staging buffer. Atomics, which are slower, add the rest.
  DEVICE void stage_grad_query(Step step, const float (&x)[4 * DQ_OCTETS]) {
    staged_tile = args.tiles.index(step.b, step.h, step.q);
    auto* staging = reinterpret_cast<float4(*)[32]>(&shared.staging[warp]);
    reclaim_staging();
    UNROLL for (int i = 0; i < DQ_OCTETS; ++i) {
      const float4 octet{x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
      if (i < STAGED_OCTETS) staging[i][lane()] = octet;
      else add_atomically(args.tiles.sums[staged_tile].warps[warp].elements[i][lane()], octet);
    }
  }

  // Its fence waits for the staging stores, so it is best called while products are running.
  DEVICE void send_grad_query() {
    if (publish_staging()) add_floats(&args.tiles.sums[staged_tile].warps[warp], shared.staging[warp]), commit_stores();
    __syncwarp();
  }

  template <int N> DEVICE void write_rows(const TensorMap& map, Row first, const float (&rows)[N], float scale) {
    u32 pairs[N / 2];
    UNROLL for (int i = 0; i < N / 2; ++i) pairs[i] = pack(rows[2 * i] * scale, rows[2 * i + 1] * scale);
    store_rows(map, first, shared.staging[warp], pairs, GROUPS_SHARE_ROWS ? group * N / 32 : 0);
  }
};

extern "C" __global__ __launch_bounds__(128 + 32 * WARPS, 1) void backward(const __grid_constant__ Maps maps,
                                                                           const __grid_constant__ Arguments args,
                                                                           const __grid_constant__ Masking masking) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) shared.queue.channel.init(1), shared.keys.init(WARPS), shared.queries.init(WARPS);
  fence_async();
  __syncthreads();

  const int warp = uniform(threadIdx.x / 32) - 4;
  if (warp < 0) {
    give_up_registers<24>();
    if (warp == -4 && is_leader()) run_scheduler(shared.queue, args.schedule, masking.plan, masking.blocks);
    if (warp == -3 && is_leader()) run_loader(shared, maps, args);
  } else {
    take_registers<240>();
    Consumer(shared, maps, args, masking, warp).run();
  }
}
