// Block-sparse attention, backward, in five matrix products. A work item owns a tile of keys, and walks the query tiles
// that see them. dK and dV stay in registers, and dQ is added to a float32 buffer. Scores are computed transposed, keys
// by queries, so that they feed dK and dV straight from registers.
//
// Beyond head size 128, dK and dV of 64 keys crowd a warpgroup's registers. Head sizes of 192 and 128 still fit, with
// tiles of 48 queries (IS_CROWDED). Otherwise the two GROUPS_SHARE_ROWS: each computes half of the scores, they
// exchange those, and each keeps half of the columns of dK and dV.
//
// Under a fine mask a tile has 64 keys. Where it fits, a block then has one warpgroup, and two BLOCKS run side by side.
//
// The order in which blocks add to dQ shows in its last bits. Unless SUMS_QUERIES, query_gradients.cu finds it instead.
//
// With short rows, a block OWNS_HEADS: it takes all of a head's key tiles in turn, and so writes dQ itself. Between
// its visits, a tile of dQ waits in the block's own sums, which stay in L2.
#include "config.h"  // generated: sizes and policies
#include "derivative.cuh"
#include "matrix_gradient.cuh"
#include "query_sums.cuh"
#include "roles.cuh"

// In shared memory, tiles are padded with zeros until the groups can halve them.
constexpr int QK_PADDED = DQ_IS_SPLIT_BY_ROWS ? 64 * chunks_of(QK_WIDTH) : 16 * DQ_OCTETS;
constexpr int V_PADDED = GROUPS_SHARE_ROWS ? (V_WIDTH + 127) / 128 * 128 : V_WIDTH;
constexpr int DK_COLUMNS = GROUPS_SHARE_ROWS ? QK_PADDED / 2 : QK_WIDTH;
constexpr int DV_COLUMNS = GROUPS_SHARE_ROWS ? V_PADDED / 2 : V_WIDTH;
constexpr bool IS_CRAMPED = GROUPS_SHARE_ROWS ? QK_WIDTH > 128 : GROUPS == 1 && !SUMS_QUERIES;
constexpr int STAGED_OCTETS = IS_CRAMPED ? 4 : DQ_OCTETS;  // of a warp's columns of dQ: all that there is room for
constexpr bool PRELOADS_LOG_SUMS = COLUMNS <= 64 && !IS_CROWDED;  // a wider tile leaves no registers for them

constexpr bool EXCHANGES = SUMS_QUERIES || GROUPS_SHARE_ROWS;

using ScorePingPong = PingPong<GROUPS_SHARE_ROWS ? 1 : GROUPS>;
enum { MEETING_BARRIER = ScorePingPong::END_BARRIER, EXCHANGE_BARRIERS };

struct Arguments {
  Schedule schedule;
  Queries queries;
  Dropout dropout;
  int heads_per_kv_head, kv_batch_step;
  QuerySum* sums;
  CaptureTotal* gradients[TRAINED_CAPTURES + 1];  // C++ has no empty arrays
};

struct Maps { TensorMap query, key, value, grad_out, grad_key, grad_value, grad_query; };

struct Shared {
  Tile<TILE_KEYS, QK_PADDED> key;
  Tile<TILE_KEYS, V_PADDED> value;
  Tile<TILE_QUERIES, QK_PADDED> query[STAGES];
  Tile<TILE_QUERIES, V_PADDED> grad_out[STAGES];
  // dS of even and odd tiles; or, where groups share rows, dS and P.
  Tile<EXCHANGES ? TILE_KEYS : 8, TILE_QUERIES> exchange[2];
  Tile<16, OWNS_HEADS ? 64 : 16 * STAGED_OCTETS> staging[WARPS];
  Staged staged;
  Statistics statistics[STAGES][GROUPS_PER_TILE];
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
    const Order& order = args.queries.order;
    if (has_new_keys) {
      prefetch_tile<TILE_KEYS, QK_WIDTH>(maps.key, order, keys);
      prefetch_tile<TILE_KEYS, V_WIDTH>(maps.value, order, keys);
    }
    constexpr int BYTES = sizeof(*shared.query) + sizeof(*shared.grad_out) + sizeof(*shared.statistics);
    shared.queries.send(n, has_tile ? BYTES : 0, [&](u32 stage, Barrier& done) {
      if (has_tile) {
        load_tile(shared.query[stage], maps.query, order, {step.b, step.h, step.q}, done);
        load_tile(shared.grad_out[stage], maps.grad_out, order, {step.b, step.h, step.q}, done);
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
        load_tile(shared.key, maps.key, order, keys, done);
        load_tile(shared.value, maps.value, order, keys, done);
      });
    }
  }
}

