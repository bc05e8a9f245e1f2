/* The horizontal pass over a strip of RGB rows, with AVX2.
 *
 * The strip is transposed, so that a vector holds one channel of two neighbouring columns for every row. All
 * its lanes then take the same weights. The results are transposed back. */
#include "kernel.h"

#ifdef HAVE_AVX2_PATH
#include <stdlib.h>

#include "avx2_sums.h"

enum {
    HALF = STRIP_ROWS / 2,
    FEWEST_OUTPUTS = 40, /* Below this, two rows at a time are as fast. */
};

/* A SplitPair, with the high parts as bytes and twice over. */
typedef struct {
    int32_t low, high;
} PairWeights;

/* Columns are paired from the origin. An output that starts on an odd one gets a zero weight first. */
typedef struct {
    int pairs;            /* for each output */
    int loads;            /* of GROUP pixels, for each row */
    PairWeights *weights; /* [output][pair] */
    __m256i columns[];    /* [pair of columns][channel] */
} Plan;

INLINE PairWeights pair_weights(uint32_t left, uint32_t right)
{
    uint32_t high = ((left + 0x8000) >> LOW_BITS & 255) | ((right + 0x8000) >> LOW_BITS & 255) << 8;
    return (PairWeights){(int32_t)((left & 0xffff) | right << 16), (int32_t)(high | high << 16)};
}

AVX2 void avx2_prepare(Weights *weights, int channels)
{
    if (channels != 3 || weights->outputs < FEWEST_OUTPUTS)
        return;
    int pairs = 1, outputs = weights->outputs, padded = (outputs + GROUP - 1) / GROUP * GROUP;
    for (int x = 0; x < outputs; x++)
        pairs = max(pairs, ((weights->first[x] & 1) + weights->taps[x] + 1) / 2);
    int loads = (weights->first[outputs - 1] / 2 + pairs + 1) / 2;
    size_t bytes = (size_t)loads * 6 * sizeof(__m256i) + (size_t)padded * pairs * sizeof(PairWeights);
    if (!(weights->plan = malloc(CACHE_LINE + sizeof(Plan) + bytes)))
        return;
    Plan *plan = on_a_line(weights->plan);
    PairWeights *next = (PairWeights *)(plan->columns + (size_t)loads * 6);
    plan->pairs = pairs, plan->loads = loads, plan->weights = next;
    for (int x = 0, stride = weights->stride; x < padded; x++) {
        const int32_t *whole = weights->whole + (size_t)x * stride;
        for (int pair = 0, tap = -(weights->first[x] & 1); pair < pairs; pair++, tap += 2)
            *next++ = pair_weights(tap >= 0 && tap < stride ? whole[tap] : 0,
                                   tap + 1 < stride ? whole[tap + 1] : 0);
    }
    weights->rows_at_once = STRIP_ROWS;
}

/* Transposes 8 by 8 words in each lane. */
INLINE void transpose_words(__m256i v[HALF])
{
    __m256i twos[HALF], fours[HALF];
    for (int i = 0; i < 4; i++) {
        twos[i] = _mm256_unpacklo_epi16(v[2 * i], v[2 * i + 1]);
        twos[4 + i] = _mm256_unpackhi_epi16(v[2 * i], v[2 * i + 1]);
    }
    for (int i = 0; i < 4; i++) {
        fours[2 * i] = _mm256_unpacklo_epi32(twos[2 * i], twos[2 * i + 1]);
        fours[2 * i + 1] = _mm256_unpackhi_epi32(twos[2 * i], twos[2 * i + 1]);
    }
    for (int i = 0; i < 4; i++) {
        int from = i / 2 * 4 + i % 2;
        v[2 * i] = _mm256_unpacklo_epi64(fours[from], fours[from + 2]);
        v[2 * i + 1] = _mm256_unpackhi_epi64(fours[from], fours[from + 2]);
    }
}

