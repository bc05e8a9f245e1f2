/* The row operations for x86-64 with AVX2.
 *
 * Weights have 22 bits and the fast multiplier takes 16, so each pass keeps two sums, of the weights' low and
 * high parts, and joins them at the end. That is exact: nothing is rounded before the join.
 *
 * A row that isn't a whole number of vectors ends with a vector that overlaps the one before it. */
#include "kernel.h"

#ifdef HAVE_AVX2_PATH
#include <immintrin.h>
#include <string.h>

#define AVX2 static __attribute__((target("avx2")))
#define INLINE static inline __attribute__((target("avx2"), always_inline))
/* In a byte shuffle, selects zero. */
#define Z -128

typedef struct {
    __m256i low, high;
} Halves;

INLINE __m128i load16(const uint8_t *from)
{
    return _mm_loadu_si128((const __m128i *)from);
}

INLINE __m256i load_lanes(const uint8_t *lower, const uint8_t *upper)
{
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load16(lower)), load16(upper), 1);
}

INLINE __m256i both_lanes(__m128i lane)
{
    return _mm256_broadcastsi128_si256(lane);
}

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
INLINE __m256i resize_pixel(const uint8_t *in0, const uint8_t *in1, const SplitPair *split, int pairs)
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

INLINE void resize_rows(const Weights *weights, int pairs, const uint8_t *const in[2], uint8_t *const out[2])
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
            pixels[i] = resize_pixel(in0 + offset, in1 + offset, split, pairs);
        }
        __m256i levels = _mm256_shuffle_epi8(pack(pixels[0], pixels[1], pixels[2], pixels[3]), close_gaps);
        _mm_storeu_si128((__m128i *)out0, _mm256_castsi256_si128(levels));
        _mm_storeu_si128((__m128i *)out1, _mm256_extracti128_si256(levels, 1));
    }
}

AVX2 void horizontal(const Weights *weights, int channels, const uint8_t *const in[2], uint8_t *const out[2])
{
    if (channels == 1) {
        portable_path.horizontal(weights, channels, in, out);
        return;
    }
    switch (weights->stride / 2) {
    case 1: resize_rows(weights, 1, in, out); break;
    case 2: resize_rows(weights, 2, in, out); break;
    case 3: resize_rows(weights, 3, in, out); break;
    case 4: resize_rows(weights, 4, in, out); break;
    default: resize_rows(weights, weights->stride / 2, in, out);
    }
}

INLINE __m256i blend32(const uint8_t *const *rows, ptrdiff_t offset, const SplitPair *split, int pairs)
{
    const __m256i zero = _mm256_setzero_si256();
    Halves a = start_sum(), b = a, c = a, d = a;
    for (ptrdiff_t pair = 0; pair < pairs; pair++) {
        __m256i upper = _mm256_loadu_si256((const __m256i *)(rows[2 * pair] + offset));
        __m256i lower = _mm256_loadu_si256((const __m256i *)(rows[2 * pair + 1] + offset));
        __m256i left = _mm256_unpacklo_epi8(upper, lower), right = _mm256_unpackhi_epi8(upper, lower);
        Halves weights = broadcast_pair(split + pair);
        a = accumulate(a, _mm256_unpacklo_epi8(left, zero), weights);
        b = accumulate(b, _mm256_unpackhi_epi8(left, zero), weights);
        c = accumulate(c, _mm256_unpacklo_epi8(right, zero), weights);
        d = accumulate(d, _mm256_unpackhi_epi8(right, zero), weights);
    }
    return pack(join(a), join(b), join(c), join(d));
}

INLINE void blend_rows(const uint8_t *const *restrict rows, const SplitPair *restrict split, int pairs,
                       ptrdiff_t length, uint8_t *restrict out)
{
    for (ptrdiff_t next = 0; next < length; next += 32) {
        ptrdiff_t offset = next < length - 32 ? next : length - 32;
        _mm256_storeu_si256((__m256i *)(out + offset), blend32(rows, offset, split, pairs));
    }
}

AVX2 void vertical(const Weights *weights, int index, const uint8_t *const *rows, int length, uint8_t *out)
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
    default: blend_rows(rows, split, pairs, length, out);
    }
}

