/* What the files of the AVX2 path share. Only functions marked here use AVX2, so the module loads on any
 * x86-64 CPU.
 *
 * A row that isn't a whole number of vectors ends with a vector that overlaps the one before it. */
#ifndef POTLUCK_AVX2_H
#define POTLUCK_AVX2_H

#include <immintrin.h>

#include "kernel.h"

#define AVX2 __attribute__((target("avx2,fma")))
#define INLINE static inline __attribute__((target("avx2,fma"), always_inline))
/* In a byte shuffle, selects zero. */
#define Z -128

AVX2 void avx2_prepare(Weights *weights, int channels);
AVX2 void avx2_horizontal(const Weights *weights, int channels, const uint8_t *const *in,
                          uint8_t *const *out);
AVX2 void avx2_resize_strip(const Weights *weights, const uint8_t *const *in, uint8_t *const *out);
AVX2 void avx2_vertical(const Weights *weights, int index, const uint8_t *const *rows, int length,
                        uint8_t *out);
AVX2 void avx2_mirror(const uint8_t *in, int width, int channels, uint8_t *out);
AVX2 void avx2_write(const uint8_t *in, const OutRow *out);
AVX2 void avx2_prepare_write(OutRow *out);
AVX2 void avx2_normalize(const uint8_t *in, const OutRow *out);
void avx2_finish(void);

INLINE __m128i load16(const uint8_t *from)
{
    return _mm_loadu_si128((const __m128i *)from);
}

INLINE __m256i load_lanes(const uint8_t *lower, const uint8_t *upper)
{
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load16(lower)), load16(upper), 1);
}

INLINE void store_lanes(uint8_t *lower, uint8_t *upper, __m256i lanes)
{
    _mm_storeu_si128((__m128i *)lower, _mm256_castsi256_si128(lanes));
    _mm_storeu_si128((__m128i *)upper, _mm256_extracti128_si256(lanes, 1));
}

INLINE __m256i both_lanes(__m128i lane)
{
    return _mm256_broadcastsi128_si256(lane);
}

INLINE bool can_stream(const OutRow *out)
{
    return out->stream && out->width % 8 == 0 && (uintptr_t)out->start % 32 == 0;
}

INLINE void store_floats(float *to, __m256 values, bool stream)
{
    if (stream)
        _mm256_stream_ps(to, values);
    else
        _mm256_storeu_ps(to, values);
}

#endif
