/* libjpeg's "fancy" upsampling and its conversion from YCbCr to RGB, a row at a time. */
#include "baseline.h"

#ifdef HAVE_DECODER

INLINE __m256i load(const uint8_t *from)
{
    return _mm256_loadu_si256((const __m256i *)from);
}

INLINE __m256i words(int value)
{
    return _mm256_set1_epi16((short)value);
}

INLINE __m256i load_as_words(const uint8_t *from)
{
    return _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i *)from));
}

INLINE __m256i triple(__m256i v)
{
    return _mm256_add_epi16(v, _mm256_add_epi16(v, v));
}

/* The neighbour of an edge sample is that sample, not the padding that the file has there. */
INLINE void repeat_edges(uint8_t *row, int count)
{
    row[-1] = row[0];
    row[count] = row[count - 1];
}

/* A sample gives two, each three parts itself and one part a neighbour. The two round differently. */
INLINE void store_doubled(const __m256i around[3], int left_rounding, int right_rounding, int shift,
                          uint8_t *out)
{
    __m256i own = triple(around[1]);
    __m256i left = _mm256_add_epi16(_mm256_add_epi16(own, around[0]), words(left_rounding));
    __m256i right = _mm256_add_epi16(_mm256_add_epi16(own, around[2]), words(right_rounding));
    right = _mm256_slli_epi16(_mm256_srli_epi16(right, shift), 8);
    _mm256_storeu_si256((__m256i *)out, _mm256_or_si256(_mm256_srli_epi16(left, shift), right));
}

AVX2 void upsample_across(uint8_t *row, int count, uint8_t *out)
{
    repeat_edges(row, count);
    for (int x = 0; x < count; x += 16) {
        __m256i around[3];
        for (int i = 0; i < 3; i++)
            around[i] = load_as_words(row + x + i - 1);
        store_doubled(around, 1, 2, 2, out + 2 * x);
    }
}

AVX2 void upsample_both_ways(uint8_t *nearer, uint8_t *farther, int count, uint8_t *out)
{
    repeat_edges(nearer, count);
    repeat_edges(farther, count);
    for (int x = 0; x < count; x += 16) {
        __m256i around[3];
        for (int i = 0; i < 3; i++)
            around[i] = _mm256_add_epi16(triple(load_as_words(nearer + x + i - 1)),
                                         load_as_words(farther + x + i - 1));
        store_doubled(around, 8, 7, 4, out + 2 * x);
    }
}

/* With chroma centred on 0, libjpeg adds to luma, each rounded from 16 fractional bits:
 *     red 91881 cr        green -22554 cb - 46802 cr        blue 116130 cb
 * Whole multiples of 65536 are split off so that the factors fit 16 bits. Red's remainder is odd and can't be
 * halved exactly, but 13173 rounds to the same for all 256 values. */
INLINE void convert_words(__m256i y, __m256i cb, __m256i cr, __m256i rgb[3])
{
    cb = _mm256_sub_epi16(cb, words(128));
    cr = _mm256_sub_epi16(cr, words(128));
    __m256i factors = _mm256_unpacklo_epi16(words(-22554), words(65536 - 46802));
    __m256i half = _mm256_set1_epi32(1 << 15);
    __m256i low = _mm256_add_epi32(_mm256_madd_epi16(_mm256_unpacklo_epi16(cb, cr), factors), half);
    __m256i high = _mm256_add_epi32(_mm256_madd_epi16(_mm256_unpackhi_epi16(cb, cr), factors), half);
    __m256i green = _mm256_packs_epi32(_mm256_srai_epi32(low, 16), _mm256_srai_epi32(high, 16));
    rgb[0] = _mm256_add_epi16(_mm256_add_epi16(y, cr), _mm256_mulhrs_epi16(cr, words(13173)));
    rgb[1] = _mm256_add_epi16(_mm256_sub_epi16(y, cr), green);
    rgb[2] = _mm256_add_epi16(_mm256_add_epi16(y, _mm256_add_epi16(cb, cb)),
                              _mm256_mulhrs_epi16(cb, words((116130 - 2 * 65536) / 2)));
}

/* Sixteen pixels fill three lanes. Since 16 leaves 1 when divided by 3, the samples of one channel fall on
 * different bytes in each, so one shuffle puts them in place for all three. */
#define PIXEL(channel, byte) (((byte) + 16 * (((channel) + 48 - (byte)) % 3)) / 3)
#define EVERY_THIRD(phase, byte) ((byte) % 3 == (phase) ? -1 : 0)
#define LANE(F, n)                                                                                           \
    F(n, 0), F(n, 1), F(n, 2), F(n, 3), F(n, 4), F(n, 5), F(n, 6), F(n, 7), F(n, 8), F(n, 9), F(n, 10),      \
    F(n, 11), F(n, 12), F(n, 13), F(n, 14), F(n, 15)
#define VECTOR(F, n) _mm256_setr_epi8(LANE(F, n), LANE(F, n))

INLINE void store_interleaved(__m256i red, __m256i green, __m256i blue, uint8_t *out)
{
    __m256i thirds[3] = {VECTOR(EVERY_THIRD, 0), VECTOR(EVERY_THIRD, 1), VECTOR(EVERY_THIRD, 2)};
    red = _mm256_shuffle_epi8(red, VECTOR(PIXEL, 0));
    green = _mm256_shuffle_epi8(green, VECTOR(PIXEL, 1));
    blue = _mm256_shuffle_epi8(blue, VECTOR(PIXEL, 2));
    __m256i parts[3];
    for (int i = 0; i < 3; i++) {
        __m256i red_and_green = _mm256_blendv_epi8(red, green, thirds[(4 - i) % 3]);
        parts[i] = _mm256_blendv_epi8(red_and_green, blue, thirds[2 - i]);
    }
    _mm256_storeu_si256((__m256i *)out, _mm256_permute2x128_si256(parts[0], parts[1], 0x20));
    _mm256_storeu_si256((__m256i *)(out + 32), _mm256_blend_epi32(parts[2], parts[0], 0xF0));
    _mm256_storeu_si256((__m256i *)(out + 64), _mm256_permute2x128_si256(parts[1], parts[2], 0x31));
}

INLINE void convert_32(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, Layout layout, uint8_t *out)
{
    __m256i zero = _mm256_setzero_si256(), low[3], high[3];
    convert_words(_mm256_unpacklo_epi8(load(y), zero), _mm256_unpacklo_epi8(load(cb), zero),
                  _mm256_unpacklo_epi8(load(cr), zero), low);
    convert_words(_mm256_unpackhi_epi8(load(y), zero), _mm256_unpackhi_epi8(load(cb), zero),
                  _mm256_unpackhi_epi8(load(cr), zero), high);
    __m256i red = _mm256_packus_epi16(low[0], high[0]), blue = _mm256_packus_epi16(low[2], high[2]);
    __m256i green = _mm256_packus_epi16(low[1], high[1]);
    if (layout == BGR)
        store_interleaved(blue, green, red, out);
    else
        store_interleaved(red, green, blue, out);
}

AVX2 void convert_colours(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int width, Layout layout,
                          uint8_t *out)
{
    if (width < 32) {
        uint8_t pixels[3 * 32];
        convert_32(y, cb, cr, layout, pixels);
        memcpy(out, pixels, 3 * width);
        return;
    }
    for (int next = 0; next < width; next += 32) {
        int x = next < width - 32 ? next : width - 32; /* The last vector overlaps the one before it. */
        convert_32(y + x, cb + x, cr + x, layout, out + 3 * x);
    }
}

#endif
