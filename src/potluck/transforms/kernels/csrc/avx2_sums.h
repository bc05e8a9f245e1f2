/* Weighted sums of sixteen samples at once, two taps at a time.
 *
 * A weight's low 16 bits are multiplied in 32-bit lanes. Its high part fits a byte, and is multiplied in
 * 16-bit lanes. The two sums are joined without their lowest 16 bits, which can't change how the total
 * rounds. Either may wrap on the way, because the joined total fits. */
#ifndef POTLUCK_AVX2_SUMS_H
#define POTLUCK_AVX2_SUMS_H

#include "avx2.h"

typedef struct {
    __m256i low_even, low_odd, high;
} Sums;

/* `pairs` has each sample's two levels side by side. `low` repeats two words, and `high` two bytes. */
INLINE Sums weigh_pairs(__m256i pairs, __m256i low, __m256i high)
{
    const __m256i even = both_lanes(_mm_setr_epi8(0, Z, 1, Z, 4, Z, 5, Z, 8, Z, 9, Z, 12, Z, 13, Z));
    const __m256i odd = both_lanes(_mm_setr_epi8(2, Z, 3, Z, 6, Z, 7, Z, 10, Z, 11, Z, 14, Z, 15, Z));
    return (Sums){_mm256_madd_epi16(_mm256_shuffle_epi8(pairs, even), low),
                  _mm256_madd_epi16(_mm256_shuffle_epi8(pairs, odd), low), _mm256_maddubs_epi16(pairs, high)};
}

INLINE Sums add_sums(Sums a, Sums b)
{
    Sums sums = {_mm256_add_epi32(a.low_even, b.low_even), _mm256_add_epi32(a.low_odd, b.low_odd),
                 _mm256_add_epi16(a.high, b.high)};
    /* Or GCC puts off the additions of an unrolled loop, and runs out of registers. */
    __asm__("" : "+x"(sums.low_even), "+x"(sums.low_odd), "+x"(sums.high));
    return sums;
}

/* The rounded levels as words, not yet clamped. */
INLINE __m256i round_sums(Sums sums)
{
    __m256i carried = _mm256_blend_epi16(_mm256_srli_epi32(sums.low_even, LOW_BITS), sums.low_odd, 0xaa);
    return _mm256_mulhrs_epi16(_mm256_add_epi16(sums.high, carried),
                               _mm256_set1_epi16(1 << (15 + LOW_BITS - WEIGHT_BITS)));
}

#endif
