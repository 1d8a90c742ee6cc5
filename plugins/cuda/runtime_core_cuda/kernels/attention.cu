// Paged attention on the tensor cores, for prefill, decode and mixed steps.
//
// A row is one token's query for one head. A tile is 16 rows of one sequence whose heads share a KV head, so that they
// read its keys once. The grid is [tiles, KV heads x slices of a head's output, splits of the context], and the warps
// of all the splits take the KV blocks in turn. Lengths come from device memory, so one grid serves sequences of any
// length: a thread block that the step does not need returns at once.
#include <tensor_core.cuh>

#include "cache.cuh"

constexpr int kTileRows = 16, kAttentionWarps = 4, kLargestHead = 512;
constexpr float kLowestScore = -1e30f;  // finite, so that a row that has seen nothing yields zeros and not NaN

struct Attention {
  Cache cache;
  const float* queries;
  float* out;
  float* partials;     // each split's partial softmax, which the last split to finish merges
  unsigned* arrivals;  // counts the finished splits of each tile and head; zero between kernels
  int group;           // the query heads that share one KV head
  int causal;
  int window;
  float scale;
};

struct Tile {
  const int* table;
  int first_token;  // the index in the step of the sequence's first token
  int past;
  int first_row, rows;  // counted among the sequence's rows for one KV head
  int begin, end;       // the range of keys that at least one of its rows attends to
};

// Finds this thread block's tile, or returns false if the step has too few tiles to need this block.
__device__ __forceinline__ bool find_tile(const Attention& attention, const Step& step, Tile& tile) {
  int row = blockIdx.x * kTileRows;
  for (int sequence = 0, sequences = *step.sequences; sequence < sequences; ++sequence) {
    const int start = step.starts[sequence], tokens = step.starts[sequence + 1] - start;
    const int past = step.past_lengths[sequence], rows = tokens * attention.group;
    if (row < rows) {
      const int own = min(kTileRows, rows - row);
      const int first = past + row / attention.group, last = past + (row + own - 1) / attention.group;
      const int end = attention.causal ? last + 1 : min(past + tokens, last + attention.window);
      const int* tables = attention.cache.windowed ? step.window_tables : step.block_tables;
      const int* table = tables + sequence * step.table_width;
      tile = {table, start, past, row, own, max(0, first - attention.window + 1), end};
      return true;
    }
    row -= ceil_div(rows, kTileRows) * kTileRows;
  }
  return false;
}

// The offset of a row's head, which is the same in the queries and in the output.
__device__ __forceinline__ size_t head_start(const Attention& attention, const Tile& tile, int kv_head, int row) {
  const int own = tile.first_row + row;
  const size_t token = tile.first_token + own / attention.group;
  return ((token * attention.cache.heads + kv_head) * attention.group + own % attention.group) *
         attention.cache.head_size;
}

// A warp's running (online) softmax. Lane 4g + q holds rows g and g + 8, and in each KV block the keys 8q to 8q + 7.
template <int SLICE>
struct Running {
  float highest[2] = {kLowestScore, kLowestScore};
  float total[2] = {};  // the sum of the weights of this lane's keys only
  float sums[SLICE / 8][4] = {};

  __device__ __forceinline__ void raise(int side, float level) {
    const float factor = exp2f(highest[side] - level);
    highest[side] = level;
    total[side] *= factor;
#pragma unroll
    for (int i = 0; i < SLICE / 8; ++i) sums[i][2 * side] *= factor, sums[i][2 * side + 1] *= factor;
  }
};

using QueryRow = Halves[kLargestHead / 8 + 4];  // the padding keeps neighbouring rows in different banks

