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
 *    and sums of two fit. In the same way the first pass had inputs below 4,100.
 *
 * The samples of a real image are within 128 of 0, plus the error of quantisation. */
#include "baseline.h"

#ifdef HAVE_DECODER

enum { MAX_SAMPLE = 500, FIRST_SHIFT = 11, SECOND_SHIFT = 18 };

#define ITSELF(position) position

void build_quantiser(const uint8_t *quantisation, Quantiser *quantiser)
{
    static const uint8_t POSITIONS[64] = {ZIGZAG(ITSELF)};
    for (int k = 0; k < 64; k++) {
        int row = POSITIONS[k] / 8, column = POSITIONS[k] % 8;
        quantiser->factors[row][column] = quantisation[k];
        quantiser->limits[row][column] = INT16_MAX / quantisation[k];
    }
}

INLINE __m256i both_lanes(const int16_t *row)
{
    return _mm256_broadcastsi128_si256(_mm_load_si128((const __m128i *)row));
}

INLINE __m256i weigh(__m256i pairs, int first, int second)
{
    return _mm256_madd_epi16(pairs, _mm256_set1_epi32(second * 65536 + (first & 0xFFFF)));
}

/* Four columns of each block. An argument holds the two inputs in its name, interleaved. */
INLINE void transform_half(__m256i in04, __m256i in26, __m256i in13, __m256i in57, int shift, __m256i out[8])
{
    __m256i rounding = _mm256_set1_epi32(1 << (shift - 1));
    __m256i sum = _mm256_add_epi32(weigh(in04, 8192, 8192), rounding);
    __m256i difference = _mm256_add_epi32(weigh(in04, 8192, -8192), rounding);
    __m256i outer = weigh(in26, 10703, 4433), inner = weigh(in26, 4433, -10704);
    __m256i even[4] = {
        _mm256_add_epi32(sum, outer),
        _mm256_add_epi32(difference, inner),
        _mm256_sub_epi32(difference, inner),
        _mm256_sub_epi32(sum, outer),
    };
    __m256i odd[4] = {
        _mm256_add_epi32(weigh(in13, 11363, 9633), weigh(in57, 6437, 2260)),
        _mm256_add_epi32(weigh(in13, 9633, -2259), weigh(in57, -11362, -6436)),
        _mm256_add_epi32(weigh(in13, 6437, -11362), weigh(in57, 2261, 9633)),
        _mm256_add_epi32(weigh(in13, 2260, -6436), weigh(in57, 9633, -11363)),
    };
    for (int i = 0; i < 4; i++) {
        out[i] = _mm256_srai_epi32(_mm256_add_epi32(even[i], odd[i]), shift);
        out[7 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even[i], odd[i]), shift);
    }
}

INLINE void transform(__m256i v[8], int shift)
{
    __m256i left[8], right[8];
    transform_half(_mm256_unpacklo_epi16(v[0], v[4]), _mm256_unpacklo_epi16(v[2], v[6]),
                   _mm256_unpacklo_epi16(v[1], v[3]), _mm256_unpacklo_epi16(v[5], v[7]), shift, left);
    transform_half(_mm256_unpackhi_epi16(v[0], v[4]), _mm256_unpackhi_epi16(v[2], v[6]),
                   _mm256_unpackhi_epi16(v[1], v[3]), _mm256_unpackhi_epi16(v[5], v[7]), shift, right);
    for (int i = 0; i < 8; i++)
        v[i] = _mm256_packs_epi32(left[i], right[i]);
}

/* Three perfect shuffles. */
INLINE void transpose(__m256i v[8])
{
    for (int round = 0; round < 3; round++) {
        __m256i mixed[8];
        for (int i = 0; i < 4; i++) {
            mixed[2 * i] = _mm256_unpacklo_epi16(v[i], v[i + 4]);
            mixed[2 * i + 1] = _mm256_unpackhi_epi16(v[i], v[i + 4]);
        }
        for (int i = 0; i < 8; i++)
            v[i] = mixed[i];
    }
}

