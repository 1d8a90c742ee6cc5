// Runs of values that are loaded and passed around as whole words.
#pragma once

// N 32-bit words, aligned so that they are read in as few loads as possible.
template <int N>
struct alignas(N >= 4 ? 16 : 4 * N) Words {
  unsigned at[N];
};

// Eight 16-bit values, as plain words: a struct of `half2` would be copied member by member.
using Halves = Words<4>;

struct alignas(16) Floats {
  float at[4];
};
