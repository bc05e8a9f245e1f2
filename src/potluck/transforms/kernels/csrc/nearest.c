/* Nearest-neighbour scaling of rows. Where the chosen columns lie close together, byte shuffles pick them. */
#include <stdlib.h>
#include <string.h>

#include "geometry.h"

#ifdef HAVE_AVX2_PATH
#include "avx2.h"
#endif

enum { SHUFFLE = 16, MOST_LOADS = 5 };

void find_nearest(double from, double step, int size, int start, int count, int32_t *out)
{
    double at = from + step * 0.5;
    for (int i = 0; i < start; i++)
        at += step;
    for (int i = 0; i < count; i++, at += step)
        out[i] = at >= 0.0 && at < size ? (int32_t)at : -1;
}

/* The last vector of a row overlaps the one before it. */
static inline int vector_at(int index, int length)
{
    return min(index * SHUFFLE, length - SHUFFLE);
}

/* `sources` has room for the source of each byte that is picked. */
static void plan_shuffles(Picker *picker, int32_t *sources, int row_length)
{
    int channels = picker->channels, length = (picker->end - picker->begin) * channels, span = 0;
    int vectors = (length + SHUFFLE - 1) / SHUFFLE;
    for (int x = picker->begin, at = 0; x < picker->end; x++, at += channels)
        for (int c = 0; c < 3; c++)
            sources[at + c] = picker->offsets[x] + c;
    for (int index = 0; index < vectors; index++) {
        int at = vector_at(index, length), last = at + SHUFFLE - 1;
        int32_t one = picker->offsets[picker->begin + (channels == 3 ? at / 3 : at)];
        int32_t other = picker->offsets[picker->begin + (channels == 3 ? last / 3 : last)];
        picker->starts[index] = min(one, other);
        span = max(span, one < other ? sources[last] + 1 - one : one - other + channels);
    }
    int loads = (span + SHUFFLE - 1) / SHUFFLE;
    if (loads > MOST_LOADS || loads * SHUFFLE > row_length)
        return;
    picker->loads = loads;
    for (int index = 0; index < vectors; index++) {
        int32_t start = picker->starts[index] = min(picker->starts[index], row_length - loads * SHUFFLE);
        const int32_t *restrict from = sources + vector_at(index, length);
        uint8_t *restrict places = picker->places + index * SHUFFLE;
        for (int i = 0; i < SHUFFLE; i++)
            places[i] = (uint8_t)(from[i] - start);
    }
}

bool picker_init(Picker *picker, Isa isa, const int32_t *columns, int width, int channels, int row_width)
{
    size_t length = (size_t)width * channels + 2, vectors = length / SHUFFLE + 1;
    *picker = (Picker){.width = width, .channels = channels, .end = width, .adjacent = true};
    if (!(picker->offsets = malloc((width + vectors + length) * sizeof(int32_t) + vectors * SHUFFLE)))
        return false;
    picker->starts = picker->offsets + width;
    picker->places = (uint8_t *)(picker->starts + vectors + length);
    while (picker->end > 0 && columns[picker->end - 1] < 0)
        picker->end--;
    while (picker->begin < picker->end && columns[picker->begin] < 0)
        picker->begin++;
    for (int x = picker->begin; x < picker->end; x++) {
        picker->offsets[x] = columns[x] * channels;
        picker->adjacent &= columns[x] - columns[picker->begin] == x - picker->begin;
    }
    if (isa != ISA_PORTABLE && !picker->adjacent && (picker->end - picker->begin) * channels >= SHUFFLE)
        plan_shuffles(picker, picker->starts + vectors, row_width * channels);
    return true;
}

void picker_free(Picker *picker)
{
    free(picker->offsets);
}

#ifdef HAVE_AVX2_PATH
INLINE void shuffle_with(int loads, const Picker *picker, const uint8_t *row, int length, uint8_t *out)
{
    const int32_t *starts = picker->starts;
    const uint8_t *all_places = picker->places;
    for (int index = 0; index * SHUFFLE < length; index++) {
        __m128i places = load16(all_places + index * SHUFFLE), picked = _mm_setzero_si128();
        const uint8_t *from = row + starts[index];
        for (int load = 0; load < loads; load++) {
            /* A place outside this load gets its top bit set, and so selects zero. */
            __m128i own = loads == 1 ? places : _mm_adds_epu8(places, _mm_set1_epi8(0x70));
            picked = _mm_or_si128(picked, _mm_shuffle_epi8(load16(from + load * SHUFFLE), own));
            places = _mm_sub_epi8(places, _mm_set1_epi8(SHUFFLE));
        }
        _mm_storeu_si128((__m128i *)(out + vector_at(index, length)), picked);
    }
}

static AVX2 void shuffle_row(const Picker *picker, const uint8_t *row, int length, uint8_t *out)
{
    switch (picker->loads) {
    case 1: shuffle_with(1, picker, row, length, out); break;
    case 2: shuffle_with(2, picker, row, length, out); break;
    case 3: shuffle_with(3, picker, row, length, out); break;
    default: shuffle_with(picker->loads, picker, row, length, out);
    }
}
#endif

LOOP void copy_pixels(const int32_t *offsets, int count, size_t channels, const uint8_t *row, uint8_t *out)
{
    for (int x = 0; x < count; x++)
        memcpy(out + x * channels, row + offsets[x], channels);
}

void pick_row(const Picker *picker, const uint8_t *row, const Fill *fill, uint8_t *out)
{
    int channels = picker->channels, count = picker->end - picker->begin;
    const int32_t *offsets = picker->offsets + picker->begin;
    if (count < picker->width) {
        fill_bytes(fill, out, (size_t)picker->begin * channels);
        fill_bytes(fill, out + picker->end * channels, (size_t)(picker->width - picker->end) * channels);
        out += picker->begin * channels;
    }
    if (count && picker->adjacent)
        memcpy(out, row + offsets[0], (size_t)count * channels);
#ifdef HAVE_AVX2_PATH
    else if (picker->loads)
        shuffle_row(picker, row, count * channels, out);
#endif
    else if (channels == 3)
        copy_pixels(offsets, count, 3, row, out);
    else
        copy_pixels(offsets, count, 1, row, out);
}