template <int SLICE>
__device__ __forceinline__ void attend_to_block(Running<SLICE>& running, const Attention& attention, const Tile& tile,
                                                const QueryRow* queries, int index, int kv_head, int slice) {
  const Cache& cache = attention.cache;
  const int g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4, block = tile.table[index], runs = cache.padded_size / 8;
  const int first_key = index * kBlockTokens + 8 * q;

  Halves values[SLICE / 8];
  const Halves* stored = reinterpret_cast<const Halves*>(cache.values(block, kv_head)) + (slice * SLICE + g) * 4 + q;
#pragma unroll
  for (int i = 0; i < SLICE / 8; ++i) values[i] = stored[32 * i];

  // The keys are read in an order that leaves this lane with the scores of its own eight keys.
  float scores[4][4] = {};
  const Halves* keys = reinterpret_cast<const Halves*>(cache.keys(block, kv_head)) + (g / 2 * 8 + g % 2) * runs;
#pragma unroll 2
  for (int start = 0; start < runs; start += 4) {
    const int run = start + q;
#pragma unroll
    for (int j = 0; j < 4; ++j) multiply_add(scores[j], queries[g][run], queries[g + 8][run], keys[2 * j * runs + run]);
  }

  Halves weights[2];
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    const int own = tile.past + (tile.first_row + g + 8 * side) / attention.group;
    const int end = min(tile.end, own + (attention.causal ? 1 : attention.window));
    float masked[8], level = running.highest[side];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const bool seen = first_key + i > own - attention.window && first_key + i < end;
      masked[i] = seen ? scores[i / 2][2 * side + i % 2] * (attention.scale * 1.442695041f) : negative_infinity();
      level = fmaxf(level, masked[i]);
    }
    running.raise(side, lane_max<4>(level));
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float low = exp2f(masked[2 * j] - running.highest[side]);
      const float high = exp2f(masked[2 * j + 1] - running.highest[side]);
      running.total[side] += low + high;
      weights[side].at[j] = pack(low, high);
    }
  }

  // Values outside the tile's range of keys are zeroed. They may be NaN, which a weight of zero would not hide.
  const auto kept = [&](int key) { return key >= tile.begin && key < tile.end ? 0xffffu : 0u; };
#pragma unroll
  for (int i = 0; i < SLICE / 8; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) values[i].at[j] &= kept(first_key + 2 * j) | kept(first_key + 2 * j + 1) << 16;
    multiply_add(running.sums[i], weights[0], weights[1], values[i]);
  }
}

// A row's softmax over some of the keys.
template <int SLICE>
struct Partial {
  float sums[SLICE], highest, total;
};

// Merges the warps' softmaxes into `merged`. The warps add in turn, so the result does not depend on their timing.
template <int SLICE>
__device__ __forceinline__ void merge_warps(Running<SLICE>& running, Partial<SLICE>* merged) {
  __shared__ float highest[kAttentionWarps][kTileRows];
  const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, q = threadIdx.x % 4;
  if (q == 0) highest[warp][g] = running.highest[0], highest[warp][g + 8] = running.highest[1];
  __syncthreads();
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    running.raise(side, lane_max<4>(highest[q][g + 8 * side]));
    running.total[side] = lane_sum<4>(running.total[side]);
  }
#pragma unroll 1
  for (int turn = 0; turn < kAttentionWarps; ++turn) {
    if (turn == warp) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        Partial<SLICE>& row = merged[g + 8 * side];
        if (q == 0) row.highest = running.highest[side], row.total = running.total[side] + (turn ? row.total : 0.0f);
#pragma unroll
        for (int i = 0; i < SLICE / 4; ++i) {
          float& sum = row.sums[i / 2 * 8 + 2 * q + i % 2];
          sum = running.sums[i / 2][2 * side + i % 2] + (turn ? sum : 0.0f);
        }
      }
    }
    __syncthreads();
  }
}

