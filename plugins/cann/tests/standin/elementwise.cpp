// Operators that work value by value, or row by row.
#include <algorithm>
#include <cmath>

#include "tensors.h"

namespace {

Work unary(Tensor x, Tensor out, std::function<float(float)> function) {
    expect(x.is_float() && x.type == out.type && x.shape == out.shape, "the result is not of the input's kind");
    return {{x}, {out}, [=] {
        Floats values = x.read();
        for (float& value : values) value = function(value);
        out.write(values);
    }};
}

Work conversion(Tensor x, Tensor out) {
    expect(x.shape == out.shape, "the shapes differ");
    expect(x.type != INT4 && (out.is_float() || out.type == INT32 || out.type == INT64), "the types are not modelled");
    return {{x}, {out}, [=] { out.write(x.read()); }};
}

// The steps through an operand's values along each axis of the result: 0 where it is broadcast.
Dims broadcast_steps(const Tensor& x, const Dims& shape) {
    expect(x.shape.size() <= shape.size(), "the shapes do not broadcast");
    Dims steps(shape.size());
    for (int64_t own = x.shape.size(), axis = shape.size(), step = 1; own--, axis--, own >= 0; step *= x.shape[own]) {
        expect(x.shape[own] == 1 || x.shape[own] == shape[axis], "the shapes do not broadcast");
        steps[axis] = x.shape[own] == 1 ? 0 : step;
    }
    return steps;
}

Work binary(Arithmetic kind, Tensor left, Tensor right, Tensor out, float factor = 0) {
    int promoted = left.type == right.type ? left.type : FLOAT;
    expect(left.is_float() && right.is_float() && out.type == promoted, "the result is not of the promoted type");
    Dims shape = out.shape, left_steps = broadcast_steps(left, shape), right_steps = broadcast_steps(right, shape);
    for (size_t axis = 0; axis < shape.size(); axis++) {
        expect(shape[axis] == 1 || left_steps[axis] || right_steps[axis], "the result is larger than its operands");
    }
    return {{left, right}, {out}, [=] {
        Floats a = left.read(), b = right.read(), results(out.count());
        for (int64_t count = shape.back(), row = 0; row * count < int64_t(results.size()); row++) {
            int64_t i = 0, j = 0;
            for (int64_t axis = shape.size() - 1, rest = row; axis--; rest /= shape[axis]) {
                i += rest % shape[axis] * left_steps[axis], j += rest % shape[axis] * right_steps[axis];
            }
            combine(kind, factor, &a[i], left_steps.back(), &b[j], right_steps.back(), count, &results[row * count]);
        }
        out.write(results);
    }};
}

// Sums along an axis, and keeps either every partial sum or only the last.
Work summation(Tensor x, int64_t axis, int type, Tensor out, bool partial) {
    expect(x.type == FLOAT && type == FLOAT && out.type == FLOAT, "only sums of float32 are modelled");
    expect(axis >= 0 && axis < int64_t(x.shape.size()), "there is no such axis");
    Dims wanted = x.shape;
    if (!partial) wanted[axis] = 1;
    expect(out.shape == wanted, "the result does not fit");
    return {{x}, {out}, [=] {
        Floats values = x.read(), totals;
        int64_t inner = 1;
        for (size_t later = axis + 1; later < x.shape.size(); later++) inner *= x.shape[later];
        for (float *run = values.data(), *end = run + values.size(); run < end; run += x.shape[axis] * inner) {
            int64_t count = x.shape[axis] * inner;
            for (int64_t i = inner; i < count; i++) run[i] += run[i - inner];
            totals.insert(totals.end(), run + count - inner, run + count);
        }
        out.write(partial ? values : totals);
    }};
}

}  // namespace

OPERATOR(Silu, (Handle x, Handle out), (x, out)) {
    return unary(tensor(x), tensor(out), [](float v) { return v / (1 + std::exp(-v)); });
}

OPERATOR(Tanh, (Handle x, Handle out), (x, out)) {
    return unary(tensor(x), tensor(out), [](float v) { return std::tanh(v); });
}

