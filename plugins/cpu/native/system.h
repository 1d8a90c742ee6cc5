// What the library needs of the operating system, with one spelling for Windows and for POSIX.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#if defined(_WIN32)
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

typedef HANDLE Thread;
#define THREAD_RESULT DWORD WINAPI

// A lock with a condition variable.
typedef struct {
  SRWLOCK lock;
  CONDITION_VARIABLE condition;
} Monitor;

static inline bool start_thread(Thread* thread, LPTHREAD_START_ROUTINE function, void* argument, size_t stack_bytes) {
  return (*thread = CreateThread(NULL, stack_bytes, function, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL));
}

static inline void join_thread(Thread thread) { WaitForSingleObject(thread, INFINITE), CloseHandle(thread); }
static inline void yield_core(void) { SwitchToThread(); }
static inline void open_monitor(Monitor* monitor) { *monitor = (Monitor){SRWLOCK_INIT, CONDITION_VARIABLE_INIT}; }
static inline void close_monitor(Monitor* monitor) {}
static inline void lock(Monitor* monitor) { AcquireSRWLockExclusive(&monitor->lock); }
static inline void unlock(Monitor* monitor) { ReleaseSRWLockExclusive(&monitor->lock); }
static inline void await(Monitor* monitor) {
  SleepConditionVariableSRW(&monitor->condition, &monitor->lock, INFINITE, 0);
}
static inline void notify_all(Monitor* monitor) { WakeAllConditionVariable(&monitor->condition); }

static inline double now(void) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
  return (double)ticks.QuadPart / rate.QuadPart;
}

#else
#include <pthread.h>
#include <sched.h>
#include <time.h>

typedef pthread_t Thread;
#define THREAD_RESULT void*

typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t condition;
} Monitor;

static inline bool start_thread(Thread* thread, void* (*function)(void*), void* argument, size_t stack_bytes) {
  pthread_attr_t settings;
  pthread_attr_init(&settings);
  pthread_attr_setstacksize(&settings, stack_bytes);
  const bool started = !pthread_create(thread, &settings, function, argument);
  pthread_attr_destroy(&settings);
  return started;
}

static inline void join_thread(Thread thread) { pthread_join(thread, NULL); }
static inline void yield_core(void) { sched_yield(); }

static inline void open_monitor(Monitor* monitor) {
  pthread_mutex_init(&monitor->lock, NULL), pthread_cond_init(&monitor->condition, NULL);
}

static inline void close_monitor(Monitor* monitor) {
  pthread_cond_destroy(&monitor->condition), pthread_mutex_destroy(&monitor->lock);
}

static inline void lock(Monitor* monitor) { pthread_mutex_lock(&monitor->lock); }
static inline void unlock(Monitor* monitor) { pthread_mutex_unlock(&monitor->lock); }
static inline void await(Monitor* monitor) { pthread_cond_wait(&monitor->condition, &monitor->lock); }
static inline void notify_all(Monitor* monitor) { pthread_cond_broadcast(&monitor->condition); }

static inline double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}
#endif

// Only on Linux does the library know of NUMA.
#if defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

static inline int current_cpu(void) { return sched_getcpu(); }
#else
static inline int current_cpu(void) { return -1; }
#endif
