// The one matrix product that both passes are made of: C = A B or C += A B, in register tiles.
//
// Operands are made of words. A word is one Real, or, where the processor has bfloat16 dot products, two bfloat16
// numbers that are both summed over. Words of A are broadcast; B and C are read a vector at a time.
#pragma once
#include "vector.hpp"
#include "pass.h"  // generated: Stored, IS_BFLOAT16, HAS_AMX, SOFTMAX

#if defined(__AVX512BF16__) || defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
constexpr bool PAIRED = IS_BFLOAT16;
#else
constexpr bool PAIRED = false;
#endif
constexpr bool ON_AMX = PAIRED && HAS_AMX;

// A summed dimension is padded with zeros to whole steps.
constexpr int PER_WORD = PAIRED ? 2 : 1, DEPTH_STEP = PAIRED ? 2 * LANES : 1;
constexpr int words_in(int numbers) { return round_up(numbers, DEPTH_STEP) / PER_WORD; }

struct Matrix {
  Real* data;
  i64 pitch;

  INLINE Real* operator[](i64 row) const { return data + row * pitch; }
  INLINE Matrix from(i64 row, i64 column = 0) const { return {data + row * pitch + column, pitch}; }
};

// A left operand, which may lie either way round.
struct Left {
  const Real* data;
  i64 row_step, depth_step;

  INLINE Left from(int row, int word = 0) const {
    return {data + row * row_step + word * depth_step, row_step, depth_step};
  }
};
INLINE Left left(Matrix a) { return {a.data, a.pitch, 1}; }

enum Mode { SET, ADD };

struct Product {
  Left a;
  Matrix b, c;
  int words;  // in the summed dimension
  Mode mode;
  // A narrow product has time to spare, and its next A waits on memory. So it prefetches as many numbers from here.
  const Stored* next = nullptr;

  INLINE Product from(int row, int column) const {
    const Stored* const ahead = next ? next + row * words * PER_WORD : nullptr;
    return {a.from(row), b.from(0, column), c.from(row, column), words, mode, ahead};
  }
};

INLINE Reals multiply_add(Reals a, Reals b, Reals sum) {
  if constexpr (!PAIRED) sum += a * b;
#ifdef __aarch64__
  else asm("bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
#else
  else asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
  return sum;
}

// Each tile is summed from zero and only then added to C, which keeps the rounding error of a long row small.
template <int ROWS, int VECTORS> INLINE void multiply_in_registers(const Product p) {
  Reals sums[ROWS][VECTORS] = {};
  const Real *a = p.a.data, *b = p.b.data;
  _Pragma("GCC unroll 2") for (int word = 0; word < p.words; ++word, a += p.a.depth_step, b += p.b.pitch) {
    if (VECTORS == 1 && p.next) __builtin_prefetch(p.next + word * ROWS * PER_WORD, 0, 2);
    UNROLLED for (int i = 0; i < ROWS; ++i) {
      const Reals broadcast = splat(a[i * p.a.row_step]);
      UNROLLED for (int j = 0; j < VECTORS; ++j) sums[i][j] = multiply_add(broadcast, load(b + j * LANES), sums[i][j]);
    }
  }
  UNROLLED for (int i = 0; i < ROWS; ++i) {
    UNROLLED for (int j = 0; j < VECTORS; ++j) {
      Real* const to = p.c[i] + j * LANES;
      store(to, p.mode == ADD ? sums[i][j] + load(to) : sums[i][j]);
    }
  }
}

// Intel's matrix unit has eight registers of 16 rows by 16 words. Here 0 to 3 hold C, 4 and 5 A, and 6 and 7 B.
namespace amx {
constexpr int SIDE = 16;

template <int TILE> INLINE void load(const Real* from, i64 pitch) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(pitch), "i"(TILE) : "memory");
}

template <int ROWS, int VECTORS, int TILE = 0, class Step> INLINE void for_each_tile(Step step) {
  struct Place { enum { tile = TILE, row = TILE / VECTORS, column = TILE % VECTORS }; };
  step(Place{});
  if constexpr (TILE + 1 < ROWS * VECTORS) for_each_tile<ROWS, VECTORS, TILE + 1>(step);
}

template <int ROWS, int VECTORS> INLINE void multiply(const Product p) {
  for_each_tile<ROWS, VECTORS>([&](auto at) {
    if (p.mode == ADD) load<at.tile>(p.c[at.row * SIDE] + at.column * SIDE, p.c.pitch);
    else asm volatile("tilezero %%tmm%c0" ::"i"(at.tile));
  });
  for (int word = 0; word < p.words; word += SIDE) {
    for_each_tile<ROWS, VECTORS>([&](auto at) {
      if (at.column == 0) load<4 + at.row>(p.a.from(at.row * SIDE, word).data, p.a.row_step);
      if (at.row == 0) load<6 + at.column>(p.b[word] + at.column * SIDE, p.b.pitch);
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(at.tile), "i"(4 + at.row), "i"(6 + at.column));
    });
  }
  for_each_tile<ROWS, VECTORS>([&](auto at) {
    Real* const to = p.c[at.row * SIDE] + at.column * SIDE;
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(p.c.pitch), "i"(at.tile) : "memory");
  });
}

// Shapes this thread's registers while it lives.
template <bool USED> struct Lease {};
template <> struct Lease<true> {
  struct Shapes {
    unsigned char palette = 1, reserved[15] = {};
    unsigned short bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    unsigned char rows[16] = {SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE};
  } shapes;

  Lease() { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
  ~Lease() { asm volatile("tilerelease"); }
};
}  // namespace amx

// Six rows fill three quarters of the registers with sums. What they leave over goes to smaller tiles.
template <int VECTORS, int ROWS = VECTORS == 1 ? 8 : 6> INLINE void multiply_rows(const Product p, int row, int rows) {
  for (; row + ROWS <= rows; row += ROWS) multiply_in_registers<ROWS, VECTORS>(p.from(row, 0));
  if constexpr (ROWS > 1) multiply_rows<VECTORS, (ROWS > 4 ? 4 : 1)>(p, row, rows);
}

// A panel of B stays in the first cache while A streams past it.
template <int VECTORS> INLINE void multiply_panels(const Product p, int rows, int column, int columns) {
  for (; column + (VECTORS - 1) * LANES < columns; column += VECTORS * LANES) {
    int row = 0;
    if constexpr (ON_AMX) {
      for (; row + 2 * amx::SIDE <= rows; row += 2 * amx::SIDE) amx::multiply<2, VECTORS>(p.from(row, column));
      for (; row + amx::SIDE <= rows; row += amx::SIDE) amx::multiply<1, VECTORS>(p.from(row, column));
    }
    multiply_rows<VECTORS>(p.from(0, column), row, rows);
  }
  if constexpr (VECTORS > 1) multiply_panels<VECTORS / 2>(p, rows, column, columns);
}

// `columns` is rounded up to whole vectors.
OUTLINED static void multiply(const Product& product, int rows, int columns) {
  multiply_panels<ON_AMX ? 2 : REGISTERS / 8>(product, rows, 0, columns);
}
