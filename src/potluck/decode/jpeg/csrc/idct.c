/* libjpeg's accurate integer inverse DCT ("islow"), on two blocks at once.
 *
 * Each of its two passes multiplies by an integer matrix and rounds once, so any exact way of forming the
 * products gives its result. The matrix is 8192 * sqrt(8) times an orthonormal one, to 1 part in 1,000.
 *
 * libjpeg's versions are exact only within bounds. The C code wraps samples outside -512 to 511, where the
 * SIMD code saturates; and the SIMD code keeps the inputs of each pass, and sums of two of them, in 16 bits.
 * Two checks keep an accepted block within all of these:
 *
 * 1. Every dequantised coefficient fits 16 bits. The magnitudes in a row of the matrix add up to less than
 *    62,000, so no 32-bit sum here can overflow. Only saturation after the first pass could be inexact.
 * 2. Every sample is within MAX_SAMPLE of 0 before clamping. A row of samples then has a norm of at most
 *    501 * sqrt(8), so the second pass had inputs of at most 32 * 501 * 1.001 < 16,384. None was saturated,
 *    even with SECOND_BIAS, and sums of two fit. In the same way the first pass had inputs below 4,100.
 *
 * The samples of a real image are within 128 of 0, plus the error of quantisation.
 *
 * In a third of a photo's blocks only the first four rows and columns have coefficients. Those are called
 * small here, and take half the work. */
#include "baseline.h"

#ifdef HAVE_DECODER

enum {
    MAX_SAMPLE = 500,
    CENTRE = 128,
    FIRST_SHIFT = 11,
    SECOND_SHIFT = 18,
    /* Added to the second pass's first input, whose weight is 8192, it rounds and centres all outputs. */
    SECOND_BIAS = (2 * CENTRE + 1) << (SECOND_SHIFT - 1 - 13),
};

/* Where each coefficient is in zigzag order. */
static const uint8_t RANKS[8][8] = {
    {0, 1, 5, 6, 14, 15, 27, 28},     {2, 4, 7, 13, 16, 26, 29, 42},    {3, 8, 12, 17, 25, 30, 41, 43},
    {9, 11, 18, 24, 31, 40, 44, 53},  {10, 19, 23, 32, 39, 45, 52, 54}, {20, 22, 33, 38, 46, 51, 55, 60},
    {21, 34, 37, 47, 50, 56, 59, 61}, {35, 36, 48, 49, 57, 58, 62, 63},
};

void build_quantiser(const uint8_t *quantisation, Quantiser *quantiser)
{
    quantiser->coarse = false;
    for (int row = 0; row < 8; row++)
        for (int i = 0; i < 8; i++) {
            int factor = quantisation[RANKS[row][SWAPPED(i)]], limit = INT16_MAX / factor;
            quantiser->factors.rows[row][0][i] = quantiser->factors.rows[row][1][i] = factor;
            quantiser->limits.rows[row][0][i] = quantiser->limits.rows[row][1][i] = limit;
            quantiser->coarse |= limit < (1 << MAX_AC_SIZE) - 1;
        }
}

INLINE __m256i load_row(const Twins *twins, int row)
{
    return _mm256_load_si256((const __m256i *)twins->rows[row]);
}

INLINE __m256i weigh(__m256i pairs, int first, int second)
{
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32(second * 65536 + (first & 0xFFFF)));
}

/* Four transforms a block. `in` holds the inputs 0 and 2, 1 and 3, 4 and 6, and 5 and 7, interleaved. */
INLINE void transform_four(const __m256i in[4], bool small, __m256i bias, __m256i out[8])
{
    static const int WEIGHTS[4][8] = {
        {8192, 10703, 11363, 9633, 8192, 4433, 6437, 2260},
        {8192, 4433, 9633, -2259, -8192, -10704, -11362, -6436},
        {8192, -4433, 6437, -11362, -8192, 10704, 2261, 9633},
        {8192, -10703, 2260, -6436, 8192, -4433, 9633, -11363},
    };
    UNROLL for (int i = 0; i < 4; i++) {
        const int *weights = WEIGHTS[i];
        __m256i even = _mm256_add_epi32(weigh(in[0], weights[0], weights[1]), bias);
        __m256i odd = weigh(in[1], weights[2], weights[3]);
        if (!small) {
            even = _mm256_add_epi32(even, weigh(in[2], weights[4], weights[5]));
            odd = _mm256_add_epi32(odd, weigh(in[3], weights[6], weights[7]));
        }
        out[i] = _mm256_add_epi32(even, odd);
        out[7 - i] = _mm256_sub_epi32(even, odd);
    }
}

