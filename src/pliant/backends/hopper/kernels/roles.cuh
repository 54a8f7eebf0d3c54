// How the warps of a persistent block divide its work.
#pragma once
#include "patch.cuh"

template <class Shared> DEVICE Shared& dynamic_shared() {
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// The first warpgroup has the scheduler and the loader, and gives its registers to the others, which consume. Thread 0
// must have initialised the channels.
template <class Load, class Consume>
DEVICE void take_roles(StepQueue& queue, const Schedule& schedule, const Masking& masking, Load load, Consume consume) {
  fence_async();
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32) - 4;
  if (warp < 0) {
    give_up_registers<WARPS == 8 ? 24 : 32>();
    if (warp == -4 && is_leader()) run_scheduler(queue, schedule, masking.plan, masking.blocks);
    if (warp == -3 && is_leader()) load();
  } else {
    take_registers<WARPS == 8 ? 240 : 160>();
    consume(warp);
  }
}

// The consumer groups take turns at the tensor cores, so that one's arithmetic runs beside another's products.
template <int GROUPS> struct Turns {
  static constexpr int FIRST_BARRIER = 1, END_BARRIER = FIRST_BARRIER + GROUPS;  // barrier 0 is the whole block's
  const int group;

  DEVICE Turns(int group) : group(group) {
    if (group == GROUPS - 1) pass();
  }
  DEVICE void await() const {
    if (GROUPS > 1) named_sync(FIRST_BARRIER + group, 256);
  }
  DEVICE void pass() const {
    if (GROUPS > 1) named_arrive(FIRST_BARRIER + (group + 1) % GROUPS, 256);
  }
};
