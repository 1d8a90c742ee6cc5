// The integer products of x86 without VNNI. The including file defines INTRINSIC(name), which picks an intrinsic of its
// own width.

typedef long long Integers __attribute__((vector_size(4 * LANES)));  // the type that the intrinsics take

// Adds products in 16 bits for as long as they are sure to fit, which depends on `bits`, and then widens the sum.
INLINE Ints dot(const Words* codes, int count, const uint32_t* x, int bits) {
  const int run = bits <= 4 ? 8 : bits == 5 ? 4 : bits == 6 ? 2 : 1;
  Ints total = {0};
  UNROLL for (int first = 0; first < count; first += run) {
    Integers sum = {0};
    UNROLL for (int i = first, end = least(first + run, count); i < end; ++i) {
      sum = INTRINSIC(add_epi16)(sum, INTRINSIC(maddubs_epi16)((Integers)codes[i], (Integers)input(x, i)));
      __asm__("" : "+v"(sum));  // without this, GCC adds the products as a tree and runs out of registers
    }
    total += (Ints)INTRINSIC(madd_epi16)(sum, INTRINSIC(set1_epi16)(1));
  }
  return total;
}

INLINE Ints add_pairs(Ints sums, Words a, const void* b) {
  return sums + (Ints)INTRINSIC(madd_epi16)((Integers)a, (Integers)broadcast_word(b));
}
