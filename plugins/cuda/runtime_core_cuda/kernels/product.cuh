// A matrix product and its epilogue: the bias, then the ending (RoPE, an activation or a residual), then the store.
//
// Results are finished in pairs, an upper and a lower, because RoPE combines the results of two rows of one matrix, and
// a gate combines those of one row from each of two matrices.
#pragma once

#include "cache.cuh"
#include "formulas.cuh"
#include "matrix.cuh"
#include "rows.cuh"

constexpr int kMostProducts = 3;
constexpr int kTileTokens = 8, kTilePairs = 8;  // what a warp multiplies at once

// One token's chunk of 16-bit values in shared memory. The padding keeps neighbouring tokens in different banks.
using StagedChunk = Halves[kChunkColumns / 8 + 4];

enum Ending : int { kPlain, kRotation, kSiluGate, kGeluGate, kClampedGate, kSquaredRelu };
enum Target : int { kRows, kKeys, kValues };

// The weights that give the upper results of the pairs, or the lower.
struct Side {
  Matrix matrix;
  const float* bias;      // may be null; experts have a row each
  const float* computed;  // [tokens, width]: the results of cuBLAS if they need an epilogue, or else null
};

struct Product {
  Side upper, lower;  // the same matrix, unless `upper` is a gate's
  Cache cache;
  const float* frequencies;
  const float* residual;  // may be null
  float* out;
  Ending ending;
  Target target;
  int width;
  int pairs;
  int span;  // the distance from a pair's upper row to its lower row; 0 for a gate
  int first_tile;
  float limit, steepness;  // of a clamped gate

  __device__ int upper_row(int pair) const { return span ? pair / span * 2 * span + pair % span : pair; }

  __device__ __forceinline__ void finish(const Step& step, int token, int expert, int pair, float first,
                                         float second) const {
    const int row = upper_row(pair);
    if (pair >= pairs || row >= width) return;
    const bool has_second = row + span < width;
    if (upper.bias) first += upper.bias[expert * width + row];
    if (lower.bias && has_second) second += lower.bias[expert * width + row + span];
    if (ending == kRotation) rotate(first, second, step.positions[token], frequencies[pair % span]);
    if (ending == kSquaredRelu) first = squared_relu(first), second = squared_relu(second);
    if (span == 0) return store(step, token, row, gated(first, second));
    store(step, token, row, first);
    if (has_second) store(step, token, row + span, second);
  }

  __device__ __forceinline__ float gated(float gate, float up) const {
    if (ending == kClampedGate) return clamped_gate(gate, up, limit, steepness);
    return (ending == kSiluGate ? silu(gate) : gelu(gate)) * up;
  }

  __device__ __forceinline__ void store(const Step& step, int token, int column, float value) const {
    const size_t index = static_cast<size_t>(token) * width + column;
    if (residual) value += residual[index];
    if (target == kRows) {
      out[index] = value;
    } else {
      cache.store(cache.slot(step, token), target == kValues, column, value);
    }
  }
};

// A lane's part of a pair's two rows of weights. Experts' matrices lie one after another.
template <typename Chunk>
struct PairReader {
  struct Chunks {
    Chunk upper, lower;
  };

  Row upper, lower;
  int upper_zero, lower_zero, chunks;

  __device__ __forceinline__ PairReader(const Product& product, int expert, int pair) {
    const int row = product.upper_row(pair), start = expert * product.width, last = product.width - 1;
    upper = Chunk::row(product.upper.matrix, start + min(row, last), threadIdx.x % 4);
    lower = Chunk::row(product.lower.matrix, start + min(row + product.span, last), threadIdx.x % 4);
    upper_zero = product.upper.matrix.zero, lower_zero = product.lower.matrix.zero;
    chunks = product.upper.matrix.chunks;
  }

  __device__ __forceinline__ void load(Chunks& into, int chunk) const {
    into.upper.load(upper, chunk);
    into.lower.load(lower, chunk);
  }
};

// Products that share one input, such as a layer's queries, keys and values.
struct Projection {
  Product products[kMostProducts];
  Rows rows;
  const float* source;  // [tokens, stride]
  const float* gain;    // null without a norm; padded like a matrix's row
  float epsilon;
  int columns;
  int stride;  // `columns` rounded up to a multiple of 8; the padding is zeros
  int count;   // the number of products

  __device__ __forceinline__ const Product& product_of(int tile) const {
    int index = 0;
    while (index + 1 < count && tile >= products[index + 1].first_tile) ++index;
    return products[index];
  }
};
