// The kernels before and after the experts' products. The host never learns which experts were chosen.
//
// A choice is one expert for one row, and has the number `row * active + its place among the row's choices`.
#include "rows.cuh"

struct Choices {
  const float* routing;
  const int* rows;  // points to the real number of rows
  int* experts;     // of each choice, or -1 if its row made fewer
  int* sorted;      // the choices, by expert
  Group* groups;
  int* group_count;
  int expert_count, active;
};

// Writes a row's choices, and counts them by expert. The whole warp calls it.
__device__ __forceinline__ void read_choices(const Choices& choices, int row, int* counts) {
  const int lane = threadIdx.x % kWarp;
  const float* routing = choices.routing + static_cast<size_t>(row) * choices.expert_count;
  int* experts = choices.experts + row * choices.active;
  int found = 0;
  for (int expert = lane; expert - lane < choices.expert_count; expert += kWarp) {
    const bool is_chosen = expert < choices.expert_count && routing[expert] != 0;
    const unsigned chosen = __ballot_sync(kAllLanes, is_chosen);
    const int place = found + __popc(chosen & ((1u << lane) - 1));
    if (is_chosen && place < choices.active) experts[place] = expert, atomicAdd(counts + expert, 1);
    found += __popc(chosen);
  }
  for (int place = found + lane; place < choices.active; place += kWarp) experts[place] = -1;
}

// Sorts the choices by expert, into groups of up to `size`. Their order varies from run to run, but no row's result
// depends on its group. The grid is one thread block.
extern "C" __global__ void __launch_bounds__(1024) sort_choices(Choices choices, int size) {
  __shared__ int counts[kMostExperts];  // and then each expert's next place in `sorted`
  __shared__ int places, groups;
  await_inputs();
  const int rows = *choices.rows;
  for (int expert = threadIdx.x; expert < choices.expert_count; expert += blockDim.x) counts[expert] = 0;
  if (threadIdx.x == 0) places = groups = 0;
  __syncthreads();
  for (int row = threadIdx.x / kWarp; row < rows; row += blockDim.x / kWarp) read_choices(choices, row, counts);
  __syncthreads();
  for (int expert = threadIdx.x; expert < choices.expert_count; expert += blockDim.x) {
    const int count = counts[expert];
    if (!count) continue;
    const int first = counts[expert] = atomicAdd(&places, count);
    Group* group = choices.groups + atomicAdd(&groups, ceil_div(count, size));
    for (int done = 0; done < count; done += size) *group++ = {expert, first + done, min(size, count - done)};
  }
  __syncthreads();
  for (int choice = threadIdx.x; choice < rows * choices.active; choice += blockDim.x) {
    const int expert = choices.experts[choice];
    if (expert >= 0) choices.sorted[atomicAdd(counts + expert, 1)] = choice;
  }
  if (threadIdx.x == 0) *choices.group_count = groups;
}

// Sums each row's results by their weights. The grid is [rows, ranges of columns].
extern "C" __global__ void __launch_bounds__(256)
    mix_experts(Choices choices, const float* results, float* out, int width) {
  await_inputs();
  const size_t row = blockIdx.x;
  const int column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width || row >= *choices.rows) return;
  float sum = 0;
#pragma unroll 4
  for (size_t choice = row * choices.active; choice < (row + 1) * choices.active; ++choice) {
    const int expert = choices.experts[choice];
    if (expert >= 0) sum += choices.routing[row * choices.expert_count + expert] * results[choice * width + column];
  }
  out[row * width + column] = sum;
}
