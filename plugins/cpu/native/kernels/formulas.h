// Mathematical functions of vectors. Each gives NaN for a NaN, so that the fault shows in the logits.

static const float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest whole number in the low bits
static const float LOG2_E = 1.44269504f;

// exp(x). The result is zero for x below -60, since a subnormal product would be a hundred times slower.
INLINE Floats exponential(Floats x) {
  const Floats bounded = -larger(splat(-88.0f), -x);
  const Floats shifted = multiply_add(bounded, splat(LOG2_E), splat(ROUNDER)), twos = shifted - ROUNDER;
  const Floats rest = multiply_add(twos, splat(2.12194440e-4f), multiply_add(twos, splat(-0.693359375f), bounded));
  Floats series = splat(1.0f / 720);
  UNROLL for (int power = 5, factorial = 120; power >= 0; factorial /= most(power, 1), --power) {
    series = multiply_add(series, rest, splat(1.0f / factorial));
  }
  return choose(x < -60.0f, splat(0), series * (Floats)(((Words)shifted + 127) << 23));
}

// 2^x for an x of at most zero, to within 3 parts in 10^7. The result is zero below -86, for the same reason.
INLINE Floats power_of_two(Floats x) {
  static const float FITTED[] = {1.326472e-3f, 9.671513e-3f, 5.550734e-2f, 2.4022242e-1f, 6.9314698e-1f, 1};
  const Floats shifted = x + (ROUNDER + 127), rest = x - (shifted - (ROUNDER + 127));
  Floats series = splat(FITTED[0]);
  UNROLL for (int i = 1; i < 6; ++i) series = multiply_add(series, rest, splat(FITTED[i]));
  return choose(x < -86.0f, splat(0), series * (Floats)((Words)shifted << 23));
}

INLINE Floats at_least(float low, Floats x) { return larger(splat(low), x); }

INLINE Floats at_most(float high, Floats x) { return -larger(splat(-high), -x); }

// The normal distribution function, to within 2 * 10^-7. The polynomial is fitted to the logarithm
// of its tail, and falls without end.
INLINE Floats normal_distribution(Floats x) {
  static const float FITTED[] = {-2.8350455e-6f, 3.9379007e-5f, -1.8618534e-4f,
                                 -1.3692653e-4f, 7.0634101e-3f, -5.2496173e-2f,
                                 -4.592082e-1f,  -1.1511052f,   -1};
  Floats series = splat(FITTED[0]);
  UNROLL for (int i = 1; i < 9; ++i) series = multiply_add(series, magnitude(x), splat(FITTED[i]));
  const Floats tail = power_of_two(series);
  return choose(x < 0.0f, tail, 1.0f - tail);
}

// The experts of gpt-oss.
INLINE Floats clamped_swiglu(Floats gate, Floats up, float steepness, float limit) {
  const Floats bounded = at_most(limit, gate);
  return (at_least(-limit, at_most(limit, up)) + 1.0f) * bounded / (1.0f + exponential(-steepness * bounded));
}

INLINE Floats apply(Function function, Floats x, Floats y, float constant, float limit) {
  switch (function) {
    case SILU: return x / (1.0f + exponential(-x));
    case GELU: return x / (1.0f + exponential(-1.5957691216f * (x + 0.044715f * x * x * x)));
    case ERF_GELU: return x * normal_distribution(x);
    case SIGMOID: return 1.0f / (1.0f + exponential(-x));
    case RELU: return at_least(0, x);
    case SQUARED_RELU: return at_least(0, x) * at_least(0, x);
    case CLAMP: return at_most(limit, at_least(constant, x));
    case CLAMPED_SWIGLU: return clamped_swiglu(x, y, constant, limit);
    case ADD: return x + y;
    case MULTIPLY: return x * y;
    case SCALE: return x * constant;
    case SOFTCAP: return constant - 2 * constant / (1.0f + exponential(x * (2 / constant)));
    default: return x;
  }
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

// RMSNorm's factor, which scales `size` values to a mean square of one.
INLINE float norm_factor(const float* x, int size, float epsilon) {
  Floats squares = {0};
  for (int i = 0; i < size; i += LANES) {
    const Floats values = load_some(x + i, size - i);
    squares = multiply_add(values, values, squares);
  }
  return 1 / sqrtf(sum_of(squares) / size + epsilon);
}

// What LayerNorm does to a row before its gain: it subtracts `mean`, and multiplies by `factor`.
typedef struct {
  float mean, factor;
} Moments;

INLINE Moments moments_of(const float* x, int size, float epsilon) {
  Floats sums = {0}, squares = {0};
  for (int i = 0; i < size; i += LANES) sums += load_some(x + i, size - i);
  const float mean = sum_of(sums) / size;
  for (int i = 0; i < size; i += LANES) {
    const Floats centred = choose(lane_numbers() < size - i, load_some(x + i, size - i) - mean, splat(0));
    squares = multiply_add(centred, centred, squares);
  }
  return (Moments){mean, 1 / sqrtf(sum_of(squares) / size + epsilon)};
}

// LayerNorm of the vector at column `at`, with the gain in `op->y` and the bias in `op->z`.
INLINE Floats layer_normed(const Op* op, Moments moments, Floats values, int at, int left) {
  return (values - moments.mean) * moments.factor * load_some(op->y + at, left) + load_some(op->z + at, left);
}
