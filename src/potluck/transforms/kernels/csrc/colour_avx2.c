/* The colour kernels for AVX2. colour_kernels.h describes these operations. */
#include "kernel.h"

#ifdef HAVE_AVX2_PATH
#include "avx2.h"

#define VECTOR 32
#define TARGET AVX2
#define KERNELS avx2_colour
#define FAST_LOOK_UP false
#include "vectors.h"

/* A constant with `lane(i, k)` at place i of both halves. */
#define FOUR(lane, i, k) lane(i, k), lane(i + 1, k), lane(i + 2, k), lane(i + 3, k)
#define HALF(lane, k) FOUR(lane, 0, k), FOUR(lane, 4, k), FOUR(lane, 8, k), FOUR(lane, 12, k)
#define PATTERN(lane, k) ((Bytes){HALF(lane, k), HALF(lane, k)})

typedef Bytes Mask;

/* Each sixteen levels, XORed with the sixteen before them in the same half of the table. */
typedef struct {
    Bytes changes[16];
} Table;

OPERATION Bytes larger(Bytes a, Bytes b)
{
    return (Bytes)_mm256_max_epu8((__m256i)a, (__m256i)b);
}

OPERATION Bytes smaller(Bytes a, Bytes b)
{
    return (Bytes)_mm256_min_epu8((__m256i)a, (__m256i)b);
}

OPERATION Mask equal(Bytes a, Bytes b)
{
    return (Mask)(a == b);
}

OPERATION Mask at_least(Bytes a, Bytes b)
{
    return equal(larger(a, b), a);
}

OPERATION Bytes choose(Mask mask, Bytes yes, Bytes no)
{
    return (Bytes)_mm256_blendv_epi8((__m256i)no, (__m256i)yes, (__m256i)mask);
}

OPERATION Words high_product(Words a, Words b)
{
    return (Words)_mm256_mulhi_epu16((__m256i)a, (__m256i)b);
}

/* Within each half. A place from 128 up gives zero. */
OPERATION Bytes shuffle(Bytes bytes, Bytes places)
{
    return (Bytes)_mm256_shuffle_epi8((__m256i)bytes, (__m256i)places);
}

OPERATION Bytes load_twice(const uint8_t *from)
{
    return (Bytes)both_lanes(load16(from));
}

OPERATION Words word_reciprocals(Words n)
{
    __m256 low = _mm256_cvtepi32_ps(_mm256_unpacklo_epi16((__m256i)n, _mm256_setzero_si256()));
    __m256 high = _mm256_cvtepi32_ps(_mm256_unpackhi_epi16((__m256i)n, _mm256_setzero_si256()));
    return (Words)_mm256_packus_epi32(_mm256_cvttps_epi32(65535.0f / low), _mm256_cvttps_epi32(65535.0f / high));
}

OPERATION Wide reciprocals(Bytes n)
{
    return (Wide){word_reciprocals(widen(n).even), word_reciprocals(widen(n).odd)};
}

#define BIT(i, k) 1 << (i) % 8

OPERATION Bytes bit_at(const uint8_t *bits, Bytes places)
{
    Bytes byte = places >> 3;
    Bytes eight = choose(places, shuffle(load_twice(bits + 16), byte), shuffle(load_twice(bits), byte));
    return smaller(eight & shuffle(PATTERN(BIT, 0), places & 7), all_bytes(1));
}

OPERATION void make_table(Table *table, const uint8_t *levels)
{
    for (int i = 0; i < 16; i++, levels += 16)
        table->changes[i] = i % 8 ? load_twice(levels) ^ load_twice(levels - 16) : load_twice(levels);
}

/* A level collects the changes up to its own sixteen, after which its place is negative. */
OPERATION Bytes look_up(const Table *table, Bytes levels)
{
    Bytes places = levels & 127, lower = {0}, upper = {0};
    for (int i = 0; i < 8; i++, places -= 16) {
        lower ^= shuffle(table->changes[i], places);
        upper ^= shuffle(table->changes[8 + i], places);
    }
    return choose(levels, upper, lower);
}

#define QUARTER(i, k) (uint8_t)((i) % 4 ? 128 : 4 * k + (i) / 4)

OPERATION Floats to_floats(Bytes bytes, int quarter)
{
    return _mm256_cvtepi32_ps((__m256i)shuffle(bytes, PATTERN(QUARTER, quarter)));
}

OPERATION Bytes to_bytes(const Floats quarters[4])
{
    return (Bytes)_mm256_packus_epi16(
        _mm256_packs_epi32(_mm256_cvttps_epi32(quarters[0]), _mm256_cvttps_epi32(quarters[1])),
        _mm256_packs_epi32(_mm256_cvttps_epi32(quarters[2]), _mm256_cvttps_epi32(quarters[3])));
}

/* Of three runs of 16 bytes, exactly one has a given channel at each place. So a channel is a choice between
 * the runs and a shuffle. 11 is the inverse of 3, modulo 16. */
#define EVERY_THIRD(i, k) (uint8_t)((i) % 3 == k ? 255 : 0)
#define PLACE_OF_PIXEL(i, k) (uint8_t)((3 * (i) + k) % 16)
#define PIXEL_AT_PLACE(i, k) (uint8_t)(11 * (i + 16 - k) % 16)

OPERATION Bytes take_turns(Bytes first, Bytes second, Bytes third)
{
    return choose(PATTERN(EVERY_THIRD, 0), first, choose(PATTERN(EVERY_THIRD, 1), second, third));
}

OPERATION Rgb load_rgb(const uint8_t *from)
{
    Bytes a = (Bytes)load_lanes(from, from + 48), b = (Bytes)load_lanes(from + 16, from + 64);
    Bytes c = (Bytes)load_lanes(from + 32, from + 80);
    return (Rgb){shuffle(take_turns(a, c, b), PATTERN(PLACE_OF_PIXEL, 0)),
                 shuffle(take_turns(b, a, c), PATTERN(PLACE_OF_PIXEL, 1)),
                 shuffle(take_turns(c, b, a), PATTERN(PLACE_OF_PIXEL, 2))};
}

OPERATION void store_rgb(uint8_t *to, Rgb rgb)
{
    Bytes red = shuffle(rgb.red, PATTERN(PIXEL_AT_PLACE, 0));
    Bytes green = shuffle(rgb.green, PATTERN(PIXEL_AT_PLACE, 1));
    Bytes blue = shuffle(rgb.blue, PATTERN(PIXEL_AT_PLACE, 2));
    store_lanes(to, to + 48, (__m256i)take_turns(red, green, blue));
    store_lanes(to + 16, to + 64, (__m256i)take_turns(green, blue, red));
    store_lanes(to + 32, to + 80, (__m256i)take_turns(blue, red, green));
}

#include "colour_kernels.h"
#endif
