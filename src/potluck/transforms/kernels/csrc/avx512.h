/* What the files of the AVX-512 path share. */
#ifndef POTLUCK_AVX512_H
#define POTLUCK_AVX512_H

#include "kernel.h"

#define AVX512 __attribute__((target(AVX512_FEATURES)))
#define WIDE static inline __attribute__((target(AVX512_FEATURES), always_inline))

enum { LANES = 16, VECTOR = 64 };

void avx512_prepare_write(OutRow *out);
void avx512_write(const uint8_t *in, const OutRow *out);

#endif
