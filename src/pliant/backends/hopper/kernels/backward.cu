// Block-sparse attention, backward, in five matrix products. A work item owns a tile of keys, and walks the query tiles
// that see them. dK and dV stay in registers, and dQ is added to a float32 buffer. Scores are computed transposed, keys
// by queries, so that they feed dK and dV straight from registers.
//
// Beyond head size 128, dK and dV of 64 keys outgrow one warpgroup. Then the two GROUPS_SHARE_ROWS: each computes half
// of the scores, they exchange those, and each keeps half of the columns of dK and dV.
//
// The order in which blocks add to dQ shows in its last bits. Unless SUMS_QUERIES, query_gradients.cu finds it instead.
#include "config.h"  // generated: sizes and policies
#include "derivative.cuh"
#include "query_sums.cuh"
#include "roles.cuh"
#include "scatter.cuh"

// In shared memory, tiles are padded with zeros until the groups can halve them.
constexpr int QK_PADDED = DQ_IS_SPLIT_BY_ROWS ? 64 : 128 * DQ_CHUNKS;
constexpr int V_PADDED = GROUPS_SHARE_ROWS ? (V_WIDTH + 127) / 128 * 128 : V_WIDTH;
constexpr int DK_COLUMNS = GROUPS_SHARE_ROWS ? QK_PADDED / 2 : QK_WIDTH;
constexpr int DV_COLUMNS = GROUPS_SHARE_ROWS ? V_PADDED / 2 : V_WIDTH;
constexpr int STAGED_OCTETS = GROUPS_SHARE_ROWS ? 4 : 8;  // of a warp's columns of dQ: all that there is room for
constexpr bool PRELOADS_LOG_SUMS = COLUMNS <= 64;  // a wider tile leaves no registers for them

constexpr bool EXCHANGES = SUMS_QUERIES || GROUPS_SHARE_ROWS;

using ScoreTurns = Turns<GROUPS_SHARE_ROWS ? 1 : 2>;
enum { MEETING_BARRIER = ScoreTurns::END_BARRIER, EXCHANGE_BARRIERS };

struct Arguments {
  Schedule schedule;
  Queries queries;
  Dropout dropout;
  int heads_per_kv_head, kv_batch_step;
  QuerySum* sums;
  CaptureTotal* gradients[TRAINED_CAPTURES ? TRAINED_CAPTURES : 1];
};

struct Maps { TensorMap query, key, value, grad_out, grad_key, grad_value; };