INLINE void read_columns(const uint8_t *const *restrict in, int loads, __m256i *restrict columns)
{
    const __m256i paired = both_lanes(_mm_setr_epi8(0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11, Z, Z, Z, Z));
    for (ptrdiff_t at = 0; at < (ptrdiff_t)loads * GROUP * 3; at += GROUP * 3) {
        __m256i v[HALF];
        for (int row = 0; row < HALF; row++)
            v[row] = _mm256_shuffle_epi8(load_lanes(in[row] + at, in[HALF + row] + at), paired);
        transpose_words(v);
#pragma GCC unroll 6
        for (int i = 0; i < 6; i++)
            *columns++ = v[i];
    }
}

INLINE void resize_pixel(const __m256i *columns, const PairWeights *weights, int pairs, __m256i levels[3])
{
    Sums sums[3];
    for (int c = 0; c < 3; c++)
        sums[c] = weigh_pairs(columns[c], _mm256_set1_epi32(weights->low), _mm256_set1_epi32(weights->high));
    for (ptrdiff_t pair = 1; pair < pairs; pair++) {
        __m256i low = _mm256_set1_epi32(weights[pair].low), high = _mm256_set1_epi32(weights[pair].high);
        for (int c = 0; c < 3; c++)
            sums[c] = add_sums(sums[c], weigh_pairs(columns[3 * pair + c], low, high));
    }
    for (int c = 0; c < 3; c++)
        levels[c] = round_sums(sums[c]);
}

INLINE void write_pixels(const __m256i levels[GROUP * 3], uint8_t *const *restrict out, ptrdiff_t at)
{
    const __m256i by_row = both_lanes(_mm_setr_epi8(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15));
    __m256i v[HALF];
    for (int i = 0; i < 6; i++)
        v[i] = _mm256_shuffle_epi8(_mm256_packus_epi16(levels[2 * i], levels[2 * i + 1]), by_row);
    v[6] = v[4], v[7] = v[5];
    transpose_words(v);
    for (int row = 0; row < HALF; row++)
        store_lanes(out[row] + at, out[HALF + row] + at, v[row]);
}

INLINE void resize_columns(const Weights *weights, const Plan *plan, int pairs, const uint8_t *const *ahead,
                           uint8_t *const *out)
{
    const PairWeights *next = plan->weights;
    const int32_t *first = weights->first;
    size_t outputs = weights->outputs, lines = (size_t)weights->span * 3 / CACHE_LINE + 2;
    /* The next strip is prefetched a little with each group, so that the arithmetic never waits for it. */
    size_t share = (STRIP_ROWS * lines * GROUP + outputs - 1) / outputs, line = 0;
    for (size_t x = 0; x < outputs; x += GROUP) {
        for (size_t end = line + share; line < end; line++) {
            uintptr_t address = (uintptr_t)ahead[line % STRIP_ROWS] + line / STRIP_ROWS * CACHE_LINE;
            __builtin_prefetch((void *)address, 0, 2);
        }
        __m256i levels[GROUP * 3];
#pragma GCC unroll 4
        for (int i = 0; i < GROUP; i++, next += pairs)
            resize_pixel(plan->columns + (size_t)(first[x + i] >> 1) * 3, next, pairs, levels + 3 * i);
        write_pixels(levels, out, x * 3);
    }
}

AVX2 void avx2_resize_strip(const Weights *weights, const uint8_t *const *in, uint8_t *const *out)
{
    Plan *plan = on_a_line(weights->plan);
    read_columns(in, plan->loads, plan->columns);
    switch (plan->pairs) {
    case 2: resize_columns(weights, plan, 2, in + STRIP_ROWS, out); break;
    case 3: resize_columns(weights, plan, 3, in + STRIP_ROWS, out); break;
    case 4: resize_columns(weights, plan, 4, in + STRIP_ROWS, out); break;
    case 5: resize_columns(weights, plan, 5, in + STRIP_ROWS, out); break;
    default: resize_columns(weights, plan, plan->pairs, in + STRIP_ROWS, out);
    }
}
#endif
