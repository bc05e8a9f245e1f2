/* Writes float planes by arithmetic where the table is a normalisation, which is faster than looking up.
 *
 * The mean and the deviation are estimated from the table's ends. They are used only if they give every
 * entry of the table, bit for bit. */
#include "kernel.h"

#ifdef HAVE_AVX2_PATH
#include <string.h>

#include "avx2.h"

/* What 1/255 loses in single precision. With it, a product rounds as the division by 255 does. */
#define LOST (float)(1.0 / 255 - 1.0f / 255)

enum { FEWEST_PIXELS = 64 * 64 }; /* Below this, the search costs more than it saves. */

INLINE __m256 normalize(__m256i levels, Normalization how)
{
    __m256 x = _mm256_cvtepi32_ps(levels);
    return (_mm256_fmadd_ps(x, _mm256_set1_ps(1.0f / 255), x * how.lost) - how.mean) / how.deviation;
}

INLINE bool gives_table(Normalization how, const float *table)
{
    const __m256i eight = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
    for (int level = LEVELS - 8; level >= 0; level -= 8) {
        __m256i levels = _mm256_add_epi32(_mm256_set1_epi32(level), eight);
        __m256i wrong = (__m256i)normalize(levels, how) ^ (__m256i)_mm256_loadu_ps(table + level);
        if (!_mm256_testz_si256(wrong, wrong))
            return false;
    }
    return true;
}

/* The float that is `steps` places from `value`. */
static float neighbour(float value, int steps)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits += (uint32_t)steps;
    return *(float *)memcpy(&value, &bits, sizeof bits);
}

static AVX2 bool find_normalization(const float *table, Normalization *how)
{
    static const int STEPS[] = {0, 1, -1, 2, -2};
    for (int i = 0; i < 5; i++) {
        how->deviation = neighbour((float)(1 / ((double)table[LEVELS - 1] - table[0])), STEPS[i]);
        for (int j = 0; j < 3; j++) {
            how->mean = neighbour(-table[0] * how->deviation, STEPS[j]);
            /* torchvision's v1 divides by 255, and v2 multiplies by the reciprocal. */
            for (int divides = 0; divides < 2; divides++) {
                how->lost = divides ? LOST : 0.0f;
                if (gives_table(*how, table))
                    return true;
            }
        }
    }
    return false;
}

AVX2 void avx2_prepare_write(OutRow *out)
{
    out->normalizes = out->table && out->plane >= FEWEST_PIXELS;
    for (int c = 0; c < 3 && out->normalizes; c++)
        out->normalizes = find_normalization(out->table + c * LEVELS, out->normalizations + c);
}

INLINE void normalize_planes(const uint8_t *in, const OutRow *row, bool stream)
{
    const __m256i red = _mm256_setr_epi8(0, Z, Z, Z, 3, Z, Z, Z, 6, Z, Z, Z, 9, Z, Z, Z,
                                         4, Z, Z, Z, 7, Z, Z, Z, 10, Z, Z, Z, 13, Z, Z, Z);
    for (int c = 0; c < 3; c++) {
        const Normalization how = row->normalizations[c];
        const __m256i channel = _mm256_add_epi32(red, _mm256_set1_epi32(c));
        float *out = (float *)row->start + c * row->plane;
        for (ptrdiff_t next = 0, width = row->width; next < width; next += 8) {
            ptrdiff_t x = next < width - 8 ? next : width - 8;
            __m256i levels = _mm256_shuffle_epi8(load_lanes(in + x * 3, in + x * 3 + 8), channel);
            store_floats(out + x, normalize(levels, how), stream);
        }
    }
}

AVX2 void avx2_normalize(const uint8_t *in, const OutRow *out)
{
    if (can_stream(out))
        normalize_planes(in, out, true);
    else
        normalize_planes(in, out, false);
}
#endif
