#include "fibers.h"

#include <setjmp.h>
#include <signal.h>
#include <string.h>

#include "multiply.h"
#include "stacks.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace fibers {

Warp warp;
int dynamic_bytes;
bool has_awaited[1024];

namespace {

enum Outcome { kDone, kIllegalAddress, kMisalignedOrOutOfBounds, kDiverged, kNeverAwaited };

constexpr int kMostThreads = 1024, kStackBytes = 33 * 1024 + 64;  // an odd size spreads the stacks over the CPU's cache

alignas(64) char stacks[kMostThreads][kStackBytes];
Place places[kMostThreads], scheduler;
unsigned prepared;     // threads, since the last fault
Meeting meetings[32];  // where each lane of the running warp has stopped
unsigned last_thread;
int direction;
bool must_await;
sigjmp_buf escape;
const Kernel* kernel;
const void* const* arguments;

void serve() {
  for (;;) {
    has_awaited[threadIdx.x] = false;
    kernel->call(arguments);
    wait(kExit);
  }
}

// The lanes hand over to one another, and only the last comes back here.
void run_lanes(unsigned first, bool backwards) {
  threadIdx.x = backwards ? first + 31 : first, last_thread = backwards ? first : first + 31;
  direction = backwards ? -1 : 1;
  switch_stacks(scheduler, places[threadIdx.x]);
}

// A warp runs to the next barrier before any other starts, so a missing barrier gives wrong numbers.
Meeting run_warp(unsigned index, bool backwards) {
  for (;;) {
    run_lanes(32 * index, backwards);
    const Meeting meeting = meetings[0];
    for (const Meeting reached : meetings) {
      if (reached != meeting) siglongjmp(escape, kDiverged);
    }
    if (meeting == kBarrier || meeting == kExit) return meeting;
    if (meeting == kShuffle) memcpy(warp.shuffled, warp.posted, sizeof warp.posted);
    if (meeting == kMultiply) multiply(warp);
    if (meeting == kMultiplyBfloats) multiply_bfloats(warp);
  }
}

void run_block(bool backwards) {
  const unsigned warps = blockDim.x / 32;
  for (Meeting meeting = kBarrier; meeting == kBarrier;) {
    for (unsigned turn = 0; turn < warps; ++turn) {
      const Meeting reached = run_warp(backwards ? warps - 1 - turn : turn, backwards);
      if (turn && reached != meeting) siglongjmp(escape, kDiverged);
      meeting = reached;
    }
  }
  if (must_await && memchr(has_awaited, false, blockDim.x)) siglongjmp(escape, kNeverAwaited);
}

// A fault ends the work and not the process, as on a GPU.
template <typename Work>
int guarded(Work work) {
  struct sigaction ours = {}, earlier_fault, earlier_trap;
  ours.sa_flags = SA_NODEFER;
  ours.sa_handler = [](int signal) {
    siglongjmp(escape, signal == SIGSEGV ? kIllegalAddress : kMisalignedOrOutOfBounds);
  };
  sigaction(SIGSEGV, &ours, &earlier_fault);
  sigaction(SIGILL, &ours, &earlier_trap);
  const int outcome = sigsetjmp(escape, 0);
  if (outcome == kDone) {
    work();
  } else {
    prepared = 0;
  }
  sigaction(SIGSEGV, &earlier_fault, nullptr);
  sigaction(SIGILL, &earlier_trap, nullptr);
  return outcome;
}

}  // namespace

void wait(Meeting meeting) {
  const unsigned self = threadIdx.x;
  meetings[self % 32] = meeting;
  switch_stacks(places[self], self == last_thread ? scheduler : places[threadIdx.x += direction]);
}

// Blocks and threads run backwards in every other block, so that no kernel can lean on their order.
extern "C" int launch(const Kernel* which, unsigned x, unsigned y, unsigned z, unsigned threads, const void** given,
                      int shared_bytes, bool is_dependent) {
  dynamic_bytes = shared_bytes;
  must_await = is_dependent, kernel = which, arguments = given, gridDim = {x, y, z}, blockDim = {threads, 1, 1};
  for (; prepared < threads; ++prepared) prepare(places[prepared], stacks[prepared], kStackBytes, serve);
  return guarded([&] {
    for (unsigned turn = 0, blocks = x * y * z; turn < blocks; ++turn) {
      const unsigned block = turn % 2 ? blocks - 1 - turn / 2 : turn / 2;
      blockIdx = {block % x, block / x % y, block / x / y};
      run_block(turn % 2);
    }
  });
}

extern "C" int copy(void* target, const void* source, size_t bytes) {
  return guarded([&] { memmove(target, source, bytes); });
}

}  // namespace fibers
