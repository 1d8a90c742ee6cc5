#include "numerics.h"

#include <math.h>
#include <string.h>

namespace {

uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// A choice without a branch, so that the loops around it vectorise.
uint32_t pick(bool first, uint32_t a, uint32_t b) { return (a & -uint32_t(first)) | (b & ~-uint32_t(first)); }

float from_half(uint32_t half) {
    int32_t size = half & 0x7FFF;
    uint32_t normal = (size << 13) + pick(size >= 0x7C00, 224 << 23, 112 << 23);
    return float_of(pick(size < 0x400, bits_of(size * 0x1p-24f), normal) | (half & 0x8000) << 16);
}

uint16_t to_half(float value) {
    int32_t size = bits_of(value) & 0x7FFFFFFF;
    uint32_t tiny = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);  // the sum is rounded to a multiple of 2^-24
    uint32_t normal = (uint32_t(size) - (112 << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
    uint32_t huge = pick(size > 0x7F800000, 0x7E00, 0x7C00);
    return pick(size >= 143 << 23, huge, pick(size < 113 << 23, tiny, normal)) | (bits_of(value) >> 16 & 0x8000);
}

uint16_t to_bfloat(float value) {
    uint32_t bits = bits_of(value);
    return pick(value != value, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

template <class From, class To, class Convert>
void convert(const From* source, To* target, int64_t count, Convert one) {
    for (int64_t i = 0; i < count; i++) target[i] = one(source[i]);
}

float dot(const float* a, const float* b, int64_t count) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
    return sum;
}

}  // namespace

void decode(int type, const void* data, int64_t first, int64_t count, float* values) {
    auto halves = static_cast<const uint16_t*>(data);
    auto bytes = static_cast<const int8_t*>(data);
    auto same = [](float value) { return value; };
    switch (type) {
        case FLOAT: return convert(static_cast<const float*>(data) + first, values, count, same);
        case INT32: return convert(static_cast<const int32_t*>(data) + first, values, count, same);
        case INT64: return convert(static_cast<const int64_t*>(data) + first, values, count, same);
        case FLOAT16: return convert(halves + first, values, count, [](uint32_t half) { return from_half(half); });
        case BF16: return convert(halves + first, values, count, [](uint32_t half) { return float_of(half << 16); });
        case INT4:
            for (int64_t i = first; i < first + count; i++) *values++ = int8_t(bytes[i / 2] << (i % 2 ? 0 : 4)) >> 4;
            return;
        default: return convert(bytes + first, values, count, same);
    }
}

void encode(int type, const float* values, int64_t count, void* data, int64_t first) {
    auto halves = static_cast<uint16_t*>(data) + first;
    auto same = [](float value) { return value; };
    switch (type) {
        case FLOAT16: return convert(values, halves, count, [](float value) { return to_half(value); });
        case BF16: return convert(values, halves, count, [](float value) { return to_bfloat(value); });
        case INT32: return convert(values, static_cast<int32_t*>(data) + first, count, same);
        case INT64: return convert(values, static_cast<int64_t*>(data) + first, count, same);
        default: return convert(values, static_cast<float*>(data) + first, count, same);
    }
}

void scale_row(float* __restrict values, const float* offsets, const float* scales, int64_t count) {
    for (int64_t i = 0; i < count; i++) values[i] = (values[i] + offsets[i]) * scales[i];
}

void add_outer_product(const float* x, int64_t m, int64_t stride, const float* row, int64_t n, float* __restrict out) {
    for (int64_t i = 0; i < m; i++, out += n) {
        for (int64_t j = 0; j < n; j++) out[j] += x[i * stride] * row[j];
    }
}

void combine(Arithmetic kind, float factor, const float* left, int64_t left_step, const float* right,
             int64_t right_step, int64_t count, float* __restrict out) {
    auto each = [&](auto one) {
        if (left_step && right_step) for (int64_t i = 0; i < count; i++) out[i] = one(left[i], right[i]);
        else if (left_step) for (int64_t i = 0; i < count; i++) out[i] = one(left[i], *right);
        else for (int64_t i = 0; i < count; i++) out[i] = one(*left, right[i * right_step]);
    };
    switch (kind) {
        case ADD: return each([=](float a, float b) { return a + factor * b; });
        case MULTIPLY: return each([](float a, float b) { return a * b; });
        case DIVIDE: return each([](float a, float b) { return a / b; });
        case LESS: return each([](float a, float b) { return float(a < b); });
    }
}

void multiply_rows(const float* x, int64_t m, const float* weight, int64_t n, int64_t k, float* out, int64_t stride) {
    for (int64_t i = 0; i < m; i++) {
        const float* row = x + i * k;
        int64_t j = 0;
        for (; j + 4 <= n; j += 4) {
            const float* four = weight + j * k;
            float a = 0, b = 0, c = 0, d = 0;
#pragma omp simd reduction(+ : a, b, c, d)
            for (int64_t p = 0; p < k; p++) {
                a += row[p] * four[p], b += row[p] * four[k + p];
                c += row[p] * four[2 * k + p], d += row[p] * four[3 * k + p];
            }
            float* sums = out + i * stride + j;
            sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
        }
        for (; j < n; j++) out[i * stride + j] = dot(row, weight + j * k, k);
    }
}

float attend(const float* query, const float* keys, const float* values, int64_t stride, const float* hidden,
             int64_t length, int64_t size, float scale, float* scores, float* __restrict out) {
    float most = -INFINITY, total = 0;
    for (int64_t i = 0; i < length; i++) {
        scores[i] = hidden[i] ? -INFINITY : scale * dot(query, keys + i * stride, size);
        most = scores[i] > most ? scores[i] : most;
    }
    memset(out, 0, size * sizeof *out);
    for (int64_t i = 0; i < length; i++) {
        float share = hidden[i] ? 0 : expf(scores[i] - most);
        total += share;
        for (int64_t p = 0; p < size; p++) out[p] += share * values[i * stride + p];
    }
    for (int64_t p = 0; p < size; p++) out[p] /= total;
    return most + logf(total);
}
