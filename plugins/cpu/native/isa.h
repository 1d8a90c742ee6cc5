// The table of kernels for one instruction set (ISA). Each .c file in isa/ fills one in: it defines the vector
// primitives that kernels/vector.h lists, and then includes kernels/all.h.
#pragma once

#include <math.h>
#include <stdalign.h>
#include <string.h>

#include "plan.h"
#include "threads.h"

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define PRAGMA(...) _Pragma(#__VA_ARGS__)
#define UNROLL_BY(count) PRAGMA(GCC unroll count)
#if !defined(UNROLL)  // by a test that would rather compile quickly
#define UNROLL UNROLL_BY(32)
#endif

// Lets the functions between these two use more instructions than the rest of the library.
#if defined(BEGIN_TARGET)  // by a test that emulates the instructions
#elif defined(__clang__)
#define BEGIN_TARGET(names) PRAGMA(clang attribute push(__attribute__((target(names))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(names) PRAGMA(GCC target(names))
#define END_TARGET
#endif

#if defined(__aarch64__) && !(defined(__clang__) && __clang_major__ < 16)  // whose arm_neon.h cannot choose by function
#define BUILDS_I8MM
#endif

// Has the compiler finish a vector here. Otherwise it orders a tile's products so that each waits for the one before.
#if defined(__x86_64__) && !defined(KEEP_ORDER)
#define KEEP_ORDER(vector) __asm__ volatile("" : "+v"(vector))
#elif !defined(KEEP_ORDER)
#define KEEP_ORDER(vector)
#endif

typedef struct {
  const char* name;
  int lanes;                            // the floats in a vector, which is also the number of rows in a panel
  int block_tokens;                     // the tokens in a KV block
  int extensions;                       // those of `Extension` that its products may use
  int (*type_named)(const char* name);  // a weight type's number, or -1 if it has no kernel
  size_t (*packed_bytes)(const Matrix* matrix);
  size_t (*prepared_bytes)(const Matrix* matrix, int tokens);
  void (*pack)(Threads* threads, const Matrix* matrix);
  void (*run)(Threads* threads, const Op* ops, int count, const Step* step);
} Isa;

extern const Isa amx, avx512_bf16, avx512_vnni, avx512, avx_vnni, avx2, neon_i8mm, neon, plain;
