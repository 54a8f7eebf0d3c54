// dQ by itself, in three matrix products, for when its bits must repeat. A work item owns a tile of queries and walks
// the key tiles that they see, so dQ stays in registers. backward.cu then leaves it out.
#include "config.h"  // generated: sizes and policies
#include "derivative.cuh"
#include "roles.cuh"
#include "statistics.cuh"

struct Arguments {
  Schedule schedule;
  Queries queries;
  Dropout dropout;
  int heads_per_kv_head, kv_batch_step;
  Rows grad_query;
};

struct Maps { TensorMap query, key, value, grad_out; };

struct Shared {
  Tile<TILE_QUERIES, QK_WIDTH> query;
  Tile<TILE_QUERIES, V_WIDTH> grad_out;
  Tile<TILE_KEYS, QK_WIDTH> key[STAGES];
  Tile<TILE_KEYS, V_WIDTH> value[VALUE_STAGES];
  Staged staged;
  Step steps[STAGES];
  StepQueue queue;
  Channel<1> queries;    // with their output gradients
  Channel<STAGES> keys;  // with their step
  Channel<VALUE_STAGES> values;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void run_loader(Shared& shared, const Maps& maps, const Arguments& args) {
  NO_UNROLL for (u32 n = 0, count = 0;; ++n) {
    const Step step = shared.queue.pop(n);
    const Order& order = args.queries.order;
    const Row queries{step.b, step.h, step.q};
    const Row keys{step.b * args.kv_batch_step, int(u32(step.h) / args.heads_per_kv_head), step.kv()};
    if (step.is(Step::FIRST)) {
      prefetch_tile<TILE_QUERIES, QK_WIDTH>(maps.query, order, queries);
      prefetch_tile<TILE_QUERIES, V_WIDTH>(maps.grad_out, order, queries);
    }
    shared.keys.send(n, step.is(Step::DONE) ? 0 : shared.key->BYTES, [&](u32 stage, Barrier& done) {
      shared.steps[stage] = step;
      if (!step.is(Step::DONE)) load_tile(shared.key[stage], maps.key, order, keys, done);
    });
    if (step.is(Step::DONE)) return;
    shared.values.send(n, shared.value->BYTES, [&](u32 stage, Barrier& done) {
      load_tile(shared.value[stage], maps.value, order, keys, done);
    });
    if (step.is(Step::FIRST)) {
      shared.queries.send(count++, shared.query.BYTES + shared.grad_out.BYTES, [&](u32, Barrier& done) {
        load_tile(shared.query, maps.query, order, queries, done);
        load_tile(shared.grad_out, maps.grad_out, order, queries, done);
      });
    }
  }
}

// Of a thread's two rows.
struct RowStatistics {
  float log_sums[2], minus_deltas[2];

  DEVICE float log_sum(int i) const { return log_sums[half_of(i)]; }
  DEVICE float minus_delta(int i) const { return minus_deltas[half_of(i)]; }
};

// The groups ping-pong on S and dP, as in backward.cu.
class Consumer {
  Shared& shared;
  const Arguments& args;
  const Masking& masking;
  const int warp;
  const PingPong<> ping_pong;
  u32 n = 0, count = 0;  // of tiles and of items
  RowStatistics rows;
  Derivative tile;
  float grad_query[QK_WIDTH / 2];

 public:
  DEVICE Consumer(Shared& shared, const Arguments& args, const Masking& masking, int warp)
      : shared(shared), args(args), masking(masking), warp(warp), ping_pong(warp / 4) {}

  DEVICE void run() {
    for (Step first = receive_step(); !first.is(Step::DONE); ++count, first = receive_step()) {
      read_statistics(first);
      fill(grad_query, 0);
      shared.queries.receive(count);
      NO_UNROLL while (take_tile()) {}
      write_rows(first);
    }
  }

