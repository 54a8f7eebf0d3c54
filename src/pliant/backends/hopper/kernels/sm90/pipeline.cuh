// Hopper's asynchronous copies and barriers, as thin wrappers over PTX.
#pragma once
#include "warp.cuh"

constexpr int ROW_BYTES = 128;
constexpr int chunks_of(int width) { return (width + 63) / 64; }

template <int ROWS, int WIDTH> struct alignas(1024) Tile {
  static constexpr int CHUNK_BYTES = ROWS * ROW_BYTES, BYTES = chunks_of(WIDTH) * CHUNK_BYTES;
  char bytes[BYTES];
};

// True in one lane of a converged warp, and always the same one.
DEVICE bool is_leader() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Puts ordinary stores to shared memory before later reads by the tensor cores or the TMA.
DEVICE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void named_sync(int id, int threads) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
DEVICE void named_arrive(int id, int threads) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory"); }
template <int N> DEVICE void give_up_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }

struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(this)), "r"(arrivals) : "memory");
  }
  DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(this)) : "memory"); }
  DEVICE void arrive_as_warp() {
    __syncwarp();
    if (is_leader()) arrive();
    __syncwarp();
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(bytes)
                 : "memory");
  }
  // Keeps the phase open until the thread's own copies so far have landed.
  DEVICE void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address_of(this)) : "memory");
  }
  DEVICE void wait(u32 parity) {
    asm volatile("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN;}"
                 ::"r"(address_of(this)), "r"(parity) : "memory");
  }
};

// Guards a ring of buffers between those that send and the warps that receive. Both sides count messages from zero, and
// message n uses buffer n % STAGES.
template <int STAGES> struct Channel {
  Barrier filled[STAGES], emptied[STAGES];

  DEVICE void init(int receivers, int senders = 1) {
    UNROLL for (int i = 0; i < STAGES; ++i) filled[i].init(senders), emptied[i].init(receivers);
  }
  // Runs `fill(stage, barrier)`. The message arrives once the TMA has copied `bytes` under that barrier, or, if it is
  // sent BY_WARPS, once their threads' own copies have landed.
  template <bool BY_WARPS = false, class Fill> DEVICE void send(u32 n, int bytes, Fill fill) {
    const u32 stage = n % STAGES;
    await_room(n);
    fill(stage, filled[stage]);
    if (BY_WARPS) filled[stage].expect_copies(), filled[stage].arrive_as_warp();
    else filled[stage].arrive_expecting(bytes);
  }
  DEVICE void await_room(u32 n) { emptied[n % STAGES].wait((n / STAGES & 1) ^ 1); }
  DEVICE void receive(u32 n) { filled[n % STAGES].wait(n / STAGES & 1); }
  DEVICE void release(u32 n) { emptied[n % STAGES].arrive_as_warp(); }
};

template <class T> DEVICE void load_whole(T& shared, const void* global, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(address_of(&shared)), "l"(global), "n"(sizeof(T)), "r"(address_of(&done)) : "memory");
}

DEVICE void add_floats(void* global, const void* shared, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               ::"l"(global), "r"(address_of(shared)), "r"(bytes) : "memory");
}

DEVICE void add_atomically(float4& global, float4 x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(&global), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
               : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until the copies that this warp's leader started have read their shared memory.
DEVICE void reclaim_staging() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
  __syncwarp();
}

// Hands what the warp wrote to the TMA. Returns whether this lane is the one to start the copies.
DEVICE bool publish_staging() {
  fence_async();
  __syncwarp();
  return is_leader();
}
