/* The AVX-512 path's writing of float planes. A byte shuffle looks up 64 levels at once, so each of a float's
 * four bytes gets a table of its own. */
#include "kernel.h"

#ifdef HAVE_AVX2_PATH
#include "avx2.h"
#include "avx512.h"

enum { QUARTERS = LEVELS / VECTOR };

static bool suits(const OutRow *out)
{
    return out->table && out->plane && out->width >= VECTOR;
}

AVX512 void avx512_prepare_write(OutRow *out)
{
    if (!suits(out))
        return;
    /* Sixteen floats, as their first bytes, then their second bytes, and so on. */
    const __m512i by_byte = _mm512_add_epi8(
        _mm512_broadcast_i32x4(_mm_setr_epi8(0, 4, 8, 12, 16, 20, 24, 28, 32, 36, 40, 44, 48, 52, 56, 60)),
        _mm512_mullo_epi32(_mm512_setr_epi32(0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3),
                           _mm512_set1_epi32(0x01010101)));
    for (int c = 0; c < 3; c++) {
        uint8_t(*split)[LEVELS] = out->split[c];
        for (int level = 0; level < LEVELS; level += LANES) {
            __m512i bytes = _mm512_permutexvar_epi8(by_byte, _mm512_loadu_si512(out->table + c * LEVELS + level));
            store_lanes(split[0] + level, split[1] + level, _mm512_castsi512_si256(bytes));
            store_lanes(split[2] + level, split[3] + level, _mm512_extracti64x4_epi64(bytes, 1));
        }
    }
}

/* Where the red of each of 64 pixels is, in the order that the unpacking below turns into theirs. */
#define FOUR(pixel) 3 * (pixel), 3 * (pixel) + 3, 3 * (pixel) + 6, 3 * (pixel) + 9
#define LANE(pixel) FOUR(pixel), FOUR(pixel + 16), FOUR(pixel + 32), FOUR(pixel + 48)
static const uint8_t REDS[VECTOR] = {LANE(0), LANE(4), LANE(8), LANE(12)};

WIDE __m512i load_before(const uint8_t *row, ptrdiff_t at, ptrdiff_t end)
{
    if (end - at >= VECTOR)
        return _mm512_loadu_si512(row + at);
    return at < end ? _mm512_maskz_loadu_epi8((1ull << (end - at)) - 1, row + at) : _mm512_setzero_si512();
}

WIDE __m512i look_up(const __m512i table[QUARTERS], __m512i levels, __mmask64 high)
{
    return _mm512_mask_blend_epi8(high, _mm512_permutex2var_epi8(table[0], levels, table[1]),
                                  _mm512_permutex2var_epi8(table[2], levels, table[3]));
}

WIDE void store_before(float *row, ptrdiff_t at, ptrdiff_t end, __m512i values, bool stream)
{
    if (at >= end)
        return;
    if (stream)
        _mm512_stream_si512((__m512i *)(row + at), values);
    else
        _mm512_mask_storeu_epi32(row + at, end - at >= LANES ? 0xffff : (1 << (end - at)) - 1, values);
}

WIDE void write_plane(const uint8_t *in, const OutRow *row, int channel, bool stream)
{
    __m512i tables[4][QUARTERS];
    for (int byte = 0; byte < 4; byte++)
        for (int quarter = 0; quarter < QUARTERS; quarter++)
            tables[byte][quarter] = _mm512_loadu_si512(row->split[channel][byte] + quarter * VECTOR);
    __m512i places = _mm512_add_epi8(_mm512_loadu_si512(REDS), _mm512_set1_epi8((char)channel));
    __mmask64 in_third = _mm512_movepi8_mask(places);
    float *out = (float *)row->start + channel * row->plane;
    for (ptrdiff_t x = 0, width = row->width; x < width; x += VECTOR) {
        __m512i levels = _mm512_permutex2var_epi8(load_before(in, 3 * x, 3 * width), places,
                                                  load_before(in, 3 * x + VECTOR, 3 * width));
        levels = _mm512_mask_permutexvar_epi8(levels, in_third, places,
                                              load_before(in, 3 * x + 2 * VECTOR, 3 * width));
        __mmask64 high = _mm512_movepi8_mask(levels);
        __m512i a = look_up(tables[0], levels, high), b = look_up(tables[1], levels, high);
        __m512i c = look_up(tables[2], levels, high), d = look_up(tables[3], levels, high);
        __m512i ab = _mm512_unpacklo_epi8(a, b), cd = _mm512_unpacklo_epi8(c, d);
        store_before(out, x, width, _mm512_unpacklo_epi16(ab, cd), stream);
        store_before(out, x + LANES, width, _mm512_unpackhi_epi16(ab, cd), stream);
        ab = _mm512_unpackhi_epi8(a, b), cd = _mm512_unpackhi_epi8(c, d);
        store_before(out, x + 2 * LANES, width, _mm512_unpacklo_epi16(ab, cd), stream);
        store_before(out, x + 3 * LANES, width, _mm512_unpackhi_epi16(ab, cd), stream);
    }
}

AVX512 void avx512_write(const uint8_t *in, const OutRow *out)
{
    if (!suits(out))
        avx2_write(in, out);
    else if (out->stream && out->width % LANES == 0 && (uintptr_t)out->start % VECTOR == 0)
        for (int channel = 0; channel < 3; channel++)
            write_plane(in, out, channel, true);
    else
        for (int channel = 0; channel < 3; channel++)
            write_plane(in, out, channel, false);
}
#endif
