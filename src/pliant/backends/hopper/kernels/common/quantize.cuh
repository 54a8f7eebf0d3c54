// Makes the 8-bit copies of queries, keys and values.
//
// Keys lose their mean, which each query gets back as an offset of its scores. Then each channel is balanced, so that
// an outlier is as large among the keys as among the queries. Any mean and balance leave the scores as they are, so a
// sample will do. Queries become int8 by row, keys int8 by tile, and values e4m3 by tile.
//
// A head that 8 bits cannot hold `falls_back` to the 16-bit kernel: one with a number that is not finite, or with a
// row that the rest of its tile would swamp, as junk in padding does.
#pragma once
#include "element.cuh"
#include "order.cuh"
#include "rows.cuh"
#include "scales.cuh"

constexpr int QUANTIZING_THREADS = 256, SAMPLES = 128;

struct Balance { float mean[256], gain[256]; };

struct Quantizing {
  Rows query, key, value, query_copy, key_copy, value_copy;
  Order order;
  Scales scales;
  Balance* balances;  // [batch of keys][head of keys]
  int* falls_back;    // [batch][head]
  int batch, kv_batch, kv_len;
};

template <class T, class Join> DEVICE T across_block(T of_warp, Join join) {
  __shared__ T parts[QUANTIZING_THREADS / 32];
  __syncthreads();
  parts[threadIdx.x / 32] = of_warp;
  __syncthreads();
  T whole = parts[0];
  UNROLL for (int warp = 1; warp < QUANTIZING_THREADS / 32; ++warp) whole = join(whole, parts[warp]);
  return whole;
}

// The golden ratio spreads the samples over any length, and in step with no period.
DEVICE float sample(const Rows& rows, int b, int h, int length, int n) {
  const u32* pairs = reinterpret_cast<const u32*>(rows.at(b, h, __umulhi((n + 1) * 0x9E3779B9u, length)));
  const float x = threadIdx.x < 8 * rows.width ? unpack(pairs[threadIdx.x / 2], threadIdx.x % 2) : 0;
  return fabsf(x) < infinity() ? x : 0;
}

// A channel that is all but constant in the sample must not get an extreme gain.
DEVICE float root_of_size(float mean_square) {
  const float sum = across_block(warp_sum(mean_square), [](float a, float b) { return a + b; });
  return sqrtf(sqrtf(mean_square + sum / (256 * QK_WIDTH) + 1e-30f));
}

// A block takes a head of keys, and a thread a channel.
extern "C" __global__ __launch_bounds__(QUANTIZING_THREADS) void balance(const __grid_constant__ Quantizing z) {
  const int b = blockIdx.x / z.scales.kv_heads, h = blockIdx.x % z.scales.kv_heads, group = z.scales.heads / z.scales.kv_heads;
  float keys = 0, key_squares = 0, query_squares = 0;
  _Pragma("unroll 16") for (int n = 0; n < SAMPLES; ++n) {
    const float key = sample(z.key, b, h, z.kv_len, n), query = sample(z.query, b, h * group + n % group, z.order.q_len, n);
    keys += key, key_squares += key * key, query_squares += query * query;
  }
  const float mean = keys / SAMPLES, of_keys = root_of_size(fabsf(key_squares / SAMPLES - mean * mean));
  z.balances[blockIdx.x].mean[threadIdx.x] = mean;
  z.balances[blockIdx.x].gain[threadIdx.x] = of_keys / root_of_size(query_squares / SAMPLES);
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < z.batch * z.scales.heads; i += gridDim.x * blockDim.x) z.falls_back[i] = 0;
}

enum Role { QUERIES, KEYS, VALUES };

// The bits of a magnitude order as the magnitudes do, with NaN above all.
DEVICE u32 magnitude(float x) { return __float_as_uint(fabsf(x)); }
DEVICE bool is_extreme(u32 peak) { return peak && (peak < magnitude(0x1p-60f) || peak > magnitude(0x1p60f)); }
DEVICE float step_for(u32 peak, float largest) { return peak ? __uint_as_float(peak) / largest : 1; }

