// Matrix products. They sum in float32, and round once at the end.
#include <algorithm>
#include <cmath>

#include "tensors.h"

namespace {

constexpr int64_t LARGEST_SIDE = 65535, MOST_GROUPS = 1024, ROWS_AT_ONCE = 16;

// Adds the product of m rows of x and a weight [k, n] to `sums`. Codes are unpacked in groups, and rounded to the type
// of their scales.
void multiply(const float* x, int64_t m, Tensor weight, const Tensor* scales, const Tensor* offsets, float* sums) {
    int64_t k = weight.shape[0], n = weight.shape[1];
    const char* stored = weight.memory();
    if (!scales && weight.transposed().is_dense()) {
        Floats rows(ROWS_AT_ONCE * k);
        for (int64_t first = 0; first < n; first += ROWS_AT_ONCE) {
            int64_t count = std::min(ROWS_AT_ONCE, n - first);
            decode(weight.type, stored, weight.offset + first * k, count * k, rows.data());
            multiply_rows(x, m, rows.data(), count, k, sums + first, n);
        }
        return;
    }
    Floats row(n), factors = scales ? scales->read() : Floats(), shifts = offsets ? offsets->read() : Floats(n);
    std::vector<uint16_t> rounded(n);
    for (int64_t i = 0; i < k; i++) {
        decode(weight.type, stored, weight.offset + i * n, n, row.data());
        if (scales) {
            int64_t first = i / (k / scales->shape[0]) * n;
            scale_row(row.data(), &shifts[offsets ? first : 0], &factors[first], n);
            encode(scales->type, row.data(), n, rounded.data(), 0);
            decode(scales->type, rounded.data(), 0, n, row.data());
        }
        add_outer_product(x + i, m, k, row.data(), n, sums);
    }
}

void expect_product(Tensor x, Tensor weight, Tensor out) {
    expect(x.shape.size() == 2 && weight.shape.size() == 2 && x.shape[1] == weight.shape[0], "the shapes do not fit");
    expect(out.type == x.type && out.shape == Dims{x.shape[0], weight.shape[1]}, "the result does not fit");
    expect(weight.is_dense() || weight.transposed().is_dense(), "a weight is dense or a plain transpose");
}

void expect_codes(Tensor x, Tensor weight, Tensor scales) {
    expect(x.is_half() && scales.type == x.type, "x and the scales are not of one 16-bit type");
    expect(weight.type == INT8 || weight.type == INT4, "the weight is not of codes");
    expect(weight.is_dense() && scales.is_dense(), "only untransposed codes, as Huawei recommends, are modelled");
    expect(weight.type == INT8 || weight.shape[1] % 2 == 0, "the inner axis of 4-bit codes is odd");
    expect(scales.shape.size() == 2 && scales.shape[1] == weight.shape[1], "the scales do not fit");
    expect(weight.shape[0] % scales.shape[0] == 0, "the groups do not divide the weight");
}

Task product(Tensor x, Tensor weight, std::vector<Tensor> scales, Tensor out) {
    expect(x.is_dense() && out.is_dense(), "only a dense x and a dense result are modelled");
    return [=] {
        Floats sums(out.count());
        multiply(x.read().data(), x.shape[0], weight, scales.empty() ? nullptr : &scales[0], nullptr, sums.data());
        out.write(sums);
    };
}

}  // namespace

OPERATOR(Matmul, (Handle x_, Handle weight_, Handle out_, int8_t math), (x_, weight_, out_, math)) {
    Tensor x = tensor(x_), weight = tensor(weight_), out = tensor(out_);
    expect(x.is_float() && weight.type == x.type && math == 0, "the types differ, or are not to be kept");
    expect_product(x, weight, out);
    return {{x, weight}, {out}, product(x, weight, {}, out)};
}

OPERATOR(BatchMatMul, (Handle x_, Handle other_, Handle out_, int8_t math), (x_, other_, out_, math)) {
    Tensor x = tensor(x_), other = tensor(other_), out = tensor(out_);
    expect(x.is_float() && other.type == x.type && math == 0, "the types differ, or are not to be kept");
    for (const Tensor& each : {x, other, out}) {
        expect(each.shape.size() == 3 && each.shape[0] == x.shape[0], "the operands are not batches of one size");
    }
    expect(out.is_dense(), "the result is not dense");
    expect_product(x.row(0), other.row(0), out.row(0));
    return {{x, other}, {out}, [=] {
        Floats inputs = x.read(), sums(out.count());
        for (int64_t m = x.shape[1], i = 0; i < x.shape[0]; i++) {
            multiply(&inputs[i * m * x.shape[2]], m, other.row(i), nullptr, nullptr, &sums[i * m * out.shape[2]]);
        }
        out.write(sums);
    }};
}

