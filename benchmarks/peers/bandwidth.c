// Measures the bytes a second at which the given number of threads read memory. It finds the best of nine ways of
// reading, and then answers each line of its input with a new measurement in that way, as JSON.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

typedef long Line __attribute__((vector_size(16)));
enum { BYTES = 1 << 30, WAYS = 9, REPEATS = 5 };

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

static double rate(int way) {
  const int stages = way % 3;  // of prefetching: into the first-level cache, and the second
  streams = 1 << way / 3, ahead = stages == 2 ? 512 : 2048 * stages, far = stages == 2 ? 8192 : 0;
  pthread_t handles[threads];
  const double started = now();
  for (long i = 0; i < threads; ++i) pthread_create(&handles[i], NULL, read_share, (void*)i);
  for (long i = 0; i < threads; ++i) pthread_join(handles[i], NULL);
  return BYTES / (now() - started);
}

static int best_way(void) {
  double seconds[WAYS] = {0};
  for (int i = 0; i < REPEATS * WAYS; ++i) seconds[i % WAYS] += 1 / rate(i % WAYS);
  int best = 0;
  for (int way = 1; way < WAYS; ++way) best = seconds[way] < seconds[best] ? way : best;
  return best;
}

int main(int count, char** arguments) {
  threads = count > 1 ? atoi(arguments[1]) : 1;
  memory = mmap(NULL, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  madvise(memory, BYTES, MADV_HUGEPAGE);
  memset(memory, 1, BYTES);
  const int way = best_way();
  setlinebuf(stdout);
  puts("{}");
  for (char line[256]; fgets(line, sizeof line, stdin);) {
    double seconds = 0;
    for (int i = 0; i < REPEATS; ++i) seconds += 1 / rate(way);
    printf("{\"bandwidth\": %.0f}\n", REPEATS / seconds);
  }
}
