// Prints the products of bytes a second that the given number of threads can add up, with nothing else to do. It is
// compiled for this machine, and uses its best instruction for that, AMX aside. It prints the median of five runs.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#if defined(__AVX512BW__)
#define BYTES 64
#elif defined(__AVX2__)
#define BYTES 32
#else
#define BYTES 16
#endif

typedef int Vector __attribute__((vector_size(BYTES)));
enum { SUMS = 12, TURNS = 10000000, REPEATS = 5 };

static inline Vector add_products(Vector sum, Vector a) {
#if defined(__AVX512VNNI__)
  __asm__ volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(a));
#elif defined(__AVXVNNI__)
  __asm__ volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(a));
#elif defined(__AVX2__)
  Vector pairs;
  __asm__ volatile("vpmaddubsw %2, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(a));
#else
  __asm__ volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(a));
#endif
  return sum;
}

static void* multiply(void* unused) {
  Vector sums[SUMS] = {{0}};
  for (long turn = 0; turn < TURNS; ++turn) {
#pragma GCC unroll 12
    for (int i = 0; i < SUMS; ++i) sums[i] = add_products(sums[i], (Vector){0} + 0x01020304);
  }
  return NULL;
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static int ascending(const void* a, const void* b) { return *(const double*)a > *(const double*)b ? 1 : -1; }

int main(int count, char** arguments) {
  const int threads = count > 1 ? atoi(arguments[1]) : 1;
  pthread_t handles[threads];
  double rates[REPEATS];
  for (int repeat = 0; repeat < REPEATS; ++repeat) {
    const double started = now();
    for (int i = 0; i < threads; ++i) pthread_create(&handles[i], NULL, multiply, NULL);
    for (int i = 0; i < threads; ++i) pthread_join(handles[i], NULL);
    rates[repeat] = (double)threads * TURNS * SUMS * BYTES / (now() - started);
  }
  qsort(rates, REPEATS, sizeof *rates, ascending);
  printf("%.0f\n", rates[REPEATS / 2]);
}
