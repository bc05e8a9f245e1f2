/* The AVX2 path, and its flipping and writing of rows. */
#include "kernel.h"

#ifdef HAVE_AVX2_PATH
#include "avx2.h"

AVX2 void avx2_mirror(const uint8_t *in, int width, int channels, uint8_t *out)
{
    /* Five RGB pixels and a spare byte, which the next store overwrites. */
    const __m128i reverse = channels == 3
                                ? _mm_setr_epi8(13, 14, 15, 10, 11, 12, 7, 8, 9, 4, 5, 6, 1, 2, 3, Z)
                                : _mm_setr_epi8(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
    ptrdiff_t left = (ptrdiff_t)width * channels, step = channels == 3 ? 15 : 16;
    for (; left >= 16; left -= step, out += step)
        _mm_storeu_si128((__m128i *)out, _mm_shuffle_epi8(load16(in + left - 16), reverse));
    portable_path.mirror(in, (int)(channels == 3 ? left / 3 : left), channels, out);
}

/* Looks up eight levels that lie `step` bytes apart, cycling through the three tables. A gather is slower
 * than this on AMD CPUs, and on Intel ones with the Downfall microcode. */
INLINE __m256 look_up(const float *const tables[3], const uint8_t *levels, int step)
{
#define ENTRY(i) _mm256_broadcast_ss(tables[i % 3] + levels[i * step])
    __m256 a = _mm256_blend_ps(ENTRY(0), ENTRY(1), 0x02), b = _mm256_blend_ps(ENTRY(2), ENTRY(3), 0x08);
    __m256 c = _mm256_blend_ps(ENTRY(4), ENTRY(5), 0x20), d = _mm256_blend_ps(ENTRY(6), ENTRY(7), 0x80);
#undef ENTRY
    return _mm256_blend_ps(_mm256_blend_ps(a, b, 0x0c), _mm256_blend_ps(c, d, 0xc0), 0xf0);
}

INLINE void write_float_planes(const uint8_t *in, const OutRow *row, int channels, bool stream)
{
    ptrdiff_t width = row->width;
    for (int c = 0; c < channels; c++) {
        float *out = (float *)row->start + c * row->plane;
        const float *table = row->table + c * LEVELS, *const tables[] = {table, table, table};
        for (ptrdiff_t next = 0; next < width; next += 8) {
            ptrdiff_t x = next < width - 8 ? next : width - 8;
            store_floats(out + x, look_up(tables, in + x * channels + c, channels), stream);
        }
    }
}

INLINE void write_float_pixels(const uint8_t *in, const OutRow *row, bool stream)
{
    const float *red = row->table, *green = red + LEVELS, *blue = green + LEVELS;
    const float *const tables[] = {red, green, blue, red, green};
    float *out = row->start;
    for (ptrdiff_t next = 0, width = row->width; next < width; next += 8) {
        ptrdiff_t at = (next < width - 8 ? next : width - 8) * 3;
        store_floats(out + at, look_up(tables, in + at, 1), stream);
        store_floats(out + at + 8, look_up(tables + 8 % 3, in + at + 8, 1), stream);
        store_floats(out + at + 16, look_up(tables + 16 % 3, in + at + 16, 1), stream);
    }
}

static AVX2 void write_planar_bytes(const uint8_t *in, const OutRow *row)
{
    const __m256i by_channel = _mm256_setr_epi8(0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11, Z, Z, Z, Z, 4, 7, 10,
                                                13, 5, 8, 11, 14, 6, 9, 12, 15, Z, Z, Z, Z);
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
    if (out->channels == 1)
        write_float_planes(in, out, 1, stream);
    else if (out->plane)
        write_float_planes(in, out, 3, stream);
    else
        write_float_pixels(in, out, stream);
}

AVX2 void avx2_write(const uint8_t *in, const OutRow *out)
{
    if (out->width < 8 || (!out->table && !out->plane))
        portable_path.write(in, out);
    else if (!out->table)
        write_planar_bytes(in, out);
    else if (out->normalizes)
        avx2_normalize(in, out);
    else if (can_stream(out))
        write_floats(in, out, true);
    else
        write_floats(in, out, false);
}

void avx2_finish(void)
{
    _mm_sfence();
}

static bool supported(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

const Path avx2_path = {
    "avx2", ISA_AVX2, supported, avx2_horizontal, avx2_vertical, avx2_mirror, avx2_write, avx2_finish,
    avx2_prepare, avx2_prepare_write,
};
#endif
