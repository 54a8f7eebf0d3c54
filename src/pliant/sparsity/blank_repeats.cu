// Blanks each but the first of equal entries in the lists of an index mask. Runs on any NVIDIA GPU.
#include "mod_support.cuh"

constexpr int BLANK = -1;
constexpr int LONGEST_RUN = 4096;  // entries, which with their hash tables fill the static shared memory

// A block takes a `run` of entries, which is a whole number of lists.
struct Lists {
  int* entries;
  i64 total;
  int count, run;
};

// Each list has a hash table with linear probing, at most half full. A slot holds the first place seen of one entry.
struct Tables {
  int entries[LONGEST_RUN], places[2 * LONGEST_RUN];

  // Adds a place. If its entry was known, returns the later of the two places, so any order of calls spares the first.
  MOD_FUNCTION int insert(int place, int count) {
    const int entry = entries[place], size = 2 * count;
    int* table = places + place / count * size;
    for (int slot = __umulhi(entry * 0x9e3779b9u, size);; slot = slot + 1 < size ? slot + 1 : 0) {
      const int held = atomicCAS(table + slot, BLANK, place);
      if (held == BLANK) return BLANK;
      if (entries[held] == entry) return max(atomicMin(table + slot, place), place);
    }
  }
};

extern "C" __global__ void blank_repeats(const __grid_constant__ Lists lists) {
  __shared__ Tables tables;
  const i64 start = i64(blockIdx.x) * lists.run;
  const int length = min(i64(lists.run), lists.total - start);
  for (int place = threadIdx.x; place < length; place += blockDim.x) {
    tables.entries[place] = lists.entries[start + place];
    tables.places[2 * place] = tables.places[2 * place + 1] = BLANK;
  }
  __syncthreads();
  for (int place = threadIdx.x; place < length; place += blockDim.x) {
    const int repeat = tables.entries[place] == BLANK ? BLANK : tables.insert(place, lists.count);
    if (repeat != BLANK) lists.entries[start + repeat] = BLANK;
  }
}
