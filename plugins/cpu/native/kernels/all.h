// Compiles every kernel over the including file's vector primitives, and defines the loop that runs a plan.

// One operation of one step, as the threads see it.
typedef struct {
  const Op* op;
  const Step* step;
  int rows;
} Job;

// clang-format off
#include "../isa/defaults.h"
#include "formulas.h"
#include "types.h"
#include "grids.h"
#include "unpack.h"
#include "pack.h"
#include "prepare.h"
#include "bundles.h"
#include "floats.h"
#if defined(HAS_AMX)
#include "amx.h"
#endif
#include "lora.h"
#include "products.h"
#include "cache.h"
#include "patches.h"
#include "segments.h"
#include "attention.h"
#include "router.h"
#include "rowwise.h"
#include "experts.h"
#include "convolution.h"
#include "state_rules.h"
#include "recurrent.h"
// clang-format on

enum { VALUES_IN_A_RUN = 8192 };  // the least work that is worth handing to another thread

static Work* work_by_rows(Kind kind) {
  switch (kind) {
    case PREPARE: return prepare_rows;
    case CONVOLVE: return convolve_rows;
    case PREPARE_DELTA: return prepare_delta_rows;
    case PREPARE_MAMBA: return prepare_mamba_rows;
    default: return run_rows;
  }
}

static void run(Threads* threads, const Op* ops, int count, const Step* step) {
  for (const Op* op = ops; op < ops + count; op += 1 + op->siblings) {
    const bool in_tail = op->selected && step->selected && op->kind != SELECT;
    const Job job = {op, in_tail ? step->selected : step, op->selected ? step->row_count : step->token_count};
    if (!job.rows || (op->for_adapters && !step->uses_adapters)) continue;
    if (op->kind == PRODUCT) {
      op->bands ? multiply_experts(threads, &job) : multiply(threads, &job);
    } else if (op->kind == ATTEND) {
      attend(threads, &job);
    } else if (op->kind == STORE_KV) {
      threads_run(threads, store_kv_items, &job, job.rows * op->cache.heads, VALUES_IN_A_RUN / op->cache.head_size);
    } else if (op->kind == DELTA || op->kind == MAMBA) {
      threads_run(threads, run_state_tiles, &job, step->sequence_count * state_tiles(&op->recurrent), 1);
    } else if (op->kind == SHRINK) {
      shrink(threads, &job);
    } else if (op->kind == GROUP) {
      group(&job);
    } else if (op->places) {
      threads_run(threads, run_choices, &job, job.rows, most(1, VALUES_IN_A_RUN / op->width / op->router.active));
    } else {
      threads_run(threads, work_by_rows(op->kind), &job, job.rows, most(1, VALUES_IN_A_RUN / op->width));
    }
  }
}

#define DEFINE_ISA(name, extensions) \
  const Isa name = {#name, LANES, BLOCK_TOKENS, extensions, type_named, packed_bytes, prepared_bytes, pack, run}
