// Normalises and rotates each head of queries and keys, and writes the keys and values to the KV cache.
#include "cache.cuh"
#include "formulas.cuh"

struct Heads {
  Cache cache;
  const float *queries, *keys, *values;
  const float *query_gain, *key_gain, *frequencies;
  float* out;  // for the queries
  float epsilon;
  int query_heads;
};

// The grid is [tokens, query heads and then KV heads], and a thread block is one warp.
extern "C" __global__ void __launch_bounds__(32) finish_heads(Heads heads, Step step) {
  await_inputs();
  const Cache& cache = heads.cache;
  const bool is_query = blockIdx.y < heads.query_heads;
  const int token = blockIdx.x, size = cache.head_size, span = size / 2, slot = cache.slot(step, token);
  const int column = (is_query ? blockIdx.y : blockIdx.y - heads.query_heads) * size;
  const size_t start = static_cast<size_t>(token) * (is_query ? heads.query_heads : cache.heads) * size + column;
  const float* x = (is_query ? heads.queries : heads.keys) + start;
  const float* gain = is_query ? heads.query_gain : heads.key_gain;
  const float factor = norm_factor(x, size, heads.epsilon);
  for (int i = threadIdx.x; i < span; i += kWarp) {
    float pair[2] = {x[i] * factor * gain[i], x[i + span] * factor * gain[i + span]};
    rotate(pair[0], pair[1], step.positions[token], heads.frequencies[i]);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int own = i + side * span;
      if (is_query) {
        heads.out[start + own] = pair[side];
      } else {
        cache.store(slot, false, column + own, pair[side]);
        cache.store(slot, true, column + own, heads.values[start + own]);
      }
    }
  }
}
