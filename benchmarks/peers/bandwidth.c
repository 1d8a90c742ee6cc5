// Prints the bytes a second at which the given number of threads read memory. It tries nine ways of reading, takes the
// median of five runs of each, and prints the best.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

typedef long Line __attribute__((vector_size(16)));
enum { BYTES = 1 << 30, REPEATS = 5 };

static char* memory;
static long threads, streams, ahead, far;

static void* read_share(void* index) {
  const long length = (BYTES / threads / streams & -4096) - 4096 * 3 - 64;  // uneven, to spread over the cache's sets
  const char* start = memory + (long)index * streams * length;
  Line sum = {0};
  for (long at = 0; at < length; at += 64) {
    for (long stream = 0; stream < streams; ++stream) {
      const char* line = start + stream * length + at;
      if (ahead) __builtin_prefetch(line + ahead);
      if (far) __builtin_prefetch(line + far, 0, 2);
      sum += *(const Line*)line;
    }
  }
  return (void*)sum[0];
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static double rate(void) {
  pthread_t handles[threads];
  const double started = now();
  for (long i = 0; i < threads; ++i) pthread_create(&handles[i], NULL, read_share, (void*)i);
  for (long i = 0; i < threads; ++i) pthread_join(handles[i], NULL);
  return BYTES / (now() - started);
}

static int ascending(const void* a, const void* b) { return *(const double*)a > *(const double*)b ? 1 : -1; }

int main(int count, char** arguments) {
  threads = count > 1 ? atoi(arguments[1]) : 1;
  memory = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, BYTES, MADV_HUGEPAGE);
  memset(memory, 1, BYTES);
  double best = 0, rates[REPEATS];
  for (streams = 1; streams <= 4; streams *= 2) {
    for (int stages = 0; stages <= 2; ++stages) {  // of prefetching: into the first-level cache, and the second
      ahead = stages == 2 ? 512 : 2048 * stages, far = stages == 2 ? 8192 : 0;
      for (int i = 0; i < REPEATS; ++i) rates[i] = rate();
      qsort(rates, REPEATS, sizeof *rates, ascending);
      if (rates[REPEATS / 2] > best) best = rates[REPEATS / 2];
    }
  }
  printf("%.0f\n", best);
}
