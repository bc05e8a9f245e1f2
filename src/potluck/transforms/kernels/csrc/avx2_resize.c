/* The vertical pass with AVX2, and the horizontal one for two rows at a time. avx2_strip.c takes more.
 *
 * Weights have 22 bits and the fast multiplier takes 16, so each pass keeps two sums, of the weights' low and
 * high parts, and joins them at the end. That is exact: nothing is rounded before the join. */
#include "kernel.h"

#ifdef HAVE_AVX2_PATH
#include <string.h>

#include "avx2_sums.h"

typedef struct {
    __m256i low, high;
} Halves;

INLINE Halves broadcast_pair(const SplitPair *pair)
{
    int32_t low, high;
    memcpy(&low, pair->low, sizeof low);
    memcpy(&high, pair->high, sizeof high);
    return (Halves){_mm256_set1_epi32(low), _mm256_set1_epi32(high)};
}

INLINE Halves start_sum(void)
{
    return (Halves){_mm256_set1_epi32(ROUNDING), _mm256_setzero_si256()};
}

/* `samples` holds eight pairs of 16-bit levels, one from each of the two taps. */
INLINE Halves accumulate(Halves sum, __m256i samples, Halves weights)
{
    return (Halves){_mm256_add_epi32(sum.low, _mm256_madd_epi16(samples, weights.low)),
                    _mm256_add_epi32(sum.high, _mm256_madd_epi16(samples, weights.high))};
}

INLINE __m256i join(Halves sum)
{
    return _mm256_srai_epi32(_mm256_add_epi32(sum.low, _mm256_slli_epi32(sum.high, LOW_BITS)), WEIGHT_BITS);
}

/* Clamps to levels. Each lane gets its four values of a, then of b, c and d. */
INLINE __m256i pack(__m256i a, __m256i b, __m256i c, __m256i d)
{
    return _mm256_packus_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
}

/* One RGB pixel of two rows, a row to a lane, so that both use the same weights. A load covers four taps. */
INLINE __m256i resize_rgb_pixel(const uint8_t *in0, const uint8_t *in1, const SplitPair *split, int pairs)
{
    const __m256i near = both_lanes(_mm_setr_epi8(0, Z, 3, Z, 1, Z, 4, Z, 2, Z, 5, Z, Z, Z, Z, Z));
    const __m256i far = both_lanes(_mm_setr_epi8(6, Z, 9, Z, 7, Z, 10, Z, 8, Z, 11, Z, Z, Z, Z, Z));
    Halves sum = start_sum();
    for (ptrdiff_t pair = 0; pair < pairs; pair += 2) {
        __m256i pixels = load_lanes(in0 + pair * 6, in1 + pair * 6);
        sum = accumulate(sum, _mm256_shuffle_epi8(pixels, near), broadcast_pair(split + pair));
        if (pair + 1 < pairs)
            sum = accumulate(sum, _mm256_shuffle_epi8(pixels, far), broadcast_pair(split + pair + 1));
    }
    return join(sum);
}

INLINE void resize_rgb(const Weights *weights, int pairs, const uint8_t *const in[2], uint8_t *const out[2])
{
    const __m256i close_gaps = both_lanes(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, Z, Z, Z, Z));
    const uint8_t *in0 = in[0], *in1 = in[1];
    uint8_t *out0 = out[0], *out1 = out[1];
    const SplitPair *split = weights->split;
    const int32_t *first = weights->first, *end = first + weights->outputs;
    for (; first < end; first += GROUP, out0 += GROUP * 3, out1 += GROUP * 3) {
        __m256i pixels[GROUP];
#pragma GCC unroll 4
        for (int i = 0; i < GROUP; i++, split += pairs) {
            ptrdiff_t offset = (ptrdiff_t)first[i] * 3;
            pixels[i] = resize_rgb_pixel(in0 + offset, in1 + offset, split, pairs);
        }
        __m256i levels = pack(pixels[0], pixels[1], pixels[2], pixels[3]);
        store_lanes(out0, out1, _mm256_shuffle_epi8(levels, close_gaps));
    }
}

/* Four partial sums of one grey pixel, a row to a lane. It multiplies SplitPairs as they lie in memory. */
INLINE __m256i resize_grey_pixel(const uint8_t *in0, const uint8_t *in1, const SplitPair *split, int pairs)
{
    const __m256i four = both_lanes(_mm_setr_epi8(0, Z, 1, Z, 0, Z, 1, Z, 2, Z, 3, Z, 2, Z, 3, Z));
    __m256i sums = _mm256_setzero_si256();
    for (ptrdiff_t pair = 0; pair < pairs; pair += 2) {
        const __m128i *from = (const __m128i *)(split + pair);
        __m256i weights = both_lanes(pair + 1 < pairs ? _mm_loadu_si128(from) : _mm_loadl_epi64(from));
        __m256i samples = _mm256_shuffle_epi8(load_lanes(in0 + pair * 2, in1 + pair * 2), four);
        sums = _mm256_add_epi32(sums, _mm256_madd_epi16(samples, weights));
    }
    return _mm256_sllv_epi32(sums, both_lanes(_mm_setr_epi32(0, LOW_BITS, 0, LOW_BITS)));
}

