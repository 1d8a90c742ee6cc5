// The softmax and the sigmoid router. A thread block is one warp, and takes a row.
#include "formulas.cuh"
#include "rows.cuh"

struct Router {
  const float* logits;
  const float* bias;  // null for the softmax router
  float* out;
  int experts, active, renormalise, groups, active_groups;
};

// Strikes out the `count` best scores, by making them NaN. A tie goes to the lower index.
__device__ __forceinline__ void strike_best(float* scores, int size, int count) {
  for (int turn = 0; turn < count; ++turn) {
    __syncwarp();
    float best = negative_infinity();
    int index = size;
    for (int i = threadIdx.x; i < size; i += kWarp) {
      if (scores[i] > best || (scores[i] == best && i < index)) best = scores[i], index = i;
    }
    warp_best(best, index);
    if (threadIdx.x == 0 && index < size) scores[index] = not_a_number();
  }
  __syncwarp();
}

// Leaves only the groups whose two best scores sum highest.
__device__ __forceinline__ void close_groups(const Router& router, float* scores) {
  __shared__ float sums[kMostExperts];
  const int size = router.experts / router.groups;
  __syncwarp();
  for (int group = threadIdx.x; group < router.groups; group += kWarp) {
    float best = negative_infinity(), second = best;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = fmaxf(second, fminf(best, scores[i]));
      best = fmaxf(best, scores[i]);
    }
    sums[group] = size > 1 ? best + second : best;
  }
  strike_best(sums, router.groups, router.active_groups);
  for (int i = threadIdx.x; i < router.experts; i += kWarp) {
    if (!isnan(sums[i / size])) scores[i] = negative_infinity();
  }
}

extern "C" __global__ void __launch_bounds__(32) route(Router router) {
  __shared__ float scores[kMostExperts];
  await_inputs();
  const size_t start = static_cast<size_t>(blockIdx.x) * router.experts;
  const float* logits = router.logits + start;
  float highest = negative_infinity();
  int spoilt = 0;
  for (int i = threadIdx.x; i < router.experts; i += kWarp) {
    highest = fmaxf(highest, logits[i]);
    spoilt += !isfinite(logits[i]);
    scores[i] = router.bias ? sigmoid(logits[i]) + router.bias[i] : logits[i];
  }
  highest = lane_max<kWarp>(highest), spoilt = lane_sum<kWarp>(spoilt);
  if (router.active_groups < router.groups) close_groups(router, scores);
  strike_best(scores, router.experts, router.active);

  const auto weight = [&](int i) { return router.bias ? sigmoid(logits[i]) : expf(logits[i] - highest); };
  float total = 0;
  for (int i = threadIdx.x; i < router.experts; i += kWarp) {
    if (isnan(scores[i]) || !router.renormalise) total += weight(i);
  }
  total = lane_sum<kWarp>(total);
  if (router.bias) total = router.renormalise ? total + 1e-20f : 1.0f;
  for (int i = threadIdx.x; i < router.experts; i += kWarp) {
    router.out[start + i] = spoilt ? not_a_number() : isnan(scores[i]) ? weight(i) / total : 0.0f;
  }
}
