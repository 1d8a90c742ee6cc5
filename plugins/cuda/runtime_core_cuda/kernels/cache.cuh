// The paged KV cache, in float16.
#pragma once

#include "common.cuh"

constexpr int kBlockTokens = 32;

// For each head, a block holds its keys as [token, dimension] and then its values as [dimension, token], which is how
// the tensor cores take them.
struct Cache {
  half* blocks;
  int heads;
  int head_size;
  int padded_size;  // a multiple of 32; the padding is never written, so it stays zero
  int windowed;

  __device__ int slot(const Step& step, int token) const { return (windowed ? step.window_slots : step.slots)[token]; }

  __device__ half* keys(int block, int head) const {
    return blocks + (static_cast<size_t>(block) * heads + head) * 2 * kBlockTokens * padded_size;
  }

  __device__ half* values(int block, int head) const { return keys(block, head) + kBlockTokens * padded_size; }

  // A block of latent attention has only the keys of one head.
  __device__ half* latents(int block) const { return blocks + static_cast<size_t>(block) * kBlockTokens * padded_size; }

  __device__ void store(int slot, bool is_value, int column, float value) const {
    if (slot < 0) return;
    const int block = slot / kBlockTokens, token = slot % kBlockTokens;
    const int head = column / head_size, dimension = column % head_size;
    half* place = is_value ? values(block, head) + dimension * kBlockTokens + token
                           : keys(block, head) + token * padded_size + dimension;
    *place = __float2half_rn(value);
  }
};