AVX2 void mirror(const uint8_t *in, int width, int channels, uint8_t *out)
{
    /* Five RGB pixels and a spare byte, which the next store overwrites. */
    const __m128i reverse = channels == 3 ? _mm_setr_epi8(13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, Z)
                                          : _mm_setr_epi8(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    ptrdiff_t left = (ptrdiff_t)width * channels, step = channels == 3 ? 15 : 16;
    for (; left >= 16; left -= step, out += step)
        _mm_storeu_si128((__m128i *)out, _mm_shuffle_epi8(load16(in + left - 16), reverse));
    portable_path.mirror(in, (int)(channels == 3 ? left / 3 : left), channels, out);
}

/* Channel c of eight RGB pixels, a level to each 32 bits. */
INLINE __m256i channel8(const uint8_t *pixels, int c)
{
    const __m256i red = _mm256_setr_epi8(0, Z, Z, Z, 3, Z, Z, Z, 6, Z, Z, Z, 9, Z, Z, Z,
                                         4, Z, Z, Z, 7, Z, Z, Z, 10, Z, Z, Z, 13, Z, Z, Z);
    return _mm256_shuffle_epi8(load_lanes(pixels, pixels + 8), _mm256_add_epi32(red, _mm256_set1_epi32(c)));
}

INLINE void store_floats(float *to, __m256 values, bool stream)
{
    if (stream)
        _mm256_stream_ps(to, values);
    else
        _mm256_storeu_ps(to, values);
}

INLINE void write_planar_floats(const uint8_t *in, const OutRow *row, bool stream)
{
    ptrdiff_t width = row->width;
    for (int c = 0; c < 3; c++) {
        float *out = (float *)row->start + c * row->plane;
        const float *table = row->table + c * LEVELS;
        for (ptrdiff_t next = 0; next < width; next += 8) {
            ptrdiff_t x = next < width - 8 ? next : width - 8;
            store_floats(out + x, _mm256_i32gather_ps(table, channel8(in + x * 3, c), sizeof(float)), stream);
        }
    }
}

INLINE void write_interleaved_floats(const uint8_t *in, const OutRow *row, int channels, bool stream)
{
    static const int32_t channel_starts[] = {0, LEVELS, 2 * LEVELS, 0, LEVELS, 2 * LEVELS,
                                             0, LEVELS, 2 * LEVELS, 0};
    float *out = row->start;
    const float *table = row->table;
    for (ptrdiff_t next = 0, width = row->width; next < width; next += 8) {
        ptrdiff_t sample = (next < width - 8 ? next : width - 8) * channels;
        for (int part = 0; part < channels; part++, sample += 8) {
            __m256i index = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i *)(in + sample)));
            if (channels == 3)
                index = _mm256_add_epi32(index, _mm256_loadu_si256((const __m256i *)(channel_starts + part * 8 % 3)));
            store_floats(out + sample, _mm256_i32gather_ps(table, index, sizeof(float)), stream);
        }
    }
}

AVX2 void write_planar_bytes(const uint8_t *in, const OutRow *row)
{
    const __m256i by_channel = _mm256_setr_epi8(0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11, Z, Z, Z, Z,
                                                4, 7, 10, 13, 5, 8, 11, 14, 6, 9, 12, 15, Z, Z, Z, Z);
    uint8_t *red = row->start, *green = red + row->plane, *blue = green + row->plane;
    for (ptrdiff_t next = 0, width = row->width; next < width; next += 8) {
        ptrdiff_t x = next < width - 8 ? next : width - 8;
        __m256i fours = _mm256_shuffle_epi8(load_lanes(in + x * 3, in + x * 3 + 8), by_channel);
        __m128i left = _mm256_castsi256_si128(fours), right = _mm256_extracti128_si256(fours, 1);
        __m128i red_green = _mm_unpacklo_epi32(left, right);
        _mm_storel_epi64((__m128i *)(red + x), red_green);
        _mm_storel_epi64((__m128i *)(green + x), _mm_unpackhi_epi64(red_green, red_green));
        _mm_storel_epi64((__m128i *)(blue + x), _mm_unpackhi_epi32(left, right));
    }
}

INLINE void write_floats(const uint8_t *in, const OutRow *out, bool stream)
{
    if (out->plane)
        write_planar_floats(in, out, stream);
    else if (out->channels == 3)
        write_interleaved_floats(in, out, 3, stream);
    else
        write_interleaved_floats(in, out, 1, stream);
}

AVX2 void write_row(const uint8_t *in, const OutRow *out)
{
    if (out->width < 8 || (!out->table && !out->plane))
        portable_path.write(in, out);
    else if (!out->table)
        write_planar_bytes(in, out);
    else if (out->stream && out->width % 8 == 0 && (uintptr_t)out->start % 32 == 0)
        write_floats(in, out, true);
    else
        write_floats(in, out, false);
}

static void finish(void)
{
    _mm_sfence();
}

static bool supported(void)
{
    return __builtin_cpu_supports("avx2");
}

const Path avx2_path = {"avx2", supported, horizontal, vertical, mirror, write_row, finish};
#endif
