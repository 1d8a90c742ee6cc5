// Which rows of its source a product multiplies, and by which expert's matrix.
#pragma once

#include "common.cuh"

constexpr int kMostExperts = 1024;

// Some rows that one thread block takes, and that all chose one expert.
struct Group {
  int expert, first, count;
};

// Without `groups`, these are the step's real rows in order. With them, they are choices, as experts.cu sorts them.
struct Rows {
  const int* count;  // of the rows, or of the groups
  const Group* groups;
  const int* choices;  // each is a row of the result
  int sharing;         // this many neighbouring choices read the same row of the source
  int heads;           // without `groups`, a token has this many rows, and each head's matrix is an expert

  // The group of this number, of up to `size` rows. It is empty if the step does not need it.
  __device__ __forceinline__ Group group(int index, int size) const {
    if (!groups) {
      const int head = index % heads, token = index / heads * size;
      return {head, token * heads + head, max(0, min(size, *count - token))};
    }
    await_inputs();
    return index < *count ? groups[index] : Group{};
  }

  __device__ __forceinline__ int target(Group group, int i) const {
    return groups ? choices[group.first + i] : group.first + i * heads;
  }

  __device__ __forceinline__ size_t source(Group group, int i) const { return target(group, i) / sharing; }
};