OPERATOR(Sin, (Handle x, Handle out), (x, out)) {
    return unary(tensor(x), tensor(out), [](float v) { return std::abs(v) > 1e7 ? NAN : std::sin(v); });
}

OPERATOR(Exp, (Handle x, Handle out), (x, out)) {
    return unary(tensor(x), tensor(out), [](float v) { return std::exp(v); });
}

OPERATOR(Sigmoid, (Handle x, Handle out), (x, out)) {
    return unary(tensor(x), tensor(out), [](float v) { return 1 / (1 + std::exp(-v)); });
}

OPERATOR(LogSigmoid, (Handle x, Handle out), (x, out)) {
    return unary(tensor(x), tensor(out), [](float v) { return std::min(v, 0.f) - std::log1p(std::exp(-std::abs(v))); });
}

OPERATOR(NeScalar, (Handle x, Handle other, Handle out), (x, other, out)) {
    return unary(tensor(x), tensor(out), [from = follow<Scalar>(other).value](float v) { return v != from; });
}

OPERATOR(GeluV2, (Handle x, int64_t approximate, Handle out), (x, approximate, out)) {
    expect(approximate == 0 || approximate == 1, "there is no such form");
    if (!approximate) return unary(tensor(x), tensor(out), [](float v) { return v / 2 * std::erfc(-v * M_SQRT1_2); });
    return unary(tensor(x), tensor(out), [](float v) {
        return v / 2 * (1 + std::tanh(0.79788456f * (v + 0.044715f * v * v * v)));
    });
}

OPERATOR(Clamp, (Handle x, Handle low_, Handle high_, Handle out), (x, low_, high_, out)) {
    expect(low_ || high_, "there is no bound");
    float low = low_ ? follow<Scalar>(low_).value : -INFINITY, high = high_ ? follow<Scalar>(high_).value : INFINITY;
    return unary(tensor(x), tensor(out), [=](float v) { return std::max(std::min(v, high), low); });
}

OPERATOR(Muls, (Handle x, Handle factor, Handle out), (x, factor, out)) {
    return unary(tensor(x), tensor(out), [by = follow<Scalar>(factor).value](float v) { return v * by; });
}

OPERATOR(Cast, (Handle x, int type, Handle out), (x, type, out)) {
    expect(tensor(out).type == type, "the result is not of the type asked for");
    return conversion(tensor(x), tensor(out));
}

OPERATOR(InplaceCopy, (Handle target, Handle source), (target, source)) {
    return conversion(tensor(source), tensor(target));
}

OPERATOR(Add, (Handle left, Handle right, Handle alpha, Handle out), (left, right, alpha, out)) {
    return binary(ADD, tensor(left), tensor(right), tensor(out), follow<Scalar>(alpha).value);
}

OPERATOR(Mul, (Handle left, Handle right, Handle out), (left, right, out)) {
    return binary(MULTIPLY, tensor(left), tensor(right), tensor(out));
}

OPERATOR(Div, (Handle left, Handle right, Handle out), (left, right, out)) {
    return binary(DIVIDE, tensor(left), tensor(right), tensor(out));
}

OPERATOR(LtTensor, (Handle left, Handle right, Handle out), (left, right, out)) {
    return binary(LESS, tensor(left), tensor(right), tensor(out));
}

OPERATOR(ArgMax, (Handle x_, int64_t axis, bool keep, Handle out_), (x_, axis, keep, out_)) {
    Tensor x = tensor(x_), out = tensor(out_);
    expect(x.is_float() && x.shape.size() == 2 && axis == 1 && !keep, "only reducing a matrix's rows is modelled");
    expect(out.type == INT32 && out.shape == Dims{x.shape[0]}, "the result has not one integer for each row");
    return {{x}, {out}, [=] {
        Floats values = x.read(), results;
        for (auto row = values.begin(); row < values.end(); row += x.shape[1]) {
            results.push_back(std::max_element(row, row + x.shape[1]) - row);
        }
        out.write(results);
    }};
}

