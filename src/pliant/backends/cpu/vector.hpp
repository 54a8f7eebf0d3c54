// The vector layer: the compiler's own vector types, at the processor's width.
#pragma once
#include "config.h"  // generated: Real, INDEXED, and the sizes of partition.py
#include "floats.hpp"

// For what is called seldom enough that a second copy would only lengthen the build.
#define OUTLINED __attribute__((noinline))

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64, REGISTERS = 32;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int VECTOR_BYTES = 16, REGISTERS = 32;
#else
constexpr int VECTOR_BYTES = 16, REGISTERS = 16;
#endif

constexpr int LANES = VECTOR_BYTES / sizeof(Real);
constexpr Real INFINITE = infinity();

template <class T> struct VectorOf { typedef T type __attribute__((vector_size(LANES * sizeof(T)))); };
template <class T> using Vector = typename VectorOf<T>::type;
typedef Vector<Real> Reals;
typedef decltype(Reals{} < Reals{}) Truths;

template <> struct Format<Reals> : Format<Real> { typedef Vector<Format<Real>::Bits> Bits; };

template <class T> INLINE T min(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T max(T a, T b) { return a > b ? a : b; }  // `b`, if either is NaN
template <class T> constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
template <class T> constexpr T round_up(T a, int step) { return ceil_div<T>(a, step) * step; }

template <class T> INLINE Vector<T> splat(T x) { return x - Vector<T>{}; }

template <class T> INLINE Vector<T> load(const T* from) {
  Vector<T> x;
  __builtin_memcpy(&x, from, sizeof x);
  return x;
}

// Through a vector type and not by memcpy, which could alias anything and would make loops reload their pointers.
template <class T> INLINE void store(T* to, Vector<T> x) {
  typedef T Unaligned __attribute__((vector_size(sizeof x), aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = x;
}

template <class T> INLINE void fill(T* to, i64 count, T value) {
  for (i64 i = 0; i < count; ++i) to[i] = value;
}

INLINE bool any(Truths truths) {
  struct Words { u64 word[VECTOR_BYTES / 8]; };
  u64 merged = 0;
  for (const u64 word : bit_cast<Words>(truths).word) merged |= word;
  return merged;
}

INLINE Real sum_of_lanes(Reals x) {
  Real sums[LANES];
  store(sums, x);
  UNROLLED for (int half = LANES / 2; half; half /= 2)
    UNROLLED for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  return sums[0];
}

// Alternates the lanes of `a` and `b`, from lane FIRST of each.
template <int FIRST, class V, int... LANE> INLINE V zip(V a, V b) {
  constexpr int next = sizeof...(LANE) / 2 + FIRST;
  if constexpr (sizeof...(LANE) < LANES) return zip<FIRST, V, LANE..., next, next + LANES>(a, b);
#ifdef __clang__
  else return __builtin_shufflevector(a, b, LANE...);
#else
  else return __builtin_shuffle(a, b, Truths{LANE...});
#endif
}

// Transposes a square of LANES vectors. Each perfect shuffle moves one bit of the row number into the lane number.
template <class T> INLINE void transpose_square(const T* from, i64 from_pitch, T* to, i64 to_pitch) {
  Vector<T> rows[LANES], shuffled[LANES];
  UNROLLED for (int i = 0; i < LANES; ++i) rows[i] = load(from + i * from_pitch);
  UNROLLED for (int bit = 0; bit < __builtin_ctz(LANES); ++bit) {
    UNROLLED for (int i = 0; i < LANES / 2; ++i) {
      shuffled[2 * i] = zip<0>(rows[i], rows[i + LANES / 2]);
      shuffled[2 * i + 1] = zip<LANES / 2>(rows[i], rows[i + LANES / 2]);
    }
    UNROLLED for (int i = 0; i < LANES; ++i) rows[i] = shuffled[i];
  }
  UNROLLED for (int i = 0; i < LANES; ++i) store(to + i * to_pitch, rows[i]);
}