 private:
  // Returns whether the item has another tile.
  DEVICE bool take_tile() {
    const Step step = receive_step();
    const Fragment fragment(masking.blocks, step, warp);
    const Visibility visibility = masking.visibility(step, warp);
    shared.staged.start_bias_tile(masking, step, warp);
    shared.staged.hoisted[warp].fill(masking.captures, fragment, args.queries.scale);
    start_scores();
    const Bits kept = args.dropout.kept(fragment, args.queries.heads);
    mma_wait<0>(), pin(tile.scores), pin(tile.grads);
    shared.values.release(n);
    if (step.is(Step::LAST)) shared.queries.release(count);

    if (step.kind() == FULL) differentiate<false, false>(fragment, visibility, kept);
    else if (SCORE_NEEDS_CLAMP && step.kind() != PARTIAL) differentiate<true, true>(fragment, visibility, kept);
    else differentiate<true, false>(fragment, visibility, kept);
    start_weighted_sum(grad_query, tile.grad_scores, Operand(shared.key[n % STAGES]));
    mma_wait<0>(), pin(grad_query), pin(tile.grad_scores);
    shared.keys.release(n++);
    return !step.is(Step::LAST);
  }

  DEVICE Step receive_step() {
    shared.keys.receive(n);
    return shared.steps[n % STAGES];
  }

  DEVICE int query_of(Step step, int half) const { return step.q + 16 * warp + lane() / 4 + 8 * half; }

  DEVICE void read_statistics(Step step) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32 q = query_of(step, half), row = q % Statistics::QUERIES;
      const Statistics& statistics = args.queries.statistics[args.queries.group_of(step.b, step.h, q)];
      rows.log_sums[half] = statistics.log_sum[row], rows.minus_deltas[half] = statistics.minus_delta[row];
    }
  }

  // Starts S = Q K^T, and dP = dO V^T on top of each query's `minus_delta`.
  DEVICE void start_scores() {
    UNROLL for (int i = 0; i < SCORES; ++i) tile.grads[i] = SOFTMAX ? rows.minus_delta(i) : 0;
    pin(tile.grads);
    const int row = 64 * ping_pong.group;
    shared.values.receive(n);
    ping_pong.await();
    start_dot_rows<QK_WIDTH>(tile.scores, Operand(shared.query, row), Operand(shared.key[n % STAGES]));
    start_dot_rows<V_WIDTH>(tile.grads, Operand(shared.grad_out, row), Operand(shared.value[n % VALUE_STAGES]), true);
    ping_pong.pass();
  }

  template <bool HIDES, bool CLAMPED>
  DEVICE void differentiate(const Fragment& fragment, const Visibility& visibility, Bits kept) {
    const StagedTile staged = shared.staged.finish_fill(warp);
    tile.find<HIDES, CLAMPED>(masking.captures, fragment, visibility, kept, staged, rows, args.queries.scale,
                              args.dropout.gain);
  }

  // Straight from the registers: at the widest heads, shared memory has no room for staging.
  DEVICE void write_rows(Step first) {
    const float scale = first.kind() == SKIPPED ? 0 : args.queries.scale;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int token = args.queries.order.token_at(query_of(first, half));
      if (!args.queries.order.is_query(token)) continue;
      uint4* octets = args.grad_query.at(first.b, first.h, token);
      UNROLL for (int octet = 0; octet < QK_WIDTH / 8; ++octet) {
        const float* pair = grad_query + 4 * octet + 2 * half;
        if (octet < QK_WIDTH / 8 - 1 || octet < args.grad_query.width)
          reinterpret_cast<u32*>(octets + octet)[lane() % 4] = scale ? pack(pair[0] * scale, pair[1] * scale) : 0;
      }
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS) void query_gradients(
    const __grid_constant__ Maps maps, const __grid_constant__ Arguments args,
    const __grid_constant__ Masking masking) {
  Shared& shared = dynamic_shared<Shared>();
  if (threadIdx.x == 0)
    shared.queue.channel.init(1), shared.queries.init(WARPS), shared.keys.init(WARPS), shared.values.init(WARPS);
  take_roles(shared.queue, args.schedule, masking, [&] { run_loader(shared, maps, args); },
             [&](int warp) { Consumer(shared, args, masking, warp).run(); });
}
