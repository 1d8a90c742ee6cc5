// Normalises and rotates each head of queries and keys, and writes the keys and values to the KV cache.
#include "cache.cuh"
#include "formulas.cuh"

struct Heads {
  Cache cache;  // with no heads, if there are only queries
  const float *queries, *keys, *values;
  const float *query_gain, *key_gain;
  const float* value_gain;           // null if the values have no norm
  const float *frequencies, *turns;  // those of RoPE or those of Rotary, and the other null
  float* out;                        // for the queries
  float epsilon;
  int query_heads;
};

__device__ __forceinline__ void finish_values(const Heads& heads, const Step& step, int head) {
  const Cache& cache = heads.cache;
  const int size = cache.head_size, slot = cache.slot(step, blockIdx.x);
  const float* x = heads.values + (static_cast<size_t>(blockIdx.x) * cache.heads + head) * size;
  const float factor = heads.value_gain ? norm_factor(x, size, heads.epsilon) : 1.0f;
  for (int i = threadIdx.x; i < size; i += kWarp) {
    cache.store(slot, true, head * size + i, heads.value_gain ? x[i] * factor * heads.value_gain[i] : x[i]);
  }
}

// The grid is [tokens, heads of queries and then of keys and then of values], and a thread block is one warp.
extern "C" __global__ void __launch_bounds__(32) finish_heads(Heads heads, Step step) {
  await_inputs();
  const Cache& cache = heads.cache;
  const bool is_query = blockIdx.y < heads.query_heads;
  const int head = is_query ? blockIdx.y : blockIdx.y - heads.query_heads;
  if (!is_query && head >= cache.heads) return finish_values(heads, step, head - cache.heads);
  const size_t token = blockIdx.x;
  const int size = cache.head_size, span = size / 2, slot = cache.slot(step, token);
  const size_t start = (token * (is_query ? heads.query_heads : cache.heads) + head) * size;
  const float* x = (is_query ? heads.queries : heads.keys) + start;
  const float* gain = is_query ? heads.query_gain : heads.key_gain;
  const float factor = norm_factor(x, size, heads.epsilon);
  for (int i = threadIdx.x; i < span; i += kWarp) {
    float pair[2] = {x[i] * factor * gain[i], x[i + span] * factor * gain[i + span]};
    if (heads.turns) {
      turn(pair[0], pair[1], heads.turns[token * size + i], heads.turns[token * size + span + i]);
    } else {
      rotate(pair[0], pair[1], step.positions[token], heads.frequencies[i]);
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int own = i + side * span;
      if (is_query) {
        heads.out[start + own] = pair[side];
      } else {
        cache.store(slot, false, head * size + own, pair[side]);
      }
    }
  }
}
