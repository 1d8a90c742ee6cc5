// A pool of threads that share out the items of one job at a time.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32)
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

enum { MOST_SHARES = 16 };  // numa.py has it too

typedef struct Threads Threads;
typedef void Work(const void* job, int first, int end);

// Starts a pool of `count` threads, of which the caller is one. Returns null if the system refuses.
//
// A job's items are cut into equal shares, one for each NUMA node. `share_of_cpu` has an entry for each of `cpus`, and
// must outlive the pool. A thread starts with its CPU's share, and then helps with the others.
EXPORT Threads* threads_start(int count, const uint8_t* share_of_cpu, int cpus);
EXPORT void threads_stop(Threads* threads);
int threads_count(const Threads* threads);

// The number of jobs that have been shared out. Each is a point at which threads wait for one another.
EXPORT int64_t threads_jobs(const Threads* threads);

// Calls `work` on ranges of items, and returns when all are done. Only a share's last range has under `grain` items.
EXPORT void threads_run(Threads* threads, Work* work, const void* job, int items, int grain);

// Asks that whole pages be taken from one NUMA node when they are first written. Returns whether the system agreed.
EXPORT bool prefer_node(void* pages, size_t bytes, int node);
