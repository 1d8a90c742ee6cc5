// The inner loops, apart from the rest so that they alone are compiled for speed.
#pragma once

#include <cstdint>

enum DataType { FLOAT = 0, FLOAT16 = 1, INT8 = 2, INT32 = 3, INT64 = 9, BOOL = 12, BF16 = 27, INT4 = 29 };

// Elements `first` onwards of the data, as floats. Whole numbers are exact below 2^24.
void decode(int type, const void* data, int64_t first, int64_t count, float* values);

// Rounds to the nearest, with ties to even.
void encode(int type, const float* values, int64_t count, void* data, int64_t first);

// Turns codes into values: (code + offset) * scale.
void scale_row(float* values, const float* offsets, const float* scales, int64_t count);

// out[i, j] += x[i * stride] * row[j].
void add_outer_product(const float* x, int64_t m, int64_t stride, const float* row, int64_t n, float* out);

enum Arithmetic { ADD, MULTIPLY, DIVIDE, LESS };

// A step is 1, or 0 to repeat one value. `factor` multiplies the right operand of an addition.
void combine(Arithmetic kind, float factor, const float* left, int64_t left_step, const float* right,
             int64_t right_step, int64_t count, float* out);

// out[i, j] = x[i] . weight[j], where out's rows are `stride` apart.
void multiply_rows(const float* x, int64_t m, const float* weight, int64_t n, int64_t k, float* out, int64_t stride);

// One query head, against keys and values whose rows are `stride` apart. A hidden NaN value still spoils the result.
// Returns the logarithm of the softmax's denominator.
float attend(const float* query, const float* keys, const float* values, int64_t stride, const float* hidden,
             int64_t length, int64_t size, float scale, float* scores, float* out);
