// The table of kernels for one instruction set (ISA). Each .c file in isa/ fills one in: it defines the vector
// primitives that kernels/vector.h lists, and then includes kernels/all.h.
#pragma once

#include <math.h>
#include <stdalign.h>
#include <string.h>

#include "plan.h"
#include "threads.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef struct {
  const char* name;
  int lanes;                            // the floats in a vector, which is also the number of rows in a panel
  int block_tokens;                     // the tokens in a KV block
  int (*type_named)(const char* name);  // a weight type's number, or -1 if it has no kernel
  size_t (*packed_bytes)(const Matrix* matrix);
  size_t (*prepared_bytes)(const Matrix* matrix, int tokens);
  void (*pack)(Threads* threads, const Matrix* matrix, const uint8_t* stored);
  void (*run)(Threads* threads, const Op* ops, int count, const Step* step);
} Isa;

extern const Isa avx512_vnni, avx512, avx2, neon, plain;
