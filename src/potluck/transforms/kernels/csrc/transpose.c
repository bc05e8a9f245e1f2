/* Pillow's quarter turns, half turn and two diagonal flips. */
#include <string.h>

#include "geometry.h"

#ifdef HAVE_AVX2_PATH
#include "avx2.h"
#endif

/* The rows of an image, from the top or from the bottom. */
typedef struct {
    uint8_t *first;
    ptrdiff_t pitch;
} Rows;

/* Vectors turn columns into rows this many at a time, so that the rows being written stay in the cache. */
enum { STRIP = 16 };

static Rows rows_of(Pixels image, bool backwards)
{
    ptrdiff_t pitch = (ptrdiff_t)row_length(image);
    return backwards ? (Rows){image.data + (image.height - 1) * pitch, -pitch} : (Rows){image.data, pitch};
}

/* Turns columns [begin, end) of `in` into rows of `out`. */
LOOP void swap_pixels(Rows in, Rows out, ptrdiff_t begin, ptrdiff_t end, ptrdiff_t height, ptrdiff_t channels)
{
    for (ptrdiff_t x = begin; x < end; x++)
        for (ptrdiff_t y = 0; y < height; y++)
            memcpy(out.first + x * out.pitch + y * channels, in.first + y * in.pitch + x * channels, channels);
}

#ifdef HAVE_AVX2_PATH
/* Four columns of eight rows. It reads four bytes past them. */
INLINE void swap_rgb_block(const uint8_t *in, ptrdiff_t in_pitch, uint8_t *out, ptrdiff_t out_pitch)
{
    const __m256i spread = both_lanes(_mm_setr_epi8(0, 1, 2, Z, 3, 4, 5, Z, 6, 7, 8, Z, 9, 10, 11, Z));
    const __m256i close_gaps = both_lanes(_mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, Z, Z, Z, Z));
    __m256i v[4];
    for (int y = 0; y < 4; y++)
        v[y] = _mm256_shuffle_epi8(load_lanes(in + y * in_pitch, in + (y + 4) * in_pitch), spread);
    for (int round = 0; round < 2; round++) {
        __m256i a = v[0], b = v[1], c = v[2], d = v[3];
        v[0] = _mm256_unpacklo_epi32(a, c), v[1] = _mm256_unpackhi_epi32(a, c);
        v[2] = _mm256_unpacklo_epi32(b, d), v[3] = _mm256_unpackhi_epi32(b, d);
    }
    for (int x = 0; x < 4; x++, out += out_pitch) {
        __m256i row = _mm256_permutevar8x32_epi32(_mm256_shuffle_epi8(v[x], close_gaps),
                                                  _mm256_setr_epi32(0, 1, 2, 4, 5, 6, 0, 0));
        _mm_storeu_si128((__m128i *)out, _mm256_castsi256_si128(row));
        _mm_storel_epi64((__m128i *)(out + 16), _mm256_extracti128_si256(row, 1));
    }
}

/* Sixteen columns of sixteen rows. */
INLINE void swap_grey_block(const uint8_t *in, ptrdiff_t in_pitch, uint8_t *out, ptrdiff_t out_pitch)
{
    __m256i v[8], next[8];
    for (int y = 0; y < 8; y++)
        v[y] = load_lanes(in + y * in_pitch, in + (y + 8) * in_pitch);
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < 4; i++) {
            next[2 * i] = _mm256_unpacklo_epi8(v[i], v[i + 4]);
            next[2 * i + 1] = _mm256_unpackhi_epi8(v[i], v[i + 4]);
        }
        for (int i = 0; i < 8; i++)
            v[i] = next[i];
    }
    for (int i = 0; i < 8; i++, out += 2 * out_pitch)
        store_lanes(out, out + out_pitch, _mm256_permute4x64_epi64(v[i], 0xd8));
}

/* Returns how many columns it has done. Blocks at the far edges overlap those before them. */
static AVX2 int swap_blocks(Rows in, Rows out, Pixels source)
{
    int channels = source.channels, rows = channels == 3 ? 8 : 16, width = source.width - (channels - 1);
    if (width < STRIP || source.height < rows)
        return 0;
    for (int left = 0; left < width; left += STRIP) {
        for (int top = 0; top < source.height; top += rows) {
            ptrdiff_t x = min(left, width - STRIP), y = min(top, source.height - rows);
            const uint8_t *from = in.first + y * in.pitch + x * channels;
            uint8_t *to = out.first + x * out.pitch + y * channels;
            if (channels == 1)
                swap_grey_block(from, in.pitch, to, out.pitch);
            else
                for (int i = 0; i < STRIP; i += 4)
                    swap_rgb_block(from + 3 * i, in.pitch, to + i * out.pitch, out.pitch);
        }
    }
    return width;
}
#endif

void transpose(const Path *path, Pixels source, Pixels image, int method)
{
    Rows in = rows_of(source, method == ROTATE_180 || method == ROTATE_270 || method == TRANSVERSE);
    Rows out = rows_of(image, method == ROTATE_90 || method == TRANSVERSE);
    if (method == ROTATE_180) {
        for (int y = 0; y < source.height; y++)
            path->mirror(in.first + y * in.pitch, source.width, source.channels, out.first + y * out.pitch);
        return;
    }
    int done = 0;
#ifdef HAVE_AVX2_PATH
    if (path->isa != ISA_PORTABLE)
        done = swap_blocks(in, out, source);
#endif
    if (source.channels == 3)
        swap_pixels(in, out, done, source.width, source.height, 3);
    else
        swap_pixels(in, out, done, source.width, source.height, 1);
}
