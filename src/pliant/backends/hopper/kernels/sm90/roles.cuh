// How the warps of a persistent block divide its work.
#pragma once
#include "gather.cuh"
#include "head_schedule.cuh"
#include "masking.cuh"
#include "matrix.cuh"

// From the scheduler to the loader. It is short, because drawing items late keeps the blocks' loads even.
struct StepQueue {
  static constexpr int LENGTH = 2;
  Step steps[LENGTH];
  Channel<LENGTH> channel;

  DEVICE void push(u32 n, Step step) { channel.send(n, 0, [&](u32 slot, Barrier&) { steps[slot] = step; }); }
  DEVICE Step pop(u32 n) {
    channel.receive(n);
    const Step step = steps[n % LENGTH];
    if (GATHERS) channel.release(n);
    else channel.emptied[n % LENGTH].arrive();
    return step;
  }
};

// The host checks that a block starts with its whole share of the register file, for the roles to divide.
constexpr int THREADS = 128 * (1 + GROUPS), ROLE_REGISTERS = 65536 / (BLOCKS * THREADS) / 8 * 8 * (1 + GROUPS);
constexpr int LEAST_FOR_PRODUCERS = GATHERS && !IS_LATENT ? 40 : 24;
constexpr int CONSUMER_REGISTERS = (ROLE_REGISTERS - LEAST_FOR_PRODUCERS) / GROUPS / 8 * 8;
constexpr int PRODUCER_REGISTERS = ROLE_REGISTERS - GROUPS * CONSUMER_REGISTERS;
constexpr bool MOVES_REGISTERS = BLOCKS * THREADS > 256;  // or every thread has as many as it can address

template <class Shared> DEVICE Shared& dynamic_shared() {
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

struct Idle { DEVICE void operator()(int) const {} };

// The first warpgroup has the scheduler, the loader and two warps that may assist. In a kernel that GATHERS, those two
// are the loaders. The group gives its registers to the others, which consume. Thread 0 must have initialised the
// channels.
template <class Load, class Consume, class Assist = Idle>
DEVICE void take_roles(StepQueue& queue, const Schedule& schedule, const Masking& masking, Load load, Consume consume,
                       Assist assist = {}) {
  fence_async();
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32) - 4;
  if (warp < 0) {
    if constexpr (MOVES_REGISTERS) give_up_registers<PRODUCER_REGISTERS>();
    if (warp >= -2) return GATHERS ? load() : assist(warp + 2);
    if (warp == -4 && is_leader()) {
      if constexpr (OWNS_HEADS) run_head_scheduler(queue, schedule, masking.lists, masking.blocks);
      else run_scheduler(queue, schedule, masking.lists, masking.blocks);
    }
    if (!GATHERS && warp == -3 && is_leader()) load();
  } else {
    if constexpr (MOVES_REGISTERS) take_registers<CONSUMER_REGISTERS>();
    consume(warp);
  }
}

// The consumer groups alternate at the tensor cores, so that one's arithmetic runs beside another's products.
template <int PLAYERS = GROUPS> struct PingPong {
  static constexpr int FIRST_BARRIER = 1, END_BARRIER = FIRST_BARRIER + PLAYERS;  // barrier 0 is the whole block's
  const int group;

  DEVICE PingPong(int group) : group(group) {
    if (group == PLAYERS - 1) pass();
  }
  DEVICE void await() const {
    if (PLAYERS > 1) named_sync(FIRST_BARRIER + group, 256);
  }
  DEVICE void pass() const {
    if (PLAYERS > 1) named_arrive(FIRST_BARRIER + (group + 1) % PLAYERS, 256);
  }
};
