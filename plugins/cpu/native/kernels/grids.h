// Unpacks IQ1, IQ2 and IQ3, which store each run of four or eight weights as an index into a table, the grid.
//
// storage.py makes each run of a grid into 16 bits, with a field for each weight: the rank of its magnitude. One
// `look_up_runs` then finds two neighbouring runs for every row, and each word of codes takes one field from each of
// their four bytes. A word's codes are therefore not neighbours, and prepare.h orders the input to match.

// Bytes 2n and 2n + 1 of the words that start at byte `at`, each widened to 16 bits.
INLINE Words byte_pair(const uint8_t* block, int at, unsigned n) {
  const Words two = word(block, at + n / 2 * 4) >> n % 2 * 16;
  return (two & 0xff) | (two << 8 & 0xff0000);
}

// The two fields of `bits` bits at the bottom of `stored`, each moved to bit `to` of its own 16 bits.
INLINE Words field_pair(Words stored, int bits, int to) {
  const uint32_t mask = ((1u << bits) - 1) << to;
  return (stored << to & mask) | (stored << (16 + to - bits) & mask << 16);
}

// Completes the seven signs in each 16 bits with the eighth, which makes the number of negative ones even.
INLINE Words with_parity(Words sevens) {
  static const uint8_t ODD[16] = {0, 128, 128, 0, 128, 0, 0, 128, 128, 0, 0, 128, 0, 128, 128, 0};
  return sevens | look_up(ODD, (sevens ^ sevens >> 4) & 0x000f000f);
}

// The 16 bits of group `g` in IQ1_S: three more bits for each of its four indexes, its scale and the sign of its shift.
INLINE Words iq1_s_extras(const uint8_t* block, unsigned g) { return (Words)field(block, 34, 2 * g, 0, 16); }

// The grid's entries for the block's weights 16n to 16n + 15, in a type whose runs have eight.
INLINE Words long_runs(Type type, const uint8_t* block, const uint16_t* grid, unsigned n) {
  switch (type) {
    case IQ1_S: {
      const Words high = field_pair(iq1_s_extras(block, n / 2) >> n % 2 * 6, 3, 8);
      return look_up_runs(grid, 2048, byte_pair(block, 2, n) | high);
    }
    case IQ1_M: {
      const Words high = field_pair((Words)field(block, 32, n, 0, 8), 4, 8) & 0x07000700;
      return look_up_runs(grid, 2048, byte_pair(block, 0, n) | high);
    }
    case IQ2_XXS: return look_up_runs(grid, 256, byte_pair(block, 2 + n / 2 * 8, n % 2));
    case IQ2_XS: return look_up_runs(grid, 512, word(block, 2 + 4 * n) & 0x01ff01ff);
    default: {
      const Words high = field_pair((Words)field(block, 66, n / 2, n % 2 * 4, 4), 2, 8);
      return look_up_runs(grid, 1024, byte_pair(block, 2, n) | high);
    }
  }
}

// The signs of the block's weights 16n to 16n + 15, as eight bits at the bottom of each 16.
INLINE Words signs_of(Type type, const uint8_t* block, unsigned n) {
  switch (type) {
    case IQ1_M: {  // here a sign is that of a whole run's shift
      const Words negative = field_pair((Words)field(block, 32, n, 0, 8), 4, 0) >> 3 & 0x00010001;
      return (negative << 8) - negative;
    }
    case IQ2_XXS: return with_parity(field_pair(word(block, 6 + n / 2 * 8) >> n % 2 * 14, 7, 0));
    case IQ2_XS: return with_parity(word(block, 2 + 4 * n) >> 9 & 0x007f007f);
    case IQ2_S: return byte_pair(block, 34, n);
    case IQ3_XXS: return with_parity(field_pair(word(block, 66 + n / 2 * 4) >> n % 2 * 14, 7, 0));
    default: return byte_pair(block, 74, n);
  }
}