/* Clamps, adds 128 and turns the columns into rows. */
INLINE void store_columns(const __m256i columns[8], uint8_t *out, size_t stride)
{
    __m256i v[4], sign = _mm256_set1_epi8(-128);
    for (int i = 0; i < 4; i++)
        v[i] = _mm256_xor_si256(_mm256_packs_epi16(columns[2 * i], columns[2 * i + 1]), sign);
    for (int round = 0; round < 3; round++) {
        __m256i a = v[0], b = v[1], c = v[2], d = v[3];
        v[0] = _mm256_unpacklo_epi8(a, c);
        v[1] = _mm256_unpackhi_epi8(a, c);
        v[2] = _mm256_unpacklo_epi8(b, d);
        v[3] = _mm256_unpackhi_epi8(b, d);
    }
    for (int i = 0; i < 4; i++, out += 2 * stride) {
        __m256i rows = _mm256_permute4x64_epi64(v[i], _MM_SHUFFLE(3, 1, 2, 0));
        _mm_store_si128((__m128i *)out, _mm256_castsi256_si128(rows));
        _mm_store_si128((__m128i *)(out + stride), _mm256_extracti128_si256(rows, 1));
    }
}

INLINE bool rows_to_samples(__m256i v[8], const Quantiser *quantiser, uint8_t *out, size_t stride)
{
    __m256i excess = _mm256_setzero_si256(), largest = excess;
    for (int i = 0; i < 8; i++) {
        __m256i row = v[i];
        __m256i limits = both_lanes(quantiser->limits[i]);
        excess = _mm256_or_si256(excess, _mm256_subs_epu16(_mm256_abs_epi16(row), limits));
        v[i] = _mm256_mullo_epi16(row, both_lanes(quantiser->factors[i]));
    }
    transform(v, FIRST_SHIFT);
    transpose(v);
    transform(v, SECOND_SHIFT);
    for (int i = 0; i < 8; i++)
        largest = _mm256_max_epu16(largest, _mm256_abs_epi16(v[i]));
    excess = _mm256_or_si256(excess, _mm256_subs_epu16(largest, _mm256_set1_epi16(MAX_SAMPLE)));
    store_columns(v, out, stride);
    return _mm256_testz_si256(excess, excess);
}

AVX2 bool inverse_dct(Twins *twins, const Quantiser *quantiser, uint8_t *out, size_t stride)
{
    __m256i v[8];
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
        v[i] = _mm256_load_si256((const __m256i *)twins->rows[i]);
        _mm256_store_si256((__m256i *)twins->rows[i], _mm256_setzero_si256());
    }
    return rows_to_samples(v, quantiser, out, stride);
}

/* Where each coefficient is in zigzag order. */
static const uint8_t RANKS[8][8] = {
    {0, 1, 5, 6, 14, 15, 27, 28},     {2, 4, 7, 13, 16, 26, 29, 42},    {3, 8, 12, 17, 25, 30, 41, 43},
    {9, 11, 18, 24, 31, 40, 44, 53},  {10, 19, 23, 32, 39, 45, 52, 54}, {20, 22, 33, 38, 46, 51, 55, 60},
    {21, 34, 37, 47, 50, 56, 59, 61}, {35, 36, 48, 49, 57, 58, 62, 63},
};

/* Adds to a row what it has among eight coefficients in zigzag order. The compiler works out the shuffle. */
INLINE __m256i add_to_row(__m256i sum, int row, __m256i eight, int first)
{
#define HAS(column) (RANKS[row][column] / 8 == first / 8)
#define PICK(column) (HAS(column) ? RANKS[row][column] % 8 * 0x202 + 0x100 : -1)
#define PICKS PICK(0), PICK(1), PICK(2), PICK(3), PICK(4), PICK(5), PICK(6), PICK(7)
    if (!(HAS(0) || HAS(1) || HAS(2) || HAS(3) || HAS(4) || HAS(5) || HAS(6) || HAS(7)))
        return sum;
    return _mm256_or_si256(sum, _mm256_shuffle_epi8(eight, _mm256_setr_epi16(PICKS, PICKS)));
}

AVX2 bool inverse_dct_of_zigzags(const int16_t *left, const int16_t *right, const Quantiser *quantiser,
                                 uint8_t *out, size_t stride)
{
    __m256i v[8] = {0};
#pragma GCC unroll 8
    for (int k = 0; k < 64; k += 8) {
        __m256i eight = _mm256_loadu2_m128i((const __m128i *)(right + k), (const __m128i *)(left + k));
#pragma GCC unroll 8
        for (int row = 0; row < 8; row++)
            v[row] = add_to_row(v[row], row, eight, k);
    }
    return rows_to_samples(v, quantiser, out, stride);
}

#endif