// The statistics of a thread's columns. A product of two shared tiles takes all of shared memory's bandwidth, and a
// load beside it waits for hundreds of cycles, so those that fit in registers are read before the products start.
struct ColumnStatistics {
  const float *shared_log_sums, *shared_minus_deltas;  // from the thread's first column
  float2 log_sums[COLUMNS / 8], minus_deltas[COLUMNS / 8];

  DEVICE void read(const Statistics* statistics, int warp) {
    const int first = first_column_of(warp) + lane() % 4 * 2;
    shared_log_sums = statistics->log_sum + first, shared_minus_deltas = statistics->minus_delta + first;
    UNROLL for (int octet = 0; octet < COLUMNS / 8; ++octet) {
      if (!IS_CROWDED) minus_deltas[octet] = pair_at(shared_minus_deltas, octet);
      if (PRELOADS_LOG_SUMS) log_sums[octet] = pair_at(shared_log_sums, octet);
    }
  }

  DEVICE float first_grad(int i) const { return IS_CROWDED ? minus_delta(i) : side_of(minus_deltas[i / 4], i); }
  DEVICE float minus_delta(int i) const { return side_of(pair_at(shared_minus_deltas, i / 4), i); }
  DEVICE float log_sum(int i) const {
    return side_of(PRELOADS_LOG_SUMS ? log_sums[i / 4] : pair_at(shared_log_sums, i / 4), i);
  }

 private:
  DEVICE static float side_of(float2 pair, int i) { return i % 2 ? pair.y : pair.x; }
  DEVICE static float2 pair_at(const float* first, int octet) {
    return *reinterpret_cast<const float2*>(first + octet / 8 * (sizeof(Statistics) / sizeof(float)) + octet % 8 * 8);
  }
};

