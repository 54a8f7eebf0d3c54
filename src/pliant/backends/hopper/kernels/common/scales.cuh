// What one step of an int8 or e4m3 copy stands for. quantize.cuh writes these, and the 8-bit kernel reads them.
#pragma once
#include "warp.cuh"

struct Scales {
  float2* queries;  // [batch][head][place]: the step, and the offset of the query's scores
  float4* keys;     // [batch of keys][head of keys][tile]: the steps of the keys and of the values, padded for the TMA
  int heads, kv_heads, query_tiles, key_tiles;

  DEVICE float2& of_query(int b, int h, int place) const { return queries[i64(b * heads + h) * query_tiles * 128 + place]; }
  DEVICE float4& of_keys(int b, int h, int tile) const { return keys[(b * kv_heads + h) * key_tiles + tile]; }
};