INLINE void resize_grey(const Weights *weights, int pairs, const uint8_t *const in[2], uint8_t *const out[2])
{
    const uint8_t *in0 = in[0], *in1 = in[1];
    uint8_t *out0 = out[0], *out1 = out[1];
    const SplitPair *split = weights->split;
    const int32_t *first = weights->first, *end = first + weights->outputs;
    for (; first < end; first += GROUP, out0 += GROUP, out1 += GROUP) {
        __m256i parts[GROUP];
#pragma GCC unroll 4
        for (int i = 0; i < GROUP; i++, split += pairs)
            parts[i] = resize_grey_pixel(in0 + first[i], in1 + first[i], split, pairs);
        __m256i sums =
            _mm256_hadd_epi32(_mm256_hadd_epi32(parts[0], parts[1]), _mm256_hadd_epi32(parts[2], parts[3]));
        sums = _mm256_srai_epi32(_mm256_add_epi32(sums, _mm256_set1_epi32(ROUNDING)), WEIGHT_BITS);
        store_lanes(out0, out1, pack(sums, sums, sums, sums));
    }
}

INLINE void resize_rows(const Weights *weights, int channels, int pairs, const uint8_t *const in[2],
                        uint8_t *const out[2])
{
    if (channels == 3)
        resize_rgb(weights, pairs, in, out);
    else
        resize_grey(weights, pairs, in, out);
}

AVX2 void avx2_horizontal(const Weights *weights, int channels, const uint8_t *const *in, uint8_t *const *out)
{
    if (weights->rows_at_once == STRIP_ROWS) {
        avx2_resize_strip(weights, in, out);
        return;
    }
    switch (weights->stride / 2) {
    case 1: resize_rows(weights, channels, 1, in, out); break;
    case 2: resize_rows(weights, channels, 2, in, out); break;
    case 3: resize_rows(weights, channels, 3, in, out); break;
    case 4: resize_rows(weights, channels, 4, in, out); break;
    default: resize_rows(weights, channels, weights->stride / 2, in, out);
    }
}

INLINE void weigh_rows(const uint8_t *const rows[2], ptrdiff_t offset, const SplitPair *pair, Sums sums[2])
{
    __m256i upper = _mm256_loadu_si256((const __m256i *)(rows[0] + offset));
    __m256i lower = _mm256_loadu_si256((const __m256i *)(rows[1] + offset));
    Halves weights = broadcast_pair(pair);
    __m256i high_bytes = _mm256_packs_epi16(weights.high, weights.high);
    sums[0] = weigh_pairs(_mm256_unpacklo_epi8(upper, lower), weights.low, high_bytes);
    sums[1] = weigh_pairs(_mm256_unpackhi_epi8(upper, lower), weights.low, high_bytes);
}

INLINE __m256i blend32(const uint8_t *const *rows, ptrdiff_t offset, const SplitPair *split, int pairs)
{
    Sums sums[2], more[2];
    weigh_rows(rows, offset, split, sums);
#pragma GCC unroll 4
    for (ptrdiff_t pair = 1; pair < pairs; pair++) {
        weigh_rows(rows + 2 * pair, offset, split + pair, more);
        sums[0] = add_sums(sums[0], more[0]), sums[1] = add_sums(sums[1], more[1]);
    }
    return _mm256_packus_epi16(round_sums(sums[0]), round_sums(sums[1]));
}

INLINE void blend_rows(const uint8_t *const *restrict rows, const SplitPair *restrict split, int pairs,
                       ptrdiff_t length, uint8_t *restrict out)
{
    for (ptrdiff_t next = 0; next < length; next += 32) {
        ptrdiff_t offset = next < length - 32 ? next : length - 32;
        _mm256_storeu_si256((__m256i *)(out + offset), blend32(rows, offset, split, pairs));
    }
}

AVX2 void avx2_vertical(const Weights *weights, int index, const uint8_t *const *rows, int length,
                        uint8_t *out)
{
    if (length < 32) {
        portable_path.vertical(weights, index, rows, length, out);
        return;
    }
    const SplitPair *split = weights->split + (size_t)index * (weights->stride / 2);
    int pairs = (weights->taps[index] + 1) / 2;
    switch (pairs) {
    case 1: blend_rows(rows, split, 1, length, out); break;
    case 2: blend_rows(rows, split, 2, length, out); break;
    case 3: blend_rows(rows, split, 3, length, out); break;
    case 4: blend_rows(rows, split, 4, length, out); break;
    case 5: blend_rows(rows, split, 5, length, out); break;
    default: blend_rows(rows, split, pairs, length, out);
    }
}
#endif