// Unpacks the block's weights 16n to 16n + 15 into four words, in IQ1 or IQ2.
INLINE void unpack_long_runs(Type type, const uint8_t* block, const uint16_t* grid, unsigned n, Words codes[4]) {
  // The codes for the ranks 0 to 3, and then for the same with a negative sign.
  static const uint8_t SHIFTED[16] = {9, 17, 25, 0, 7, 15, 23};
  static const uint8_t SIGNED[16] = {64 + 8, 64 + 25, 64 + 43, 0, 64 - 8, 64 - 25, 64 - 43};
  const Words ranks = long_runs(type, block, grid, n), eights = signs_of(type, block, n);
  const Words signs = (eights << 4 | eights) << 2;  // four for each byte, from its bit 2 on
  UNROLL for (int i = 0; i < 4; ++i) {
    const Words rank = ranks >> 2 * i & 3 * EACH_BYTE, sign = signs >> i & 4 * EACH_BYTE;
    codes[i] = type == IQ1_S ? rank : look_up(type == IQ1_M ? SHIFTED : SIGNED, rank | sign);
  }
}

// The same in IQ3, whose runs have four weights.
INLINE void unpack_short_runs(Type type, const uint8_t* block, const uint16_t* grid, unsigned n, Words codes[4]) {
  static const uint8_t XXS[16] = {34, 38, 42, 46, 50, 54, 58, 63, 30, 26, 22, 18, 14, 10, 6, 1};  // 32 + half its value
  static const uint8_t S[16] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};
  const Words eights = signs_of(type, block, n);
  UNROLL for (int pair = 0; pair < 2; ++pair) {
    Words indexes = byte_pair(block, 2 + 4 * n, pair);
    if (type == IQ3_S) indexes |= field_pair((Words)field(block, 66, n / 2, n % 2 * 4 + 2 * pair, 2), 1, 8);
    const Words ranks = look_up_runs(grid, type == IQ3_S ? 512 : 256, indexes);
    Words signs = pair ? eights >> 16 : eights & 0xff;
    signs |= signs << 6;
    signs |= signs << 12;  // two for each byte, at its bottom
    UNROLL for (int i = 0; i < 2; ++i) {
      const Words rank = ranks >> 4 * i & 7 * EACH_BYTE, sign = signs << (3 - i) & 8 * EACH_BYTE;
      codes[2 * pair + i] = look_up(type == IQ3_S ? S : XXS, rank | sign);
    }
  }
}

// IQ1_M keeps its float16 scale in the top four bits of four 16-bit fields.
INLINE Floats iq1_m_scale(const uint8_t* block) {
  const Words low = word(block, 48), high = word(block, 52);
  const Words bits = (low >> 12 & 0xf) | (low >> 24 & 0xf0) | (high >> 4 & 0xf00) | (high >> 16 & 0xf000);
  const Halves halves = __builtin_convertvector(bits, Halves);
  return load_halves(&halves);
}

INLINE Floats odd_factor(Ints stored) { return to_floats(2 * stored + 1); }

// The scale of the block's span `s`.
INLINE Floats grid_scale(Type type, const uint8_t* block, unsigned s) {
  switch (type) {
    case IQ1_S: return half(block, 0) * odd_factor((Ints)iq1_s_extras(block, s) >> 12 & 7);
    case IQ1_M: return iq1_m_scale(block) * 0.125f * odd_factor(field(block, 48, s / 4 * 2, s % 4 * 3, 3));
    case IQ2_XXS: return half(block, 0) * 0.125f * odd_factor((Ints)(word(block, 6 + 8 * s) >> 28));
    case IQ2_XS: return half(block, 0) * 0.125f * odd_factor(field(block, 66, s / 2, s % 2 * 4, 4));
    case IQ2_S: return half(block, 0) * 0.125f * odd_factor(field(block, 74, s / 2, s % 2 * 4, 4));
    case IQ3_XXS: return half(block, 0) * 0.5f * odd_factor((Ints)(word(block, 66 + 4 * s) >> 28));
    default: return half(block, 0) * odd_factor(field(block, 106, s / 2, s % 2 * 4, 4));
  }
}
