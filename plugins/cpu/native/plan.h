// A plan is a graph as a flat array of `Op`, which plan.py builds. structs.py mirrors these types for ctypes.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// clang-format off
typedef enum {
  EMBED, PREPARE, PRODUCT, NORM, ANGLES, ROTATE, STORE_KV, ATTEND, MAP, JOIN, SHIFT, SELECT, ARGMAX,
  ROUTE, GROUP, SCATTER, PREPARE_GROUPED, COMBINE, CONVOLVE, PREPARE_DELTA, DELTA,
} Kind;
// clang-format on
typedef enum { SILU, GELU, ADD, MULTIPLY, SCALE, SOFTCAP, SIGMOID } Function;

// Instructions that only one kernel needs. An instruction set with them shares every other kernel with the one without.
typedef enum { BF16_DOT = 1, AMX_TILES = 2 } Extension;

typedef struct {
  uint8_t* panels;            // the packed weights, which kernels/types.h describes
  uint8_t* stored;            // the rows in their file, which are read instead if the matrix is `mapped`
  const int32_t* first_rows;  // the stored row that each panel starts with, or null if they are in order
  uint8_t* const* experts;    // in place of `panels` or `stored`, those of each expert
  const float* bias;          // may be null
  const uint16_t* grid;       // only for the types of kernels/grids.h
  int type;
  int rows, columns;
  int expanded;    // whether it is multiplied as float32, whatever its type
  int extensions;  // as in `Isa`
  int mapped;      // 0, or how many stored rows apart those of a panel are
} Matrix;

typedef struct {
  int experts, active;
  int sigmoid, renormalise, groups, active_groups;  // only for ROUTE
} Router;

// Where a row of a product's input goes. kernels/prepare.h describes bands.
typedef struct {
  int32_t row;  // or -1 for a choice that the token did not make
  int32_t band_start, band_rows;
  float weight;  // of an expert's result
} Place;

// Some of the rows that chose one expert.
typedef struct {
  int32_t expert, start, rows;
} Band;

typedef struct {
  int32_t count;
  Band each[];
} Bands;

typedef enum { KV_Q16, KV_Q8, KV_F16, KV_F32 } KVType;

typedef struct {
  int index;  // into `Step.caches`
  int heads, head_size;
  KVType type;
  int windowed;  // whether its blocks are listed in `Step.window_tables` in place of `Step.block_tables`
} Cache;

// A recurrent operation. kernels/recurrent.h describes what its slots hold.
typedef struct {
  int index;  // into `Step.caches`
  int slot_floats;
  int taps;  // only for CONVOLVE; the rest is for the gated delta rule
  int key_heads, key_size, value_heads, value_size, tiled;
} Recurrent;

// One operation. Its operands are dense float32 matrices, with a row for each token or for each selected token.
typedef struct {
  Kind kind;
  int selected;  // whether there are rows only for the tokens in `Step.rows`
  const float* x;
  const float* y;  // by kind: a second operand, a residual, a norm's gain, a router's bias, or RoPE's table
  const float* z;  // only for PREPARE_DELTA, whose x, y and z are qkv, a and b
  float* out;
  int width;       // the columns of `out`, or of `x` for the kinds whose `out` is not a matrix of floats
  int size;        // by kind: the values normalised together, a head's size, or the columns of a join's `x`
  float constant;  // by kind: a norm's epsilon, a scale factor, or a soft cap
  Function function;
  Matrix matrix, gate;
  int siblings;  // the number of products after this one that run in the same job
  Cache cache;
  int is_values, causal, window;
  float* partials;  // attention's scratch, of `size` floats
  Router router;
  Place* places;  // for each token, those of its `router.active` choices
  Bands* bands;   // null for a product without experts
  Recurrent recurrent;
  const float* weights;  // a convolution's taps, or each value head's rate of decay and then each one's bias
} Op;

typedef struct {
  const int32_t *tokens, *positions, *starts, *past_lengths, *block_tables, *window_tables, *rows;
  const int32_t *sources, *targets, *replayed, *tentative;  // as in `Recurrence`; null without recurrent operations
  uint8_t* const* caches;
  int token_count, sequence_count, row_count, table_width;
} Step;
