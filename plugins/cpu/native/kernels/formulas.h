// Mathematical functions of vectors. Each gives NaN for a NaN, so that the fault shows in the logits.

static const float ROUNDER = 0x1.8p23f;  // adding it leaves the nearest whole number in the low bits

// exp(x). The result is zero for x below -60, since a subnormal product would be a hundred times slower.
INLINE Floats exponential(Floats x) {
  const Floats bounded = -larger(splat(-88.0f), -x);
  const Floats shifted = multiply_add(bounded, splat(1.44269504f), splat(ROUNDER)), twos = shifted - ROUNDER;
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

INLINE Floats apply(Function function, Floats x, Floats y, float constant) {
  switch (function) {
    case SILU: return x / (1.0f + exponential(-x));
    case GELU: return x / (1.0f + exponential(-1.5957691216f * (x + 0.044715f * x * x * x)));
    case SIGMOID: return 1.0f / (1.0f + exponential(-x));
    case ADD: return x + y;
    case MULTIPLY: return x * y;
    case SCALE: return x * constant;
    default: return constant - 2 * constant / (1.0f + exponential(x * (2 / constant)));
  }
}

// RMSNorm's factor, which scales `size` values to a mean square of one.
INLINE float norm_factor(const float* x, int size, float epsilon) {
  Floats squares = {0};
  for (int i = 0; i < size; i += LANES) {
    const Floats values = load_some(x + i, size - i);
    squares = multiply_add(values, values, squares);
  }
  return 1 / sqrtf(sum_of(squares) / size + epsilon);
}
