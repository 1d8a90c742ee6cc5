// Runs a grid on one CPU thread. Blocks take turns, and each CUDA thread is a fiber that yields where threads meet.
#pragma once

struct Index {
  unsigned x, y, z;
};

extern Index threadIdx, blockIdx, blockDim, gridDim;

namespace fibers {

enum Meeting { kShuffle, kMultiply, kMultiplyBfloats, kBarrier, kExit };

// What the lanes of the running warp hand to one another.
struct Warp {
  unsigned posted[32], shuffled[32];
  _Float16 left[16][32], right[8][32];
  float product[16][8];
};

extern Warp warp;
extern int dynamic_bytes;       // of shared memory, as launched
extern bool has_awaited[1024];  // by thread

void wait(Meeting meeting);

struct Kernel {
  void (*call)(const void* const* arguments);
  const char* parameters;  // a letter for each one's kind, then its size
};

}  // namespace fibers
