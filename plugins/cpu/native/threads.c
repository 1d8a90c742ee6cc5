// A job ends when its items are done, without a barrier that every thread must reach. A thread that the system has
// descheduled therefore delays the job only if it holds items, and waiting threads yield their cores so that it can
// run.
#include "threads.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "system.h"

enum { SPINS_BEFORE_YIELDING = 256, STACK_BYTES = 1 << 20, LINE = 128 };
static const double SECONDS_BEFORE_SLEEPING = 0.002;  // longer than Python takes between two steps

typedef struct {
  alignas(LINE) atomic_int unclaimed;  // the items that no thread has taken; zero or less between jobs
  atomic_int grain;
  Work* work;  // `work`, `job` and `end` do not change until every item is done
  const void* job;
  int end;
} Share;

struct Threads {
  Share shares[MOST_SHARES];
  alignas(LINE) atomic_int done;
  int64_t jobs;
  alignas(LINE) atomic_int sleepers;
  atomic_bool stopping;
  Monitor monitor;
  const uint8_t* share_of_cpu;
  int count, started, cpus, share_count, divisor;
  void* allocation;
  Thread handles[];
};

static void relax(int spins) {
  if (spins >= SPINS_BEFORE_YIELDING) return yield_core();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("isb");
#endif
}

// Claims and does a range of items, and returns their number. Ranges are long at first, for streaming through memory,
// and short at the end, so that all threads finish together however much their speeds differ.
static int take_a_run(Share* share, int divisor) {
  const int seen = atomic_load_explicit(&share->unclaimed, memory_order_relaxed);
  if (seen <= 0) return 0;
  const int grain = atomic_load_explicit(&share->grain, memory_order_relaxed);
  const int wanted = seen / divisor > grain ? seen / divisor : grain,
            left = atomic_fetch_sub(&share->unclaimed, wanted);
  if (left <= 0) return 0;
  const int first = share->end - left, taken = left < wanted ? left : wanted;
  share->work(share->job, first, first + taken);
  return taken;
}

// Works until every item is claimed, and returns whether there was any to do.
static bool help(Threads* threads) {
  const int cpu = threads->share_count > 1 ? current_cpu() : -1;
  int done = 0, share = 0 <= cpu && cpu < threads->cpus ? threads->share_of_cpu[cpu] : 0;
  for (int i = 0; i < threads->share_count; ++i, share = share + 1 < threads->share_count ? share + 1 : 0) {
    for (int taken; (taken = take_a_run(&threads->shares[share], threads->divisor));) done += taken;
  }
  if (done) atomic_fetch_add_explicit(&threads->done, done, memory_order_release);
  return done;
}

static void sleep_until_needed(Threads* threads) {
  lock(&threads->monitor);
  ++threads->sleepers;
  bool needed = threads->stopping;
  for (int i = 0; i < threads->share_count; ++i) needed |= threads->shares[i].unclaimed > 0;
  if (!needed) await(&threads->monitor);
  --threads->sleepers;
  unlock(&threads->monitor);
}

static void wake_all(Threads* threads) {
  lock(&threads->monitor);
  notify_all(&threads->monitor);
  unlock(&threads->monitor);
}

static THREAD_RESULT serve(void* pool) {
  Threads* threads = pool;
  double idle_since = 0;
  for (int spins = 0; !threads->stopping; ++spins) {
    if (help(threads)) {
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
  return 0;
}

Threads* threads_start(int count, const uint8_t* share_of_cpu, int cpus) {
  char* allocation = calloc(1, LINE + sizeof(Threads) + count * sizeof(Thread));
  if (!allocation) return NULL;
  Threads* threads = (Threads*)(allocation + -(uintptr_t)allocation % LINE);
  threads->allocation = allocation, threads->count = count, threads->share_of_cpu = share_of_cpu, threads->cpus = cpus;
  threads->share_count = 1;
  for (int cpu = 0; cpu < cpus; ++cpu) {
    if (share_of_cpu[cpu] >= threads->share_count) threads->share_count = share_of_cpu[cpu] + 1;
  }
  // Among many threads, even one at a quarter of the others' speed finishes its first run in time.
  const int in_share = count / threads->share_count;
  threads->divisor = in_share > 2 ? 4 * in_share - 5 : 3;
  open_monitor(&threads->monitor);
  while (threads->started < count - 1 && start_thread(&threads->handles[threads->started], serve, threads, STACK_BYTES))
    ++threads->started;
  if (threads->started == count - 1) return threads;
  threads_stop(threads);
  return NULL;
}

void threads_stop(Threads* threads) {
  threads->stopping = true;
  wake_all(threads);
  for (int i = 0; i < threads->started; ++i) join_thread(threads->handles[i]);
  close_monitor(&threads->monitor);
  free(threads->allocation);
}

int threads_count(const Threads* threads) { return threads->count; }

int64_t threads_jobs(const Threads* threads) { return threads->jobs; }

void threads_run(Threads* threads, Work* work, const void* job, int items, int grain) {
  if (threads->count == 1 || items <= grain) return work(job, 0, items);
  ++threads->jobs;
  atomic_store_explicit(&threads->done, 0, memory_order_relaxed);
  for (int i = 0, first = 0; i < threads->share_count; first = threads->shares[i++].end) {
    Share* share = &threads->shares[i];
    share->work = work, share->job = job, share->end = (int64_t)items * (i + 1) / threads->share_count;
    atomic_store_explicit(&share->grain, grain, memory_order_relaxed);
    share->unclaimed = share->end - first;
  }
  if (threads->sleepers) wake_all(threads);
  help(threads);
  for (int spins = 0; atomic_load_explicit(&threads->done, memory_order_acquire) < items; ++spins) relax(spins);
}

bool prefer_node(void* pages, size_t bytes, int node) {
#if defined(__linux__)
  enum { PREFERRED = 1, MOST_NODES = 1024, BITS = 8 * sizeof(long) };
  unsigned long nodes[MOST_NODES / BITS] = {0};
  if (node >= MOST_NODES) return false;
  nodes[node / BITS] = 1ul << node % BITS;
  return !syscall(SYS_mbind, pages, bytes, PREFERRED, nodes, MOST_NODES + 1, 0);
#else
  return false;
#endif
}