OPERATOR(WeightQuantBatchMatmulV2,
         (Handle x_, Handle weight_, Handle scales_, Handle offsets, Handle out_scale, Handle out_offset, Handle bias,
          int group, Handle out_),
         (x_, weight_, scales_, offsets, out_scale, out_offset, bias, group, out_)) {
    Tensor x = tensor(x_), weight = tensor(weight_), scales = tensor(scales_), out = tensor(out_);
    expect(!offsets && !out_scale && !out_offset && !bias, "offsets, a bias and a quantised result are not modelled");
    expect_product(x, weight, out);
    int64_t k = weight.shape[0], n = weight.shape[1];
    expect(k <= LARGEST_SIDE && n <= LARGEST_SIDE, "a side of the weight is above 65535");
    expect(group >= 32 && group < k && group % 32 == 0 && k % group == 0, "the group size is not supported");
    expect_codes(x, weight, scales);
    expect(scales.shape[0] == k / group, "the scales do not fit");
    return {{x, weight, scales}, {out}, product(x, weight, {scales}, out)};
}

// The form with one x, one stack of weights and one result, whose rows are grouped.
OPERATOR(GroupedMatmulV5,
         (Handle x_, Handle stack_, Handle bias, Handle scale, Handle offset, Handle scales_, Handle offsets_,
          Handle token_scale, Handle ends_, Handle active_in, Handle active_scale, Handle active_offset, int64_t split,
          int64_t axis, int64_t list_type, int64_t activation, Handle tuning, Handle out_, Handle features,
          Handle out_scale),
         (x_, stack_, bias, scale, offset, scales_, offsets_, token_scale, ends_, active_in, active_scale,
          active_offset, split, axis, list_type, activation, tuning, out_, features, out_scale)) {
    for (Handle option :
         {bias, scale, offset, token_scale, active_in, active_scale, active_offset, tuning, features, out_scale}) {
        expect(!option, "an optional tensor is not modelled");
    }
    expect((split == 2 || split == 3) && !axis && !list_type && !activation, "a mode is not modelled");
    Tensor x = only_tensor(x_), stack = only_tensor(stack_), ends = tensor(ends_), out = only_tensor(out_);
    expect(stack.shape.size() == 3 && stack.shape[0] <= MOST_GROUPS, "the weights are not a stack of at most 1024");
    expect(ends.type == INT64 && ends.shape == Dims{stack.shape[0]}, "the group list is not an int64 for each weight");
    expect_product(x, stack.row(0), out);
    expect(x.is_dense() && std::max(stack.shape[1], stack.shape[2]) <= LARGEST_SIDE, "x is strided, or too wide");
    std::vector<Tensor> unpacking;
    if (stack.is_float()) {
        expect(stack.type == x.type && !scales_ && !offsets_, "float weights take x's type, and no scales");
    } else {
        expect(stack.type == INT4 && !is_950(), "only 4-bit weights have groups, and not on the 950");
        expect(scales_ && offsets_, "quantised weights need scales and offsets");
        unpacking = {only_tensor(scales_), only_tensor(offsets_)};
        for (const Tensor& each : unpacking) {
            expect(each.shape == unpacking[0].shape && each.shape[0] == stack.shape[0], "the scales do not fit");
            expect_codes(x, stack.row(0), each.row(0));
        }
    }
    Work work{unpacking, {out}, [=] {
        Floats inputs = x.read(), sums(out.count()), list = ends.read();
        int64_t start = 0;
        for (int64_t group = 0; group < stack.shape[0]; start = list[group++]) {
            int64_t count = list[group] - start;
            require(count >= 0 && list[group] <= x.shape[0], DEVICE_FAULT, "the group list falls, or leaves x");
            if (!count) continue;
            number("groups multiplied")++;
            std::vector<Tensor> own;
            for (const Tensor& each : unpacking) own.push_back(each.row(group));
            multiply(&inputs[start * x.shape[1]], count, stack.row(group), own.empty() ? nullptr : &own[0],
                     own.empty() ? nullptr : &own[1], &sums[start * out.shape[1]]);
        }
        std::fill(sums.begin() + start * out.shape[1], sums.end(), NAN);  // a device leaves those rows as they were
        out.write(sums);
    }};
    work.inputs.insert(work.inputs.end(), {x, stack, ends});
    return work;
}