// A thread's part of a tile of 128 tokens. Sixteen lanes share a row, in octets of columns.
template <Role ROLE> class Quantizer {
  static constexpr int PASSES = 8, OCTETS = ((ROLE == VALUES ? VALUE_PARTS * V_WIDTH : QK_WIDTH) + 127) / 128;
  const Quantizing& z;
  const Rows& given;
  int b, h, tile, tokens[PASSES];
  float x[PASSES][8 * OCTETS], offsets[PASSES] = {};
  u32 peaks[PASSES] = {}, uncentred_peaks[PASSES] = {};

 public:
  DEVICE Quantizer(const Quantizing& z, u32 block) : z(z), given(ROLE == QUERIES ? z.query : ROLE == KEYS ? z.key : z.value) {
    const u32 tiles = ROLE == QUERIES ? z.scales.query_tiles : z.scales.key_tiles, heads = ROLE == QUERIES ? z.scales.heads : z.scales.kv_heads;
    tile = block % tiles, h = block / tiles % heads, b = block / tiles / heads;
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const int token = z.order.token_at(place_in(pass));
      tokens[pass] = token < (ROLE == QUERIES ? z.order.q_len : z.kv_len) ? token : -1;
    }
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) read(octet);
    UNROLL for (int pass = 0; pass < PASSES; ++pass) join_row(pass);
  }

  DEVICE void write_by_row() {
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      const float step = step_for(peaks[pass], 127);
      write(z.query_copy, pass, step);
      if (threadIdx.x % 16) continue;
      z.scales.of_query(b, h, place_in(pass)) = {step, offsets[pass]};
      if (is_extreme(peaks[pass])) z.falls_back[b * z.scales.heads + h] = 1;
    }
  }

  DEVICE void write_by_tile() {
    u32 own = 0;
    UNROLL for (int pass = 0; pass < PASSES; ++pass) own = max(own, peaks[pass]);
    const u32 peak = across_block(__reduce_max_sync(WHOLE_WARP, own), [](u32 a, u32 b) { return max(a, b); });
    const float step = step_for(peak, ROLE == KEYS ? 127 : 448), least = ROLE == KEYS ? 4 * step : step / 8;
    bool is_lost = is_extreme(peak);
    UNROLL for (int pass = 0; pass < PASSES; ++pass) {
      write(ROLE == KEYS ? z.key_copy : z.value_copy, pass, step);
      is_lost |= peak && uncentred_peaks[pass] && uncentred_peaks[pass] < magnitude(least);
    }
    float4& scales = z.scales.of_keys(b, h, tile);
    if (threadIdx.x == 0) (ROLE == KEYS ? scales.x : scales.y) = step;
    if (__syncthreads_or(is_lost)) mark_readers();
  }

 private:
  DEVICE int place_in(int pass) const { return 128 * tile + 16 * pass + threadIdx.x / 16; }
  DEVICE bool has(int pass, int octet) const { return tokens[pass] >= 0 && 16 * octet + threadIdx.x % 16 < given.width; }

  DEVICE void read(int octet) {
    const int column = 16 * octet + threadIdx.x % 16, kv_head = ROLE == QUERIES ? h / (z.scales.heads / z.scales.kv_heads) : h;
    const Balance& balance = z.balances[b % z.kv_batch * z.scales.kv_heads + kv_head];
    uint4 loaded[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; ++pass)
      loaded[pass] = has(pass, octet) ? __ldg(given.at(b, h, tokens[pass]) + column) : uint4{};
    UNROLL for (int i = 0; i < 8; ++i) {
      const float mean = ROLE == VALUES ? 0 : balance.mean[8 * column + i];
      const float gain = ROLE == VALUES ? 1 : ROLE == KEYS ? 1 / balance.gain[8 * column + i] : balance.gain[8 * column + i];
      UNROLL for (int pass = 0; pass < PASSES; ++pass) {
        const u32 pairs[4] = {loaded[pass].x, loaded[pass].y, loaded[pass].z, loaded[pass].w};
        const float raw = unpack(pairs[i / 2], i % 2), centred = ROLE == KEYS && has(pass, octet) ? raw - mean : raw;
        x[pass][8 * octet + i] = centred * gain, offsets[pass] += raw * mean;
        peaks[pass] = max(peaks[pass], magnitude(centred * gain));
        uncentred_peaks[pass] = max(uncentred_peaks[pass], magnitude(raw * gain));
      }
    }
  }

  DEVICE void join_row(int pass) {
    UNROLL for (int distance = 1; distance < 16; distance *= 2) {
      u32& peak = ROLE == QUERIES ? peaks[pass] : uncentred_peaks[pass];
      peak = max(peak, __shfl_xor_sync(WHOLE_WARP, peak, distance));
      if (ROLE == QUERIES) offsets[pass] += __shfl_xor_sync(WHOLE_WARP, offsets[pass], distance);
    }
  }

  DEVICE void write(const Rows& copy, int pass, float step) const {
    const float inverse = 1 / step;
    const auto packed = [&](int first) {
      const float* from = x[pass] + first;
      const float four[4] = {from[0] * inverse, from[1] * inverse, from[2] * inverse, from[3] * inverse};
      return ROLE == VALUES ? pack_e4m3(four) : pack_int8(four);
    };
    UNROLL for (int octet = 0; octet < OCTETS; ++octet) {
      if (!has(pass, octet)) continue;
      reinterpret_cast<uint2*>(copy.at(b, h, tokens[pass]))[16 * octet + threadIdx.x % 16] = {packed(8 * octet), packed(8 * octet + 4)};
    }
  }

  // Every head that reads these keys, in every batch entry that does.
  DEVICE void mark_readers() const {
    const int group = z.scales.heads / z.scales.kv_heads;
    for (int i = threadIdx.x; i < z.batch / z.kv_batch * group; i += blockDim.x)
      z.falls_back[(b + i / group) * z.scales.heads + h * group + i % group] = 1;
  }
};

// A block takes one tile: of the queries, else of the keys, else of the values.
extern "C" __global__ __launch_bounds__(QUANTIZING_THREADS) void quantize(const __grid_constant__ Quantizing z) {
  const u32 of_queries = z.batch * z.scales.heads * z.scales.query_tiles, of_keys = z.kv_batch * z.scales.kv_heads * z.scales.key_tiles;
  if (blockIdx.x < of_queries) Quantizer<QUERIES>(z, blockIdx.x).write_by_row();
  else if (blockIdx.x < of_queries + of_keys) Quantizer<KEYS>(z, blockIdx.x - of_queries).write_by_tile();
  else Quantizer<VALUES>(z, blockIdx.x - of_queries - of_keys).write_by_tile();
}
