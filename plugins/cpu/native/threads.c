// A job ends when its items are done, without a barrier that every thread must reach. A thread that the system has
// descheduled therefore delays the job only if it holds items, and waiting threads yield their cores so that it can
// run.
#include "threads.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SPINS_BEFORE_YIELDING = 256, STACK_BYTES = 1 << 20 };
static const double SECONDS_BEFORE_SLEEPING = 0.002;  // longer than Python takes between two steps

struct Threads {
  alignas(64) atomic_int unclaimed;  // the items that no thread has taken; zero or less between jobs
  atomic_int grain;
  Work* work;  // `work`, `job` and `items` do not change until every item is done
  const void* job;
  int items;
  alignas(64) atomic_int done;
  alignas(64) atomic_int sleepers;
  atomic_bool stopping;
  pthread_mutex_t lock;
  pthread_cond_t wake;
  int count, started;
  pthread_t handles[];
};

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void relax(int spins) {
  if (spins >= SPINS_BEFORE_YIELDING) {
    sched_yield();
    return;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

// Claims and does a range of items, or returns false if none is left. Ranges are long at first, for streaming through
// memory, and short at the end, so that all threads finish together.
static bool take_a_run(Threads* threads) {
  const int seen = atomic_load_explicit(&threads->unclaimed, memory_order_relaxed);
  if (seen <= 0) return false;
  const int share = seen / (2 * threads->count - 1),
            grain = atomic_load_explicit(&threads->grain, memory_order_relaxed);
  const int wanted = share > grain ? share : grain, left = atomic_fetch_sub(&threads->unclaimed, wanted);
  if (left <= 0) return false;
  const int first = threads->items - left, taken = left < wanted ? left : wanted;
  threads->work(threads->job, first, first + taken);
  atomic_fetch_add_explicit(&threads->done, taken, memory_order_release);
  return true;
}

static void sleep_until_needed(Threads* threads) {
  pthread_mutex_lock(&threads->lock);
  ++threads->sleepers;
  if (threads->unclaimed <= 0 && !threads->stopping) pthread_cond_wait(&threads->wake, &threads->lock);
  --threads->sleepers;
  pthread_mutex_unlock(&threads->lock);
}

static void wake_all(Threads* threads) {
  pthread_mutex_lock(&threads->lock);
  pthread_cond_broadcast(&threads->wake);
  pthread_mutex_unlock(&threads->lock);
}

static void* serve(void* pool) {
  Threads* threads = pool;
  double idle_since = 0;
  for (int spins = 0; !threads->stopping; ++spins) {
    if (take_a_run(threads)) {
      spins = 0;
    } else if (spins == SPINS_BEFORE_YIELDING) {
      idle_since = now();
    } else if (spins > SPINS_BEFORE_YIELDING && now() - idle_since > SECONDS_BEFORE_SLEEPING) {
      sleep_until_needed(threads);
      spins = 0;
    } else {
      relax(spins);
    }
  }
  return NULL;
}

Threads* threads_start(int count) {
  const size_t bytes = (sizeof(Threads) + count * sizeof(pthread_t) + 63) / 64 * 64;
  Threads* threads = aligned_alloc(64, bytes);
  if (!threads) return NULL;
  memset(threads, 0, bytes);
  threads->count = count;
  pthread_mutex_init(&threads->lock, NULL);
  pthread_cond_init(&threads->wake, NULL);
  pthread_attr_t settings;
  pthread_attr_init(&settings);
  pthread_attr_setstacksize(&settings, STACK_BYTES);
  while (threads->started < count - 1 &&
         !pthread_create(&threads->handles[threads->started], &settings, serve, threads)) {
    ++threads->started;
  }
  pthread_attr_destroy(&settings);
  if (threads->started == count - 1) return threads;
  threads_stop(threads);
  return NULL;
}

void threads_stop(Threads* threads) {
  threads->stopping = true;
  wake_all(threads);
  for (int i = 0; i < threads->started; ++i) pthread_join(threads->handles[i], NULL);
  pthread_cond_destroy(&threads->wake);
  pthread_mutex_destroy(&threads->lock);
  free(threads);
}

int threads_count(const Threads* threads) { return threads->count; }

void threads_run(Threads* threads, Work* work, const void* job, int items, int grain) {
  if (threads->count == 1 || items <= grain) return work(job, 0, items);
  threads->work = work, threads->job = job, threads->items = items;
  atomic_store_explicit(&threads->grain, grain, memory_order_relaxed);
  atomic_store_explicit(&threads->done, 0, memory_order_relaxed);
  threads->unclaimed = items;
  if (threads->sleepers) wake_all(threads);
  while (take_a_run(threads)) continue;
  for (int spins = 0; atomic_load_explicit(&threads->done, memory_order_acquire) < items; ++spins) relax(spins);
}