OPERATOR(ReduceSum, (Handle x, Handle axes, bool keep, int type, Handle out), (x, axes, keep, type, out)) {
    const Dims& reduced = follow<IntArray>(axes).values;
    expect(reduced.size() == 1 && keep, "only a sum along one axis that stays is modelled");
    return summation(tensor(x), reduced[0], type, tensor(out), false);
}

OPERATOR(Cumsum, (Handle x, int64_t axis, int type, Handle out), (x, axis, type, out)) {
    return summation(tensor(x), axis, type, tensor(out), true);
}

OPERATOR(Softmax, (Handle x_, int64_t axis, Handle out_), (x_, axis, out_)) {
    Tensor x = tensor(x_), out = tensor(out_);
    expect(x.is_float() && x.shape.size() == 2 && axis == 1, "only the softmax of a matrix's rows is modelled");
    expect(out.type == x.type && out.shape == x.shape, "the result is not of the input's kind");
    return {{x}, {out}, [=] {
        Floats values = x.read();
        for (auto row = values.begin(); row < values.end(); row += x.shape[1]) {
            float most = *std::max_element(row, row + x.shape[1]), total = 0;
            for (int64_t i = 0; i < x.shape[1]; i++) total += row[i] = std::exp(row[i] - most);
            for (int64_t i = 0; i < x.shape[1]; i++) row[i] /= total;
        }
        out.write(values);
    }};
}

OPERATOR(RmsNorm, (Handle x_, Handle gain_, double epsilon, Handle out_, Handle rstd_),
         (x_, gain_, epsilon, out_, rstd_)) {
    Tensor x = tensor(x_), gain = tensor(gain_), out = tensor(out_), rstd = tensor(rstd_);
    expect(x.is_float() && out.type == x.type && (gain.type == x.type || gain.type == FLOAT), "the types do not fit");
    expect(x.shape.size() == 2 && out.shape == x.shape && gain.shape == Dims{x.shape[1]}, "the shapes do not fit");
    expect(rstd.type == FLOAT && rstd.shape == Dims{x.shape[0], 1}, "rstd is not float32 of shape (rows, 1)");
    return {{x, gain}, {out, rstd}, [=] {
        Floats values = x.read(), gains = gain.read(), factors(x.shape[0]);
        int64_t width = x.shape[1];
        for (int64_t row = 0; row < x.shape[0]; row++) {
            float *own = &values[row * width], squares;
            multiply_rows(own, 1, own, 1, width, &squares, 1);
            factors[row] = 1 / std::sqrt(squares / width + epsilon);
            for (int64_t i = 0; i < width; i++) own[i] *= factors[row] * gains[i];
        }
        out.write(values), rstd.write(factors);
    }};
}

OPERATOR(RotaryPositionEmbedding, (Handle x_, Handle cos_, Handle sin_, int64_t mode, Handle out_),
         (x_, cos_, sin_, mode, out_)) {
    Tensor x = tensor(x_), cos = tensor(cos_), sin = tensor(sin_), out = tensor(out_);
    expect(x.is_float() && cos.type == x.type && sin.type == x.type && out.type == x.type, "the types differ");
    expect(mode == 0 && x.shape.size() == 4 && x.shape[0] == 1, "only rotating halves of (1, S, N, D) is modelled");
    int64_t heads = x.shape[2], size = x.shape[3];
    expect(heads < 1000 && size < 896 && size % 2 == 0, "the heads are too many, too large or odd");
    expect(cos.shape == Dims{1, x.shape[1], 1, size} && sin.shape == cos.shape, "the tables are not (1, S, 1, D)");
    expect(out.shape == x.shape && out.is_dense(), "the result is not dense and of the input's shape");
    return {{x, cos, sin}, {out}, [=] {
        Floats values = x.read(), cosines = cos.read(), sines = sin.read(), results(values.size());
        for (int64_t head = 0; head < x.shape[1] * heads; head++) {
            for (int64_t i = 0, at = head * size, angle = head / heads * size; i < size; i++, at++, angle++) {
                float partner = i < size / 2 ? -values[at + size / 2] : values[at - size / 2];
                results[at] = values[at] * cosines[angle] + partner * sines[angle];
            }
        }
        out.write(results);
    }};
}
