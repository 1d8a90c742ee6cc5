// The fallback for any little-endian CPU. It uses the compiler's generic vectors and no intrinsics.
#include "../isa.h"

#define IS_TUNED false
enum { EXTENSIONS = 0, TILE_PANELS = 1, TILE_TOKENS = 1 };
enum { LANES = 4, REGISTERS = 16, SIGNED_CODES = true, SATURATES = false, COPIES = LANES };
#include "../kernels/vector.h"

typedef int16_t Shorts __attribute__((vector_size(4 * LANES)));

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats larger(Floats a, Floats b) { return choose(a > b, a, b); }

// A float16's bits, shifted into a float32's places, give a value that is 2^112 times too small, even for a subnormal.
INLINE Floats load_halves(const void* halves) {
  Halves stored;
  memcpy(&stored, halves, sizeof stored);
  const Words bits = __builtin_convertvector(stored, Words), size = bits & 0x7fff;
  const Words infinite = (Words)(size >= 0x7c00) & 0x7f800000;
  return (Floats)((Words)((Floats)(size << 13) * 0x1p112f) | infinite | (bits & 0x8000) << 16);
}

// Adding and subtracting a power of two that is 2^13 times as large as a value rounds it to float16's precision.
INLINE void store_halves(void* halves, Floats values) {
  const Words bits = (Words)values, sign = bits >> 16 & 0x8000;
  const Floats size = magnitude(values);
  const Floats large = larger((Floats)(bits & 0x7f800000), splat(0x1p-14f)) * 0x1p13f;
  const Words finite = (Words)((size + large - large) * 0x1p-112f) >> 13;
  const Words beyond = 0x7c00 | ((Words)(values != values) & 0x200), fits = (Words)(size < 65520.0f);
  const Halves stored = __builtin_convertvector(sign | (finite & fits) | (beyond & ~fits), Halves);
  memcpy(halves, &stored, sizeof stored);
}

INLINE Words load_bytes(const void* bytes) {
  int8_t stored __attribute__((vector_size(2 * LANES)));
  memcpy(&stored, bytes, sizeof stored);
  return (Words) __builtin_convertvector(stored, Shorts);
}

INLINE Ints add_pairs(Ints sums, Words a, const void* b) {
  const Words given = broadcast_word(b);
  return sums + ((Ints)(a << 16) >> 16) * ((Ints)(given << 16) >> 16) + ((Ints)a >> 16) * ((Ints)given >> 16);
}

INLINE Words load_quads(const uint8_t* place, size_t stride) { return (Words)load(place); }

static NOINLINE Words look_up(const uint8_t* table, Words indexes) {
  uint8_t bytes[sizeof indexes];
  memcpy(bytes, &indexes, sizeof bytes);
  for (size_t i = 0; i < sizeof bytes; ++i) bytes[i] = table[bytes[i]];
  return (Words)load(bytes);
}

// Multiplies in 16 bits, which hold the product of two bytes and are fast on every CPU.
INLINE Ints dot(const Words* codes, int count, const uint32_t* x, int bits) {
  Ints total = {0};
  for (int i = 0; i < count; ++i) {
    const Words given = input(x, i);
    const Shorts even = ((Shorts)(codes[i] << 8) >> 8) * ((Shorts)(given << 8) >> 8);
    const Words sums = (Words)(even + ((Shorts)codes[i] >> 8) * ((Shorts)given >> 8));
    total += ((Ints)(sums << 16) >> 16) + ((Ints)sums >> 16);
  }
  return total;
}

#include "../kernels/all.h"
DEFINE_ISA(plain, 0);
