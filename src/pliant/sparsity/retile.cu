// Restates a mask's planes in smaller blocks, or with the tokens in another order. Runs on any NVIDIA GPU.
#include "mod_support.cuh"

constexpr int MAX_WORDS = 128;  // of a row of the given planes

struct Planes {
  uint2* data;
  int rows, words, q_size, kv_size;
};

struct Retiling {
  Planes given, made;
  const uint2* of_mod;  // laid out as `made`, but perhaps with one slice for all: what the mod decides
  const int* tokens;    // the token in each place, or -1 in a gap. Null if the order stays
  int columns, mod_slices;
  int is_whole_mod;  // whether a block that is full in `of_mod` hides nothing
};

// What holds in any, or in all, of some blocks of the given planes.
struct Covered {
  u32 any_live = 0, any_full = 0, all_live = ~0u, all_full = ~0u;

  MOD_FUNCTION void add(Covered other, int shift = 0) {
    any_live |= other.any_live >> shift, any_full |= other.any_full >> shift;
    all_live &= other.all_live >> shift, all_full &= other.all_full >> shift;
  }
};

// Visits the given blocks that hold a new block's tokens, and returns whether it has no gap. In the given order, a new
// block lies within one.
template <class Visit> MOD_FUNCTION bool visit_blocks(const int* tokens, int block, int size, int given_size, Visit visit) {
  if (!tokens) return visit(block * size / given_size), true;
  bool is_whole = true;
  for (int i = 0, last = -1; i < size; ++i) {
    const int token = tokens[block * size + i];
    if (token < 0) is_whole = false;
    else if (token / given_size != last) visit(last = token / given_size);
  }
  return is_whole;
}

// A block of threads makes one row. It first folds the given rows that hold its queries into one.
extern "C" __global__ void retile(const __grid_constant__ Retiling r) {
  __shared__ char memory[MAX_WORDS * sizeof(Covered)] __attribute__((aligned(16)));
  Covered* folded = reinterpret_cast<Covered*>(memory);
  const i64 slice = blockIdx.x / r.made.rows;
  const int row = blockIdx.x % r.made.rows;
  bool is_broken = false;  // thread 0 knows. Each query of the row then gives NaN
  for (int word = threadIdx.x; word < r.given.words; word += blockDim.x) {
    Covered covered;
    const bool is_whole = visit_blocks(r.tokens, row, r.made.q_size, r.given.q_size, [&](int given_row) {
      const uint2 bits = r.given.data[(slice * r.given.rows + given_row) * r.given.words + word];
      covered.add({bits.x, bits.x & bits.y, bits.x, bits.x & bits.y});
      is_broken |= word == 0 && (bits.y & ~bits.x & 1);
    });
    if (!is_whole) covered.all_full = 0;
    folded[word] = covered;
  }
  __syncthreads();
  for (int column = threadIdx.x; column < 32 * r.made.words; column += blockDim.x) {
    Covered covered;
    const auto fold = [&](int given) { covered.add(folded[given / 32], given % 32); };
    const bool is_whole = column < r.columns && visit_blocks(r.tokens, column, r.made.kv_size, r.given.kv_size, fold);
    const uint2 of_mod = r.of_mod[(slice % r.mod_slices * r.made.rows + row) * r.made.words + column / 32];
    const bool live = (covered.any_full | covered.any_live & of_mod.x >> column % 32) & 1;
    const bool full = (is_whole & covered.all_full | r.is_whole_mod & covered.all_live & of_mod.y >> column % 32) & 1;
    const bool is_mark = is_broken && column == 0;
    const uint2 bits{__ballot_sync(WHOLE_WARP, live && !is_mark), __ballot_sync(WHOLE_WARP, (live && full) || is_mark)};
    if (column % 32 == 0) r.made.data[i64(blockIdx.x) * r.made.words + column / 32] = bits;
  }
}
