/* The colour kernels for AVX-512. colour_kernels.h describes these operations. */
#include "kernel.h"

#ifdef HAVE_AVX2_PATH
#include <immintrin.h>

#define VECTOR 64
#define TARGET __attribute__((target(AVX512_FEATURES)))
#define KERNELS avx512_colour
#define FAST_LOOK_UP true
#include "vectors.h"

/* Constants with `lane(i, k)` at place i. */
#define FOUR(lane, i, k) lane(i, k), lane(i + 1, k), lane(i + 2, k), lane(i + 3, k)
#define SIXTEEN(lane, i, k) FOUR(lane, i, k), FOUR(lane, i + 4, k), FOUR(lane, i + 8, k), FOUR(lane, i + 12, k)
#define LANES(lane, i, k)                                                                                   \
    {SIXTEEN(lane, i, k), SIXTEEN(lane, i + 16, k), SIXTEEN(lane, i + 32, k), SIXTEEN(lane, i + 48, k)}
#define PATTERN(lane, k) ((Bytes)LANES(lane, 0, k))
#define TABLE(lane, k) {{LANES(lane, 0, k), LANES(lane, 64, k), LANES(lane, 128, k), LANES(lane, 192, k)}}

typedef __mmask64 Mask;

typedef struct {
    Bytes quarters[4];
} Table;

OPERATION Bytes larger(Bytes a, Bytes b)
{
    return (Bytes)_mm512_max_epu8((__m512i)a, (__m512i)b);
}

OPERATION Bytes smaller(Bytes a, Bytes b)
{
    return (Bytes)_mm512_min_epu8((__m512i)a, (__m512i)b);
}

OPERATION Mask equal(Bytes a, Bytes b)
{
    return _mm512_cmpeq_epu8_mask((__m512i)a, (__m512i)b);
}

OPERATION Mask at_least(Bytes a, Bytes b)
{
    return _mm512_cmpge_epu8_mask((__m512i)a, (__m512i)b);
}

OPERATION Bytes choose(Mask mask, Bytes yes, Bytes no)
{
    return (Bytes)_mm512_mask_blend_epi8(mask, (__m512i)no, (__m512i)yes);
}

OPERATION Words high_product(Words a, Words b)
{
    return (Words)_mm512_mulhi_epu16((__m512i)a, (__m512i)b);
}

OPERATION Bytes shuffle(Bytes bytes, Bytes places)
{
    return (Bytes)_mm512_permutexvar_epi8((__m512i)places, (__m512i)bytes);
}

OPERATION void make_table(Table *table, const uint8_t *levels)
{
    for (int i = 0; i < 4; i++)
        table->quarters[i] = load(levels + i * VECTOR);
}

OPERATION Bytes look_up(const Table *table, Bytes levels)
{
    const Bytes *quarters = table->quarters;
    __m512i lower = _mm512_permutex2var_epi8((__m512i)quarters[0], (__m512i)levels, (__m512i)quarters[1]);
    __m512i upper = _mm512_permutex2var_epi8((__m512i)quarters[2], (__m512i)levels, (__m512i)quarters[3]);
    return choose(_mm512_movepi8_mask((__m512i)levels), (Bytes)upper, (Bytes)lower);
}

#define RECIPROCAL_BYTE(i, k) (uint8_t)(65535 / (i + !(i)) >> 8 * k)
#define EVEN_BYTES 0x5555555555555555

OPERATION Wide reciprocals(Bytes n)
{
    static const Table LOW = TABLE(RECIPROCAL_BYTE, 0), HIGH = TABLE(RECIPROCAL_BYTE, 1);
    Bytes low = look_up(&LOW, n), high = look_up(&HIGH, n);
    return (Wide){(Words)choose(EVEN_BYTES, low, (Bytes)((Words)high << 8)),
                  (Words)choose(EVEN_BYTES, (Bytes)((Words)low >> 8), high)};
}

#define BIT(i, k) 1 << (i) % 8

OPERATION Bytes bit_at(const uint8_t *bits, Bytes places)
{
    /* With the bits there twice, it does not matter what the shift brings in from the next byte. */
    Bytes twice = (Bytes)_mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i *)bits));
    Bytes eight = shuffle(twice, (Bytes)((Words)places >> 3));
    return smaller(eight & shuffle(PATTERN(BIT, 0), places), all_bytes(1));
}

#define QUARTER(i, k) (uint8_t)((i) % 4 ? 128 : 4 * k + (i) % 16 / 4)

OPERATION Floats to_floats(Bytes bytes, int quarter)
{
    return _mm512_cvtepi32_ps(_mm512_shuffle_epi8((__m512i)bytes, (__m512i)PATTERN(QUARTER, quarter)));
}

OPERATION Bytes to_bytes(const Floats quarters[4])
{
    return (Bytes)_mm512_packus_epi16(
        _mm512_packs_epi32(_mm512_cvttps_epi32(quarters[0]), _mm512_cvttps_epi32(quarters[1])),
        _mm512_packs_epi32(_mm512_cvttps_epi32(quarters[2]), _mm512_cvttps_epi32(quarters[3])));
}

/* Of three vectors of packed pixels, exactly one has a given channel at each place. So a channel is a choice
 * between the vectors and a shuffle. 43 is the inverse of 3, modulo 64. */
#define EVERY_THIRD 0x9249249249249249u
#define PLACE_OF_PIXEL(i, k) (uint8_t)((3 * (i) + k) % 64)
#define PIXEL_AT_PLACE(i, k) (uint8_t)(43 * (i + 64 - k) % 64)

OPERATION Bytes take_turns(Bytes first, Bytes second, Bytes third)
{
    return choose(EVERY_THIRD, first, choose(EVERY_THIRD << 1, second, third));
}

OPERATION Rgb load_rgb(const uint8_t *from)
{
    Bytes a = load(from), b = load(from + VECTOR), c = load(from + 2 * VECTOR);
    return (Rgb){shuffle(take_turns(a, c, b), PATTERN(PLACE_OF_PIXEL, 0)),
                 shuffle(take_turns(b, a, c), PATTERN(PLACE_OF_PIXEL, 1)),
                 shuffle(take_turns(c, b, a), PATTERN(PLACE_OF_PIXEL, 2))};
}

OPERATION void store_rgb(uint8_t *to, Rgb rgb)
{
    Bytes red = shuffle(rgb.red, PATTERN(PIXEL_AT_PLACE, 0));
    Bytes green = shuffle(rgb.green, PATTERN(PIXEL_AT_PLACE, 1));
    Bytes blue = shuffle(rgb.blue, PATTERN(PIXEL_AT_PLACE, 2));
    store(to, take_turns(red, green, blue));
    store(to + VECTOR, take_turns(green, blue, red));
    store(to + 2 * VECTOR, take_turns(blue, red, green));
}

#include "colour_kernels.h"
#endif
