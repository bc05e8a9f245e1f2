/* Estimates a warp's RGB pixels in single precision, eight at a time.
 *
 * Pillow truncates a sum in double precision, so an estimate gives the same level unless it is close to a
 * whole number. What is summed is each tap's difference from the pixel at the place's offset. The error is
 * then in proportion to the largest difference, and is zero where the image is flat. */
#include "warp.h"

#ifdef HAVE_AVX2_PATH
#include <string.h>

#include "avx2.h"

/* Rounding the weights and the sums costs at most 2e-6 of the largest difference. */
#define DOUBT 0x1p-18f
#define UNROLLED _Pragma("GCC unroll 4")

enum { LANES = 8 };

AVX2 int avx2_locate(const Frame *frame, const double *m, int left, int y, int count, Chunk *restrict chunk)
{
    const double row = y + 0.5, x_down = m[1] * row, y_down = m[4] * row;
    const __m256d pitch = _mm256_set1_pd(frame->pitch), last = _mm256_set1_pd(left + count - 0.5);
    __m256d next = _mm256_setr_pd(0.5, 1.5, 2.5, 3.5) + (double)left;
    __m256i any_right = {0}, any_down = {0};
    for (int i = 0; i < (count + BATCH - 1) / BATCH * BATCH; i += 4, next += 4.0) {
        __m256d column = _mm256_min_pd(next, last);
        __m256d x = m[0] * column + x_down + m[2] - 0.5, y = m[3] * column + y_down + m[5] - 0.5;
        __m256d whole_x = _mm256_floor_pd(x), whole_y = _mm256_floor_pd(y);
        __m256d offset = _mm256_fmadd_pd(whole_y, pitch, whole_x * 3.0);
        _mm_store_si128((__m128i *)(chunk->offsets + i), _mm256_cvttpd_epi32(offset));
        _mm256_store_pd(chunk->right + i, x - whole_x);
        _mm256_store_pd(chunk->down + i, y - whole_y);
        any_right |= (__m256i)(x - whole_x), any_down |= (__m256i)(y - whole_y);
    }
    return (_mm256_testz_si256(any_right, any_right) ? 0 : BETWEEN_COLUMNS) |
           (_mm256_testz_si256(any_down, any_down) ? 0 : BETWEEN_ROWS);
}

INLINE void find_weights(const double *fractions, int taps, __m256 weights[MOST_TAPS])
{
    __m256 t = _mm256_set_m128(_mm256_cvtpd_ps(_mm256_load_pd(fractions + 4)),
                               _mm256_cvtpd_ps(_mm256_load_pd(fractions)));
    __m256 s = 1.0f - t, both = t * s;
    if (taps == 4) {
        weights[0] = -both * s, weights[1] = _mm256_fmadd_ps(both, s, s);
        weights[2] = _mm256_fmadd_ps(both, t, t), weights[3] = -both * t;
    } else {
        weights[0] = s, weights[1] = t;
    }
}

/* Loads four neighbouring taps for each place. A lane has a tap's three levels, and the top byte of 2^23. */
INLINE void load_taps(const uint8_t *row, const int32_t *offsets, __m256i taps[MOST_TAPS])
{
    const __m256i spread = both_lanes(_mm_setr_epi8(0, 1, 2, Z, 3, 4, 5, Z, 6, 7, 8, Z, 9, 10, 11, Z));
    __m256i v[4];
    UNROLLED for (int i = 0; i < 4; i++)
        v[i] = _mm256_shuffle_epi8(load_lanes(row + offsets[i], row + offsets[4 + i]), spread);
    __m256i near[] = {_mm256_unpacklo_epi32(v[0], v[1]), _mm256_unpacklo_epi32(v[2], v[3])};
    __m256i far[] = {_mm256_unpackhi_epi32(v[0], v[1]), _mm256_unpackhi_epi32(v[2], v[3])};
    taps[0] = _mm256_unpacklo_epi64(near[0], near[1]), taps[1] = _mm256_unpackhi_epi64(near[0], near[1]);
    taps[2] = _mm256_unpacklo_epi64(far[0], far[1]), taps[3] = _mm256_unpackhi_epi64(far[0], far[1]);
    UNROLLED for (int i = 0; i < 4; i++)
        taps[i] |= (__m256i)_mm256_set1_ps(0x1p23f);
}

/* 2^23 plus a channel's level. */
INLINE __m256 biased_level(__m256i tap, char c)
{
    __m128i places = _mm_setr_epi8(c, Z, Z, 3, 4 + c, Z, Z, 7, 8 + c, Z, Z, 11, 12 + c, Z, Z, 15);
    return (__m256)_mm256_shuffle_epi8(tap, both_lanes(places));
}

/* The pixels at the offsets, and how the places differ from them. */
typedef struct {
    __m256i base;
    __m256i changed; /* the bits in which any tap differs from the base, so no less than any difference */
    __m256 change[3];
} Estimate;

