// A pool of threads that share out the items of one job at a time.
#pragma once

typedef struct Threads Threads;
typedef void Work(const void* job, int first, int end);

// Starts a pool of `count` threads, of which the caller is one. Returns null if the system refuses.
Threads* threads_start(int count);
void threads_stop(Threads* threads);
int threads_count(const Threads* threads);

// Calls `work` on ranges of items, and returns when all are done. Each range but the last has at least `grain` items.
void threads_run(Threads* threads, Work* work, const void* job, int items, int grain);
