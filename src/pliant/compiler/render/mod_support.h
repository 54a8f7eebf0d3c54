// Helpers for rendered mods on every target: PyTorch's integer semantics, free of undefined behaviour and of traps.
// A target defines MOD_FUNCTION first. Afterwards it adds `fetch`, `scattered`, `fit`, and the float functions of the
// namespaces `exact` and `fast`; `fast` is for float32 values computed from the score, and may approximate.
#pragma once

typedef int i32;
typedef long long i64;
typedef unsigned u32;
typedef unsigned long long u64;
struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

// The type in which arithmetic wraps.
template <class T> struct Ring { typedef T type; };
template <> struct Ring<i32> { typedef u32 type; };
template <> struct Ring<i64> { typedef u64 type; };
template <class T> MOD_FUNCTION typename Ring<T>::type ring(T x) { return x; }

template <class T> MOD_FUNCTION T add(T a, T b) { return ring(a) + ring(b); }
template <class T> MOD_FUNCTION T sub(T a, T b) { return ring(a) - ring(b); }
template <class T> MOD_FUNCTION T mul(T a, T b) { return ring(a) * ring(b); }
template <class T> MOD_FUNCTION T neg(T a) { return -ring(a); }
template <class T> MOD_FUNCTION T absolute(T a) { return a < 0 ? neg(a) : a + T(0); }  // adding zero clears -0.0's sign
template <class T> MOD_FUNCTION T minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> MOD_FUNCTION T maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }

template <class T> MOD_FUNCTION T invert(T a) { return ~a; }
MOD_FUNCTION bool invert(bool a) { return !a; }
template <class T> MOD_FUNCTION T shift_left(T a, T by) { return ring(by) < 8 * sizeof(T) ? ring(a) << by : 0; }
template <class T> MOD_FUNCTION T shift_right(T a, T by) {
  return a >> (ring(by) < 8 * sizeof(T) ? by : T(8 * sizeof(T) - 1));
}

// No divisor is zero. Dividing the most negative number by -1 would trap on x86. A branch around the division would
// keep a compiler from sharing it between the scores of a row, and a kernel would take a minute to compile.
template <class T> MOD_FUNCTION T harmless(T divisor) { return divisor == -1 ? T(1) : divisor; }
template <class T> MOD_FUNCTION T unsigned_divide(T a, T b) { return ring(a) / ring(b); }
template <class T> MOD_FUNCTION T unsigned_remainder(T a, T b) { return ring(a) % ring(b); }
template <class T> MOD_FUNCTION T truncate_divide(T a, T b) { return (b == -1 ? neg(a) : a) / harmless(b); }
template <class T> MOD_FUNCTION T truncate_remainder(T a, T b) { return a % harmless(b); }
template <class T> MOD_FUNCTION bool rounds_down(T rest, T b) { return (rest != 0) & ((rest ^ b) < 0); }
template <class T> MOD_FUNCTION T floor_divide(T a, T b) {
  return truncate_divide(a, b) - rounds_down(truncate_remainder(a, b), b);
}
template <class T> MOD_FUNCTION T floor_remainder(T a, T b) {
  const T rest = truncate_remainder(a, b);
  return rounds_down(rest, b) ? rest + b : rest;
}

template <class T> MOD_FUNCTION T integer_power(T base, T exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  T power = 1;
  for (auto bits = ring(exponent); bits; bits >>= 1, base = mul(base, base))
    if (bits & 1) power = mul(power, base);
  return power;
}

namespace exact {
MOD_FUNCTION i32 pow(i32 a, i32 b) { return integer_power(a, b); }
MOD_FUNCTION i64 pow(i64 a, i64 b) { return integer_power(a, b); }
MOD_FUNCTION i32 fmod(i32 a, i32 b) { return truncate_remainder(a, b); }
MOD_FUNCTION i64 fmod(i64 a, i64 b) { return truncate_remainder(a, b); }
}  // namespace exact