INLINE void weigh_row(const __m256i *taps, int across, const __m256 *weights, bool has_base,
                      Estimate *estimate, __m256 sums[3])
{
    UNROLLED for (int x = 0; x < across; x++) {
        if (has_base && x == (across == 4))
            continue;
        estimate->changed |= taps[x] ^ estimate->base;
        UNROLLED for (int c = 0; c < 3; c++) {
            __m256 difference = biased_level(taps[x], c) - biased_level(estimate->base, c);
            sums[c] = across == 1 ? difference : _mm256_fmadd_ps(difference, weights[x], sums[c]);
        }
    }
}

INLINE Estimate estimate_eight(const Frame *frame, int across, int down, const Chunk *chunk, int start)
{
    __m256 x_weights[MOST_TAPS], y_weights[MOST_TAPS];
    find_weights(chunk->right + start, across, x_weights);
    find_weights(chunk->down + start, down, y_weights);
    Estimate estimate = {0};
    /* The base's row comes first. */
    UNROLLED for (int turn = 0; turn < down; turn++) {
        int y = down == 4 && turn == 3 ? -1 : turn;
        __m256i taps[MOST_TAPS];
        __m256 sums[3] = {0};
        const uint8_t *row = frame->origin + y * (ptrdiff_t)frame->pitch - 3 * (across == 4);
        load_taps(row, chunk->offsets + start, taps);
        if (y == 0)
            estimate.base = taps[across == 4];
        weigh_row(taps, across, x_weights, y == 0, &estimate, sums);
        __m256 weight = y_weights[y + (down == 4)];
        UNROLLED for (int c = 0; c < 3; c++)
            estimate.change[c] = down == 1 ? sums[c] : _mm256_fmadd_ps(sums[c], weight, estimate.change[c]);
    }
    return estimate;
}

/* Writes eight pixels and four more bytes. Returns a bit for each pixel that is in doubt. */
INLINE unsigned write_eight(Estimate estimate, uint8_t *out)
{
    const __m256i by_pixel = both_lanes(_mm_setr_epi8(0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11, Z, Z, Z, Z));
    const __m256 bias = _mm256_set1_ps(0x1p23f), half = _mm256_set1_ps(0.5f);
    __m256i levels[3], doubtful = {0};
    UNROLLED for (int c = 0; c < 3; c++) {
        __m256 whole = _mm256_floor_ps(estimate.change[c]);
        __m256 off_middle = _mm256_andnot_ps(_mm256_set1_ps(-0.0f), estimate.change[c] - whole - half);
        __m256 largest = biased_level(estimate.changed | (__m256i)bias, c) - bias;
        doubtful |= (__m256i)(off_middle > _mm256_fnmadd_ps(largest, _mm256_set1_ps(DOUBT), half));
        levels[c] = _mm256_cvttps_epi32(biased_level(estimate.base, c) - bias + whole);
    }
    __m256i blues = _mm256_packs_epi32(levels[2], levels[2]);
    __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(levels[0], levels[1]), blues);
    store_lanes(out, out + 12, _mm256_shuffle_epi8(bytes, by_pixel));
    return (unsigned)_mm256_movemask_ps((__m256)doubtful);
}

INLINE int estimate_chunk(Frame frame, int across, int down, int count, const Chunk *chunk, uint8_t *out,
                          uint8_t *doubtful)
{
    uint8_t pixels[CHUNK * 3 + 4];
    Estimate estimates[CHUNK / LANES];
    int found = 0;
    /* Two short loops overlap their iterations better than a long one. */
    for (int start = 0; start < count; start += LANES)
        estimates[start / LANES] = estimate_eight(&frame, across, down, chunk, start);
    for (int start = 0; start < count; start += LANES) {
        unsigned doubts = write_eight(estimates[start / LANES], pixels + start * 3);
        for (; doubts && start + __builtin_ctz(doubts) < count; doubts &= doubts - 1)
            doubtful[found++] = (uint8_t)(start + __builtin_ctz(doubts));
    }
    memcpy(out, pixels, (size_t)count * 3);
    return found;
}

AVX2 int avx2_estimate(const Frame *frame, int axes, int taps, int count, const Chunk *chunk, uint8_t *out,
                       uint8_t *doubtful)
{
#define ESTIMATE(across, down) estimate_chunk(*frame, across, down, count, chunk, out, doubtful)
    if (axes == BETWEEN_COLUMNS)
        return taps == 2 ? ESTIMATE(2, 1) : ESTIMATE(4, 1);
    if (axes == BETWEEN_ROWS)
        return taps == 2 ? ESTIMATE(1, 2) : ESTIMATE(1, 4);
    return taps == 2 ? ESTIMATE(2, 2) : ESTIMATE(4, 4);
}
#endif