// Stores this split's partial softmax. The last split to finish merges them all into `merged` and returns true.
template <int SLICE>
__device__ __forceinline__ bool merge_splits(const Attention& attention, Partial<SLICE>* merged, int rows, int splits) {
  __shared__ bool is_last;
  const int place = blockIdx.x * gridDim.y + blockIdx.y;
  Partial<SLICE>* all = reinterpret_cast<Partial<SLICE>*>(attention.partials) + place * gridDim.z * kTileRows;
  float* own = reinterpret_cast<float*>(all + blockIdx.z * kTileRows);
  for (int i = threadIdx.x; i < rows * (SLICE + 2); i += blockDim.x) own[i] = reinterpret_cast<float*>(merged)[i];
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) is_last = atomicInc(attention.arrivals + place, splits - 1) == splits - 1;
  __syncthreads();
  if (!is_last) return false;
  __threadfence();
  for (int i = threadIdx.x; i < rows * SLICE; i += blockDim.x) {
    float highest = kLowestScore, total = 0, sum = 0;
#pragma unroll 4
    for (int split = 0; split < splits; ++split) {
      const Partial<SLICE>& other = all[split * kTileRows + i / SLICE];  // read past L1, which is not coherent
      const float level = __ldcg(&other.highest), raised = fmaxf(highest, level);
      const float ours = exp2f(highest - raised), theirs = exp2f(level - raised);
      total = total * ours + __ldcg(&other.total) * theirs;
      sum = sum * ours + __ldcg(&other.sums[i % SLICE]) * theirs;
      highest = raised;
    }
    merged[i / SLICE].sums[i % SLICE] = sum;
    if (i % SLICE == 0) merged[i / SLICE].total = total;
  }
  __syncthreads();
  return true;
}

template <int SLICE>
__device__ __forceinline__ void attend(const Attention& attention, const Step& step) {
  __shared__ QueryRow queries[kTileRows];
  __shared__ Partial<SLICE> merged[kTileRows];
  Tile tile;
  if (!find_tile(attention, step, tile)) return;
  const int first_block = tile.begin / kBlockTokens, end_block = ceil_div(tile.end, kBlockTokens);
  const int splits = min(static_cast<int>(gridDim.z), ceil_div(end_block - first_block, kAttentionWarps));
  if (blockIdx.z >= splits) return;

  const Cache& cache = attention.cache;
  const int slices = cache.padded_size / SLICE, kv_head = blockIdx.y / slices, slice = blockIdx.y % slices;
  for (int i = threadIdx.x; i < kTileRows * cache.padded_size / 2; i += blockDim.x) {
    const int row = 2 * i / cache.padded_size, pair = i % (cache.padded_size / 2);
    const int size = row < tile.rows ? cache.head_size : 0;
    const float* query = attention.queries + head_start(attention, tile, kv_head, row) + 2 * pair;
    queries[row][pair / 4].at[pair % 4] =
        pack(2 * pair < size ? query[0] : 0.0f, 2 * pair + 1 < size ? query[1] : 0.0f);
  }
  __syncthreads();

  Running<SLICE> running;
  const int own_block = first_block + blockIdx.z * kAttentionWarps + threadIdx.x / kWarp;
  for (int index = own_block; index < end_block; index += splits * kAttentionWarps) {
    attend_to_block(running, attention, tile, queries, index, kv_head, slice);
  }
  merge_warps(running, merged);
  if (splits > 1 && !merge_splits(attention, merged, tile.rows, splits)) return;

  for (int i = threadIdx.x; i < tile.rows * SLICE; i += blockDim.x) {
    const int row = i / SLICE, dimension = slice * SLICE + i % SLICE;
    const float value = merged[row].sums[i % SLICE] / merged[row].total;
    if (dimension < cache.head_size) attention.out[head_start(attention, tile, kv_head, row) + dimension] = value;
  }
}

extern "C" __global__ void __launch_bounds__(128, 1) attend_32(Attention attention, Step step) {
  attend<32>(attention, step);
}
extern "C" __global__ void __launch_bounds__(128, 1) attend_64(Attention attention, Step step) {
  attend<64>(attention, step);
}
extern "C" __global__ void __launch_bounds__(128, 1) attend_96(Attention attention, Step step) {
  attend<96>(attention, step);
}
extern "C" __global__ void __launch_bounds__(128, 1) attend_128(Attention attention, Step step) {
  attend<128>(attention, step);
}
