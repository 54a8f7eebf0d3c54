// The loader of forward.cu: one thread that drives the TMA or, in a kernel that GATHERS, two whole warps.
#pragma once
#include "forward_state.cuh"

// Where a tile's keys and values lie.
struct KeyRows {
  Row first;
  RowOffsets offsets;
};

class Loader {
  Shared& shared;
  const ForwardMaps& maps;
  const ForwardArguments& args;

 public:
  DEVICE Loader(Shared& shared, const ForwardMaps& maps, const ForwardArguments& args)
      : shared(shared), maps(maps), args(args) {}

  DEVICE void run(const Blocks& blocks) {
    KeyRows keys, previous_keys;
    Step following = HAS_BIAS_TILE ? shared.queue.pop(0) : Step{};
    NO_UNROLL for (u32 n = 0, count = 0;; ++n, previous_keys = keys) {
      const Step step = HAS_BIAS_TILE ? following : shared.queue.pop(n);
      if (HAS_BIAS_TILE && !step.is(Step::DONE)) following = shared.queue.pop(n + 1);
      const Row queries{step.b, step.h, step.q};
      if (step.is(Step::FIRST)) {
        keys.first = {step.b * args.kv_batch_step, int(u32(step.h) / args.heads_per_kv_head)};
        send_queries(count++, queries);
      }
      keys.first.position = step.kv();
      if (GATHERS) keys.offsets = args.gather.locate(blocks, queries, keys.first);
      send_keys(n, step, following, keys);
      if (!IS_LATENT) send_values(n, step, previous_keys);
      if (step.is(Step::DONE)) break;
    }
    if (GATHERS) finish_copies();  // a thread must not exit while they are under way
  }

 private:
  DEVICE void send_queries(u32 count, Row first) {
    if (GATHERS && (first_gathered_row() > 0 || !is_leader())) return;
    shared.queries.send(count, shared.query->BYTES + shared.scales.QUERY_BYTES, [&](u32 stage, Barrier& done) {
      load_tile<TILE_HEADS>(shared.query[stage], maps.query, args.order, first, done);
      shared.scales.load_for_queries(stage, args.scales, first, done);
    });
  }

  DEVICE void send_keys(u32 n, Step step, Step following, const KeyRows& keys) {
    const int bytes = step.is(Step::DONE) ? 0 : shared.key->BYTES + shared.scales.KEY_BYTES;
    shared.keys.send<GATHERS>(n, bytes, [&](u32 stage, Barrier& done) {
      shared.steps[stage] = step;
      if (HAS_BIAS_TILE) shared.following[stage] = following;
      if (step.is(Step::DONE)) return;
      if (GATHERS) gather_tile(shared.key[stage], args.gather.key, keys.offsets.key);
      else load_tile(shared.key[stage], maps.key, args.order, keys.first, done);
      shared.scales.load_for_keys(stage, args.scales, keys.first, done);
    });
  }

  DEVICE void send_values(u32 n, Step step, const KeyRows& previous) {
    shared.values.loaded.send<GATHERS>(n, n ? shared.value.loaded->BYTES : 0, [&](u32 stage, Barrier& done) {
      shared.values.note(stage, step.is(Step::DONE));
      if (n && GATHERS) gather_tile(shared.value.loaded[stage], args.gather.value, previous.offsets.value);
      else if (n) load_tile(shared.value.loaded[stage], maps.value, args.order, previous.first, done);
    });
  }
};