INLINE __m256i narrow(__m256i first, __m256i second)
{
    return _mm256_packs_epi32(_mm256_srai_epi32(first, FIRST_SHIFT), _mm256_srai_epi32(second, FIRST_SHIFT));
}

/* The first pass over the left or the right four columns. It gives the second pass two of its inputs, for the
 * upper four rows and for the lower. */
INLINE void transform_columns(const __m256i rows[8], bool small, int right, __m256i halves[2][4])
{
    __m256i in[4], out[8];
    UNROLL for (int i = 0; i < 4; i++) {
        __m256i first = rows[SWAPPED(2 * i)], second = rows[SWAPPED(2 * i + 1)];
        in[i] = right ? _mm256_unpackhi_epi16(first, second) : _mm256_unpacklo_epi16(first, second);
    }
    int bias = right ? 0 : SECOND_BIAS << FIRST_SHIFT; /* for column 0 */
    __m256i rounding = _mm256_set1_epi32(1 << (FIRST_SHIFT - 1));
    __m256i biases = _mm256_add_epi32(rounding, _mm256_setr_epi32(bias, 0, 0, 0, bias, 0, 0, 0));
    transform_four(in, small, biases, out);
    UNROLL for (int half = 0; half < 2; half++) {
        __m256 upper = _mm256_castsi256_ps(narrow(out[4 * half], out[4 * half + 1]));
        __m256 lower = _mm256_castsi256_ps(narrow(out[4 * half + 2], out[4 * half + 3]));
        halves[half][2 * right] = _mm256_castps_si256(_mm256_shuffle_ps(upper, lower, 0x88));
        halves[half][2 * right + 1] = _mm256_castps_si256(_mm256_shuffle_ps(upper, lower, 0xDD));
    }
}

/* The second pass. A column has its samples in the order 0, 4, 1, 5, 2, 6, 3, 7. */
INLINE void transform_rows(__m256i halves[2][4], bool small, __m256i columns[8])
{
    __m256i upper[8], lower[8];
    transform_four(halves[0], small, _mm256_setzero_si256(), upper);
    transform_four(halves[1], small, _mm256_setzero_si256(), lower);
    UNROLL for (int i = 0; i < 8; i++) {
        __m256i high_words = _mm256_blend_epi16(_mm256_srli_epi32(upper[i], 16), lower[i], 0xAA);
        columns[i] = _mm256_srai_epi16(high_words, SECOND_SHIFT - 16);
    }
}

/* Clamps, and turns the columns into rows by three perfect shuffles. */
INLINE void store_columns(const __m256i columns[8], uint8_t *out, size_t stride)
{
    __m256i v[4];
    UNROLL for (int i = 0; i < 4; i++)
        v[i] = _mm256_packus_epi16(columns[2 * i], columns[2 * i + 1]);
    UNROLL for (int round = 0; round < 3; round++) {
        __m256i a = v[0], b = v[1], c = v[2], d = v[3];
        v[0] = _mm256_unpacklo_epi8(a, c);
        v[1] = _mm256_unpackhi_epi8(a, c);
        v[2] = _mm256_unpacklo_epi8(b, d);
        v[3] = _mm256_unpackhi_epi8(b, d);
    }
    UNROLL for (int i = 0; i < 4; i++, out += stride) {
        __m256i rows = _mm256_permute4x64_epi64(v[i], _MM_SHUFFLE(3, 1, 2, 0));
        _mm_store_si128((__m128i *)out, _mm256_castsi256_si128(rows));
        _mm_store_si128((__m128i *)(out + 4 * stride), _mm256_extracti128_si256(rows, 1));
    }
}

/* Not 0 where a row fails the first check. */
INLINE __m256i excess_of_row(const __m256i rows[8], const Quantiser *quantiser, int row)
{
    return _mm256_subs_epu16(_mm256_abs_epi16(rows[row]), load_row(&quantiser->limits, row));
}

/* Not 0 where a sample fails the second check. */
INLINE __m256i excess_of_samples(const __m256i columns[8])
{
    __m256i least = columns[0], most = columns[0];
    UNROLL for (int i = 1; i < 8; i++) {
        least = _mm256_min_epi16(least, columns[i]);
        most = _mm256_max_epi16(most, columns[i]);
    }
    return _mm256_or_si256(_mm256_cmpgt_epi16(_mm256_set1_epi16(CENTRE - MAX_SAMPLE), least),
                           _mm256_cmpgt_epi16(most, _mm256_set1_epi16(CENTRE + MAX_SAMPLE)));
}