// The groups ping-pong on S and dP, so that they run half a tile apart, and one's arithmetic meets the other's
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
  const ScorePingPong ping_pong;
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
      : shared(shared), maps(maps), args(args), masking(masking), warp(warp), group(warp / 4), ping_pong(group),
        scatters(masking.captures, args.gradients) {}

  DEVICE void run() {
    for (Step first = receive_step(); !first.is(Step::DONE); first = receive_step()) {
      fill(grad_key, 0), fill(grad_value, 0);
      if (first.kind() == SKIPPED) skip();
      else take_item();
      if (OWNS_HEADS && first.kind() == SKIPPED && first.is(Step::LAST_VISIT)) {
        const float zeros[4 * DQ_OCTETS] = {};
        write_grad_query(first, zeros);
        continue;
      }
      const Row row{first.b, part_of(first), first.kv() + first_row_of(warp)};
      write_rows(maps.grad_value, row, grad_value, 1);
      write_rows(maps.grad_key, row, grad_key, args.queries.scale);
      if (IS_REPEATABLE) flush_scatters();  // which item a block takes next does not repeat
    }
    flush_scatters();
    reclaim_staging();
  }

 private:
  DEVICE void skip() { signal_exchange(), await_exchange(), shared.queries.release(n++); }

  // Each head group, and each split of its queries, has a part of dK and dV to itself.
  DEVICE int part_of(Step step) const {
    const Schedule& schedule = args.schedule;
    const u32 head_group = step.h / schedule.heads_per_group;
    return OWNS_HEADS ? head_group * schedule.splits + u32(step.q) / TILE_QUERIES / schedule.split_tiles : head_group;
  }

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
    const Bits kept = args.dropout.kept(Fragment(masking.blocks, step, warp), args.queries.heads);
    mma_wait<0>(), pin(tile.scores), pin(tile.grads);
    if (step.kind() == FULL) differentiate<false, false>(kept);
    else if ((SCORE_NEEDS_CLAMP || SCATTERS) && step.kind() == MIXED) differentiate<true, true>(kept);
    else differentiate<true, false>(kept);

    float grad_query[4 * DQ_OCTETS];
    if (OWNS_HEADS) resume_grad_query(step, grad_query);
    if constexpr (GROUPS_SHARE_ROWS) start_gradients_of_shared_keys();
    else start_gradients_of_own_keys();
    if constexpr (SUMS_QUERIES) finish_with_queries(step, grad_query);
    else finish_without_queries();
    return !step.is(Step::LAST);
  }

  DEVICE void finish_with_queries(Step step, float (&grad_query)[4 * DQ_OCTETS]) {
    if (IS_CROWDED) await_key_gradients<0>();
    start_grad_query(grad_query);
    start_bias_tile(n + 1);
    scatters.each([&](auto& scatter) { add_to_matrix(scatter, shared.exchange[n % 2], masking.blocks, step, warp); });
    if (!IS_CROWDED) await_key_gradients<1>();
    shared.queries.release(n++);
    preview<true>();
    mma_wait<0>(), pin(grad_query);
    if (!OWNS_HEADS) stage_grad_query(step, grad_query);
    else if (step.is(Step::LAST_VISIT)) write_grad_query(step, grad_query);
    else suspend_grad_query(step, grad_query);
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

  // A bias tile takes longer to arrive than the scores take, so it starts before the rest of the `preview`.
  DEVICE void start_bias_tile(u32 tile) {
    if (!HAS_BIAS_TILE) return;
    shared.queries.receive(tile);
    shared.staged.start_bias_tile(masking, shared.steps[tile % STAGES], warp);
  }

  template <bool HAS_STARTED_BIAS = false> DEVICE void preview() {
    next = receive_step();
    visibility = masking.visibility(next, warp);
    if (!HAS_STARTED_BIAS) start_bias_tile(n);
    shared.staged.hoisted[warp].fill(masking.captures, Fragment(masking.blocks, next, warp), args.queries.scale);
    columns.read(shared.statistics[n % STAGES], warp);
  }

  // Starts S = K Q^T, and dP = V dO^T on top of each query's `minus_delta`.
  DEVICE void start_scores() {
    UNROLL for (int i = 0; i < SCORES; ++i) tile.grads[i] = SOFTMAX ? columns.first_grad(i) : 0;
    pin(tile.grads);
    const int row = GROUPS_SHARE_ROWS ? 0 : 64 * group, column = first_column_of(warp);
    const Operand key(shared.key, row), value(shared.value, row);
    ping_pong.await();
    start_dot_rows<QK_WIDTH>(tile.scores, key, Operand(shared.query[n % STAGES], column));
    start_dot_rows<V_WIDTH>(tile.grads, value, Operand(shared.grad_out[n % STAGES], column), true);
    ping_pong.pass();
  }

  template <bool HIDES, bool CLAMPED> DEVICE void differentiate(Bits kept) {
    const Fragment fragment(masking.blocks, next, warp);
    const float scale = args.queries.scale;
    const StagedTile staged = shared.staged.finish_fill(warp);
    tile.find<HIDES, CLAMPED>(masking.captures, fragment, visibility, kept, staged, columns, scale,
                              args.dropout.gain);
    scatters.each([&](auto& scatter) { scatter.template add<CLAMPED>(fragment, tile.grads, tile.scores, scale); });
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
    const Operand grad_scores(shared.exchange[GROUPS_SHARE_ROWS ? 0 : n % 2], 0, row_half);
    if (OWNS_HEADS) pin(grad_query);
    if constexpr (IS_CROWDED) {
      start_dot_columns<TILE_KEYS>(slice<0, 32>(grad_query), grad_scores, Operand(shared.key, 0, group), false);
      start_dot_columns<TILE_KEYS>(slice<32, 16>(grad_query), grad_scores, Operand(shared.key, 0, 2, 32 * group), false);
    } else {
      const Operand keys(shared.key, 0, column_half * DQ_OCTETS / 8);
      start_dot_columns<TILE_KEYS>(grad_query, grad_scores, keys, OWNS_HEADS);
    }
  }

  // Each group has a barrier for even tiles and one for odd ones, since the other may be a whole signal ahead.
  DEVICE void signal_exchange() {
    if (GROUPS > 1) named_arrive(EXCHANGE_BARRIERS + n % 2 * 2 + (1 - group), 32 * WARPS);
  }
  DEVICE void await_exchange() { named_sync(EXCHANGE_BARRIERS + n % 2 * 2 + group, 32 * WARPS); }

  DEVICE WarpSum& staged_sum() const { return reinterpret_cast<WarpSum*>(args.sums + staged_group)[warp]; }

  // The TMA adds what fits in the staging buffer. Atomics, which are slower, add the rest.
  DEVICE void stage_grad_query(Step step, const float (&x)[4 * DQ_OCTETS]) {
    staged_group = args.queries.group_of(step.b, step.h, step.q);
    auto* staging = reinterpret_cast<float4(*)[32]>(&shared.staging[warp]);
    reclaim_staging();
    UNROLL for (int i = 0; i < DQ_OCTETS; ++i) {
      const float4 octet{x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]};
      if (i < STAGED_OCTETS) staging[i][lane()] = octet;
      else if (i < used_octets(warp)) add_atomically(staged_sum().elements[i][lane()], octet);
    }
  }

  // Its fence waits for the staging stores, so it is best called while products are running.
  DEVICE void send_grad_query() {
    if (!SUMS_QUERIES || OWNS_HEADS) return;
    const int bytes = min(used_octets(warp), STAGED_OCTETS) * sizeof(*WarpSum::elements);
    if (publish_staging() && bytes) add_floats(&staged_sum(), &shared.staging[warp], bytes), commit_stores();
    __syncwarp();
  }

  // Only this thread ever touches these elements, so they need no atomics and no fence.
  DEVICE float4 (*own_sum(Step step) const)[32] {
    const Schedule& schedule = args.schedule;
    const u32 head = blockIdx.x * schedule.heads_per_group + step.h % schedule.heads_per_group;
    const u32 tile = head * schedule.split_tiles + (u32(step.q) / TILE_QUERIES & schedule.split_tiles - 1);
    return reinterpret_cast<WarpSum*>(args.sums)[tile * WARPS + warp].elements;
  }

  DEVICE void resume_grad_query(Step step, float (&x)[4 * DQ_OCTETS]) const {
    const auto sum = own_sum(step);
    UNROLL for (int i = 0; i < DQ_OCTETS; ++i) {
      const float4 octet = step.is(Step::FIRST_VISIT) || i >= used_octets(warp) ? float4{} : __ldcg(&sum[i][lane()]);
      x[4 * i] = octet.x, x[4 * i + 1] = octet.y, x[4 * i + 2] = octet.z, x[4 * i + 3] = octet.w;
    }
  }

  DEVICE void suspend_grad_query(Step step, const float (&x)[4 * DQ_OCTETS]) const {
    const auto sum = own_sum(step);
    UNROLL for (int i = 0; i < DQ_OCTETS; ++i) {
      if (i < used_octets(warp)) __stcg(&sum[i][lane()], float4{x[4 * i], x[4 * i + 1], x[4 * i + 2], x[4 * i + 3]});
    }
  }

  DEVICE void write_grad_query(Step step, const float (&x)[4 * DQ_OCTETS]) {
    const int row = 16 * (DQ_IS_SPLIT_BY_ROWS ? warp : warp % 4), chunk = DQ_IS_SPLIT_BY_ROWS ? 0 : group;
    if (row < TILE_QUERIES) write_rows(maps.grad_query, {step.b, step.h, step.q + row}, x, args.queries.scale, chunk);
  }

  template <int N>
  DEVICE void write_rows(const TensorMap& map, Row first, const float (&rows)[N], float scale, int chunk = 0) {
    u32 pairs[N / 2];
    UNROLL for (int i = 0; i < N / 2; ++i) pairs[i] = pack(rows[2 * i] * scale, rows[2 * i + 1] * scale);
    store_rows(Box(map, args.queries.order, first), shared.staging[warp], pairs, GROUPS_SHARE_ROWS ? group * N / 32 : chunk);
  }
};

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void backward(
    const __grid_constant__ Maps maps, const __grid_constant__ Arguments args,
    const __grid_constant__ Masking masking) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0) shared.queue.channel.init(1), shared.keys.init(WARPS), shared.queries.init(WARPS);
  take_roles(shared.queue, args.schedule, masking, [&] { run_loader(shared, maps, args); },
             [&](int warp) { Consumer(shared, maps, args, masking, warp).run(); });
}
