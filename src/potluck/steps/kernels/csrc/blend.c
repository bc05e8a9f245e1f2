/* Plain loops that the compiler vectorises, built once for AVX2 and once for any CPU. */
#include "blend.h"

#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum { CHUNK = 1024 }; /* Pixels. */

/* ITU-R 601 luma in 16-bit fixed point, rounded. */
INLINE uint8_t luma(const uint8_t *rgb)
{
    return (uint8_t)((19595u * rgb[0] + 38470u * rgb[1] + 7471u * rgb[2] + 0x8000u) >> 16);
}

/* In single precision, rounding the product and the sum apart, and truncating. */
INLINE void mix(uint8_t *restrict levels, const uint8_t *restrict dull, size_t count, float factor)
{
    for (size_t i = 0; i < count; i++) {
        int level = (int)((float)dull[i] + factor * (float)(levels[i] - dull[i]));
        levels[i] = (uint8_t)(level < 0 ? 0 : level > 255 ? 255 : level);
    }
}

INLINE uint8_t mean_grey(const uint8_t *pixels, size_t count, int channels)
{
    uint64_t total = 0;
    for (size_t start = 0; start < count; start += CHUNK) {
        size_t end = count - start < CHUNK ? count : start + CHUNK;
        uint32_t sum = 0;
        if (channels == 3)
            for (size_t i = start; i < end; i++)
                sum += luma(pixels + 3 * i);
        else
            for (size_t i = start; i < end; i++)
                sum += pixels[i];
        total += sum;
    }
    return (uint8_t)((double)total / (double)count + 0.5);
}

INLINE void blend_all(uint8_t *pixels, size_t count, int channels, int towards, float factor)
{
    uint8_t dull[3 * CHUNK];
    memset(dull, towards == TOWARDS_MEAN_GREY ? mean_grey(pixels, count, channels) : 0, sizeof dull);
    for (size_t start = 0; start < count; start += CHUNK) {
        size_t length = count - start < CHUNK ? count - start : CHUNK;
        uint8_t *chunk = pixels + start * (size_t)channels;
        if (towards == TOWARDS_OWN_GREY)
            for (size_t i = 0; i < length; i++)
                dull[3 * i] = dull[3 * i + 1] = dull[3 * i + 2] = luma(chunk + 3 * i);
        mix(chunk, dull, length * (size_t)channels, factor);
    }
}

#if defined(__x86_64__)
__attribute__((target("avx2")))
#endif
static void blend_with_avx2(uint8_t *pixels, size_t count, int channels, int towards, float factor)
{
    blend_all(pixels, count, channels, towards, factor);
}

void blend(uint8_t *pixels, size_t count, int channels, int towards, float factor, bool avx2)
{
    if (!count || (towards == TOWARDS_OWN_GREY && channels == 1))
        return;
    if (avx2)
        blend_with_avx2(pixels, count, channels, towards, factor);
    else
        blend_all(pixels, count, channels, towards, factor);
}