INLINE bool rows_to_samples(__m256i rows[8], bool small, const Quantiser *quantiser, uint8_t *out,
                            size_t stride)
{
    __m256i excess = excess_of_row(rows, quantiser, 0), halves[2][4], columns[8];
    int count = small ? 4 : 8;
    if (quantiser->coarse) {
        UNROLL for (int i = 1; i < count; i++)
            excess = _mm256_or_si256(excess, excess_of_row(rows, quantiser, i));
    }
    UNROLL for (int i = 0; i < 8; i++)
        rows[i] = _mm256_mullo_epi16(rows[i], load_row(&quantiser->factors, i));
    transform_columns(rows, small, 0, halves);
    if (!small)
        transform_columns(rows, small, 1, halves);
    transform_rows(halves, small, columns);
    store_columns(columns, out, stride);
    excess = _mm256_or_si256(excess, excess_of_samples(columns));
    return _mm256_testz_si256(excess, excess);
}

AVX2 bool inverse_dct(Twins *twins, const Quantiser *quantiser, uint8_t *out, size_t stride)
{
    __m256i rows[8], zero = _mm256_setzero_si256(), halves[2] = {zero, zero};
    UNROLL for (int i = 0; i < 8; i++) {
        rows[i] = load_row(twins, i);
        halves[i / 4] = _mm256_or_si256(halves[i / 4], rows[i]);
        _mm256_store_si256((__m256i *)twins->rows[i], zero);
    }
    __m256i outside = _mm256_or_si256(_mm256_unpackhi_epi64(halves[0], zero), halves[1]);
    return _mm256_testz_si256(outside, outside) ? rows_to_samples(rows, true, quantiser, out, stride)
                                                : rows_to_samples(rows, false, quantiser, out, stride);
}

/* Adds to a row what it has among eight coefficients in zigzag order. The compiler works out the shuffle. */
INLINE __m256i add_to_row(__m256i sum, int row, __m256i eight, int first)
{
#define HAS(column) (RANKS[row][column] / 8 == first / 8)
#define PICK(column) (HAS(column) ? RANKS[row][column] % 8 * 0x202 + 0x100 : -1)
#define PICKS PICK(0), PICK(2), PICK(1), PICK(3), PICK(4), PICK(6), PICK(5), PICK(7)
    if (!(HAS(0) || HAS(1) || HAS(2) || HAS(3) || HAS(4) || HAS(5) || HAS(6) || HAS(7)))
        return sum;
    return _mm256_or_si256(sum, _mm256_shuffle_epi8(eight, _mm256_setr_epi16(PICKS, PICKS)));
}

INLINE bool zigzags_to_samples(const __m256i eights[8], bool small, const Quantiser *quantiser, uint8_t *out,
                               size_t stride)
{
    __m256i rows[8] = {0};
    int count = small ? 4 : 8;
    UNROLL for (int i = 0; i < count; i++)
        UNROLL for (int row = 0; row < 8; row++)
            rows[row] = add_to_row(rows[row], row, eights[i], 8 * i);
    return rows_to_samples(rows, small, quantiser, out, stride);
}

AVX2 bool inverse_dct_of_zigzags(int16_t *left, int16_t *right, const Quantiser *quantiser, uint8_t *out,
                                 size_t stride)
{
    /* In zigzag order, the coefficients that a small block lacks. It also lacks all later ones. */
    static const int16_t LACKS[32] = {[10] = -1, [14 ... 16] = -1, [19 ... 23] = -1, [25 ... 31] = -1};
    __m256i eights[8], outside = _mm256_setzero_si256();
    UNROLL for (int i = 0; i < 8; i++) {
        eights[i] = _mm256_loadu2_m128i((const __m128i *)right + i, (const __m128i *)left + i);
        const __m128i *lacks = (const __m128i *)LACKS + i % 4;
        __m256i lacked = i < 4 ? _mm256_and_si256(eights[i], _mm256_loadu2_m128i(lacks, lacks)) : eights[i];
        outside = _mm256_or_si256(outside, lacked);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        _mm256_store_si256((__m256i *)left + i, _mm256_setzero_si256());
        _mm256_store_si256((__m256i *)right + i, _mm256_setzero_si256());
    }
    return _mm256_testz_si256(outside, outside) ? zigzags_to_samples(eights, true, quantiser, out, stride)
                                                : zigzags_to_samples(eights, false, quantiser, out, stride);
}

#endif
