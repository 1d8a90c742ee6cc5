#if defined(__aarch64__)
#if defined(__clang__) && __clang_major__ < 16 && !defined(__ARM_FEATURE_DOTPROD)
#define __ARM_FEATURE_DOTPROD 1  // without this, an older Clang's arm_neon.h leaves the dot products out
#endif
#include <arm_neon.h>

#include "../isa.h"

#if defined(__clang__)
BEGIN_TARGET("dotprod")
#else
BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif

enum { EXTENSIONS = 0, TILE_PANELS = 1, TILE_TOKENS = 1 };
#include "neon.h"

#include "../kernels/all.h"
DEFINE_ISA(neon, 0);

END_TARGET
#endif