struct Shared {
  Tile<TILE_KEYS, QK_PADDED> key;
  Tile<TILE_KEYS, V_PADDED> value;
  Tile<TILE_QUERIES, QK_PADDED> query[STAGES];
  Tile<TILE_QUERIES, V_PADDED> grad_out[STAGES];
  // dS of even and odd tiles; or, where groups share rows, dS and P.
  Tile<EXCHANGES ? TILE_KEYS : 8, TILE_QUERIES> exchange[2];
  Tile<16, 16 * STAGED_OCTETS> staging[WARPS];
  Staged staged;
  Statistics statistics[STAGES][TILE_QUERIES / Statistics::QUERIES];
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
    constexpr int BYTES = sizeof(*shared.query) + sizeof(*shared.grad_out) + sizeof(*shared.statistics);
    shared.queries.send(n, has_tile ? BYTES : 0, [&](u32 stage, Barrier& done) {
      if (has_tile) {
        load_tile(shared.query[stage], maps.query, {step.b, step.h, step.q}, done);
        load_tile(shared.grad_out[stage], maps.grad_out, {step.b, step.h, step.q}, done);
        fence_async();  // the consumers read the old statistics with ordinary loads. It is slow, so the tiles go first
        const u32 group = args.queries.group_of(step.b, step.h, step.q);
        load_whole(shared.statistics[stage], args.queries.statistics + group, done);
      }
      shared.steps[stage] = step;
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

// The statistics of a thread's columns. A product of two shared tiles takes all of shared memory's bandwidth, and a
// load beside it waits for hundreds of cycles, so those that fit in registers are read before the products start.
struct ColumnStatistics {
  const float *shared_log_sums, *shared_minus_expecteds;  // from the thread's first column
  float2 log_sums[COLUMNS / 8], minus_expecteds[COLUMNS / 8];

  DEVICE void read(const Statistics* statistics, int warp) {
    const int first = first_column_of(warp) + lane() % 4 * 2;
    shared_log_sums = statistics->log_sum + first, shared_minus_expecteds = statistics->minus_expected + first;
    UNROLL for (int octet = 0; octet < COLUMNS / 8; ++octet) {
      minus_expecteds[octet] = pair_at(shared_minus_expecteds, octet);
      if (PRELOADS_LOG_SUMS) log_sums[octet] = pair_at(shared_log_sums, octet);
    }
  }

  DEVICE float first_grad(int i) const { return side_of(minus_expecteds[i / 4], i); }
  DEVICE float minus_expected(int i) const { return side_of(pair_at(shared_minus_expecteds, i / 4), i); }
  DEVICE float log_sum(int i) const {
    return side_of(PRELOADS_LOG_SUMS ? log_sums[i / 4] : pair_at(shared_log_sums, i / 4), i);
  }

 private:
  DEVICE static float side_of(float2 pair, int i) { return i % 2 ? pair.y : pair.x; }
  DEVICE static float2 pair_at(const float* first, int octet) {
    return *reinterpret_cast<const float2*>(first + octet / 8 * (sizeof(Statistics) / sizeof(float)) + octet % 8 * 8);
  }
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
  const ScoreTurns turns;
  u32 n = 0, count = 0;  // of tiles, and of items that have any
  Step next;             // these three are `preview`ed
  Visibility visibility;
  ColumnStatistics columns;
  Derivative tile;
  Scatters<SCATTERS> scatters;
  float grad_key[DK_COLUMNS / 2], grad_value[DV_COLUMNS / 2];
  u32 staged_group;  // of the queries whose dQ is in the staging buffer

 public:
  DEVICE Consumer(Shared& shared, const Maps& maps, const Arguments& args, const Masking& masking, int warp)
      : shared(shared), maps(maps), args(args), masking(masking), warp(warp), group(warp / 4), turns(group),
        scatters(masking.captures, args.gradients) {}

  DEVICE void run() {
    for (Step first = receive_step(); !first.is(Step::DONE); first = receive_step()) {
      fill(grad_key, 0), fill(grad_value, 0);
      if (first.kind() == SKIPPED) signal_exchange(), await_exchange(), shared.queries.release(n++);
      else take_item();
      const Row row{first.b, int(first.h / args.schedule.heads_per_stream), first.kv() + first_row_of(warp)};
      write_rows(maps.grad_value, row, grad_value, 1);
      write_rows(maps.grad_key, row, grad_key, args.queries.scale);
      if (!SUMS_QUERIES) flush_scatters();  // which item a block takes next does not repeat
    }
    flush_scatters();
    reclaim_staging();
  }

 private:
  DEVICE void take_item() {
    preview();
    shared.keys.receive(count);
    NO_UNROLL while (take_tile()) {}
    shared.keys.release(count++);
    shared.staged.finish_fill(warp);  // of the last preview, which the next item makes again
    send_grad_query();
  }

  // Returns whether the item has another tile.
  DEVICE bool take_tile() {
    const Step step = next;
    start_scores();
    if (!step.is(Step::FIRST)) send_grad_query();
    const Bits kept = args.dropout.kept(Patch(masking.blocks, step, warp), args.queries.heads);
    mma_wait<0>(), pin(tile.scores), pin(tile.grads);
    if (step.kind() == FULL) differentiate<false, false>(kept);
    else if ((SCORE_NEEDS_CLAMP || SCATTERS) && step.kind() == MIXED) differentiate<true, true>(kept);
    else differentiate<true, false>(kept);

    if constexpr (GROUPS_SHARE_ROWS) start_gradients_of_shared_keys();
    else start_gradients_of_own_keys();
    if constexpr (SUMS_QUERIES) finish_with_queries(step);
    else finish_without_queries();
    return !step.is(Step::LAST);
  }

  DEVICE void finish_with_queries(Step step) {
    float grad_query[4 * DQ_OCTETS];
    start_grad_query(grad_query);
    await_key_gradients<1>();
    shared.queries.release(n++);
    preview();
    mma_wait<0>(), pin(grad_query);
    stage_grad_query(step, grad_query);
  }

  // With only two stages, the next tile would not have arrived while the products run.
  DEVICE void finish_without_queries() {
    const u32 finished = n++;
    if (STAGES > 2) preview();
    await_key_gradients<0>();
    shared.queries.release(finished);
    if (STAGES <= 2) preview();
  }

  DEVICE Step receive_step() {
    shared.queries.receive(n);
    return shared.steps[n % STAGES];
  }

  DEVICE void preview() {
    next = receive_step();
    visibility = masking.visibility(next, warp);
    shared.staged.start_fill(masking.captures, Patch(masking.blocks, next, warp), args.queries.scale, warp);
    columns.read(shared.statistics[n % STAGES], warp);
  }

  // Starts S = K Q^T, and dP = V dO^T on top of each query's `minus_expected`.
  DEVICE void start_scores() {
    UNROLL for (int i = 0; i < SCORES; ++i) tile.grads[i] = columns.first_grad(i);
    pin(tile.grads);
    const int row = GROUPS_SHARE_ROWS ? 0 : 64 * group, column = first_column_of(warp);
    turns.await();
    start_dot_rows<QK_WIDTH>(tile.scores, Operand(shared.key, row), Operand(shared.query[n % STAGES], column));
    start_dot_rows<V_WIDTH>(tile.grads, Operand(shared.value, row), Operand(shared.grad_out[n % STAGES], column), true);
    turns.pass();
  }

  template <bool HIDES, bool CLAMPED> DEVICE void differentiate(Bits kept) {
    const Patch patch(masking.blocks, next, warp);
    const float scale = args.queries.scale;
    const StagedTile staged = shared.staged.finish_fill(warp);
    tile.find<HIDES, CLAMPED>(masking.captures, patch, visibility, kept, staged, columns, scale);
    scatters.each([&](auto& scatter) { scatter.template add<CLAMPED>(patch, tile.grads, tile.scores, scale); });
  }

  DEVICE void flush_scatters() { scatters.each([](auto& scatter) { scatter.flush(); }); }

  // These two are templates so that only the one in use is compiled. dQ sums over the keys of both groups, so they
  // exchange dS.
  template <class = void> DEVICE void start_gradients_of_own_keys() {
    if (SUMS_QUERIES) stash<0, COLUMNS>(shared.exchange[n % 2], 16 * warp, 0, tile.grad_scores);
    start_weighted_sum(grad_value, tile.weights, Operand(shared.grad_out[n % STAGES]));
    if (SUMS_QUERIES) fence_async(), signal_exchange();
    start_weighted_sum(grad_key, tile.grad_scores, Operand(shared.query[n % STAGES]));
  }

  template <class = void> DEVICE void start_gradients_of_shared_keys() {
    auto& [all_grad_scores, all_weights] = shared.exchange;
    named_sync(MEETING_BARRIER, 32 * WARPS);  // the other group has read the previous tile's
    stash<0, COLUMNS>(all_grad_scores, first_row_of(warp), first_column_of(warp), tile.grad_scores);
    stash<0, COLUMNS>(all_weights, first_row_of(warp), first_column_of(warp), tile.weights);
    fence_async(), named_sync(MEETING_BARRIER, 32 * WARPS);
    start_weighted_sum<TILE_QUERIES>(grad_value, Operand(all_weights),
                                     Operand(shared.grad_out[n % STAGES], 0, group * DV_COLUMNS / 64));
    start_weighted_sum<TILE_QUERIES>(grad_key, Operand(all_grad_scores),
                                     Operand(shared.query[n % STAGES], 0, group * DK_COLUMNS / 64));
  }

  template <int PENDING> DEVICE void await_key_gradients() {
    mma_wait<PENDING>(), pin(grad_key), pin(grad_value);
    if (!GROUPS_SHARE_ROWS) pin(tile.weights), pin(tile.grad_scores);
  }

  // Each group computes half of it. It goes last, to give the other group time.
  template <int N> DEVICE void start_grad_query(float (&grad_query)[N]) {
    if (!GROUPS_SHARE_ROWS) await_exchange();
    const int row_half = DQ_IS_SPLIT_BY_ROWS ? group : 0, column_half = group - row_half;
    start_dot_columns<TILE_KEYS>(grad_query, Operand(shared.exchange[GROUPS_SHARE_ROWS ? 0 : n % 2], 0, row_half),
                                 Operand(shared.key, 0, column_half * DQ_CHUNKS));
  }

  // Each group has a barrier for even tiles and one for odd ones, since the other may be a whole signal ahead.
  DEVICE void signal_exchange() { named_arrive(EXCHANGE_BARRIERS + n % 2 * 2 + (1 - group), 32 * WARPS); }
  DEVICE void await_exchange() { named_sync(EXCHANGE_BARRIERS + n % 2 * 2 + group, 32 * WARPS); }

  DEVICE WarpSum& staged_sum() const { return reinterpret_cast<WarpSum*>(args.sums + staged_group)[warp]; }

  // The copy engine adds what fits in the staging buffer. Atomics, which are slower, add the rest.
  DEVICE void stage_grad_query(Step step, const float (&x)[4 * DQ_OCTETS]) {
    staged_group = args.queries.group_of(step.b, step.h, step.q);
    auto* staging = reinterpret_cast<float4(*)[32]>(&shared.staging[warp]);
    reclaim_staging();
    UNROLL for (int i = 0; i < DQ_OCTETS; ++i) {
      const float4 octet{x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
      if (i < STAGED_OCTETS) staging[i][lane()] = octet;
      else add_atomically(staged_sum().elements[i][lane()], octet);
    }
  }

  // Its fence waits for the staging stores, so it is best called while products are running.
  DEVICE void send_grad_query() {
    if (!SUMS_QUERIES) return;
    if (publish_staging()) add_floats(&staged_sum(), shared.staging[warp]), commit_stores();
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
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) shared.queue.channel.init(1), shared.keys.init(WARPS), shared.queries.init(WARPS);
  take_roles(shared.queue, args.schedule, masking, [&] { run_loader(shared, maps, args); },
             [&](int warp) { Consumer(shared, maps, args, masking, warp).run(); });
}
