/* Pillow's affine and perspective transforms.
 *
 * Pillow finds an affine transform's nearest neighbours in 16.16 fixed point, and does all else in double
 * precision. Every expression here has to round as its counterpart does.
 *
 * A row is made in chunks, by a loop for each stage, so that the arithmetic has a pixel in each vector lane:
 * find where the pixels fall, fetch their taps, interpolate, and store. No stage has a case for the edges,
 * because the source is first copied into a frame. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "geometry.h"
#include "warp.h"

enum {
    FRACTION_BITS = 16,
    ONE = 1 << FRACTION_BITS,
    FARTHEST = 32000, /* A coordinate that leaves room in the other 16 bits for one more step. */
    MARGIN = 2,       /* How far outside the image a cubic's taps reach. */
    FETCH_SLACK = 16,
};

static size_t frame_bytes(Pixels source)
{
    size_t rows = source.height + 2 * MARGIN + MOST_TAPS;
    return rows * (source.width + 2 * MARGIN) * source.channels + FETCH_SLACK;
}

static bool only_scales(const Warp *how)
{
    return !how->perspective && how->filter == NEAREST && how->matrix[1] == 0 && how->matrix[3] == 0;
}

static bool is_near(const double *row, Pixels out)
{
    return fabs(row[0]) * (out.width + 1) + fabs(row[1]) * (out.height + 1) + fabs(row[2]) < FARTHEST;
}

LOOP double depth_at(const double *m, double column, double row)
{
    return m[6] * column + m[7] * row + 1;
}

bool can_warp(Pixels source, Pixels out, const Warp *how)
{
    const double *m = how->matrix;
    /* Together these rule out a coordinate that is not a number, for which Pillow's result is undefined. */
    for (int i = 0; i < 8; i++)
        if (!(fabs(m[i]) < 1e100))
            return false;
    if (depth_at(m, m[6] < 0 ? out.width - 0.5 : 0.5, m[7] < 0 ? out.height - 0.5 : 0.5) <= 0)
        return false;
    if (frame_bytes(source) > INT32_MAX)
        return false;
    if (how->filter != NEAREST)
        return how->filter == BILINEAR || how->filter == BICUBIC;
    return how->perspective || only_scales(how) || (is_near(m, out) && is_near(m + 3, out));
}

static bool scale(Isa isa, Pixels source, Pixels out, const Warp *how)
{
    const double *m = how->matrix;
    int32_t *columns = malloc(((size_t)out.width + out.height) * sizeof(int32_t));
    if (!columns)
        return false;
    int32_t *rows = columns + out.width;
    find_nearest(m[2], m[0], source.width, 0, out.width, columns);
    find_nearest(m[5], m[4], source.height, 0, out.height, rows);
    Picker picker;
    bool ready = picker_init(&picker, isa, columns, out.width, out.channels, source.width);
    for (int y = 0; ready && y < out.height; y++) {
        uint8_t *to = out.data + y * row_length(out);
        if (rows[y] < 0)
            fill_bytes(&how->fill, to, row_length(out));
        else
            pick_row(&picker, source.data + rows[y] * row_length(source), &how->fill, to);
    }
    picker_free(&picker);
    free(columns);
    return ready;
}

/* An affine transform in fixed point: where the first pixel falls, and the steps along a row and a column. */
typedef struct {
    int32_t x, y, x_across, y_across, x_down, y_down;
} Steps;

static int32_t fixed(double value)
{
    return (int32_t)floor(value * ONE + 0.5);
}

static Steps steps_of(const double *m)
{
    return (Steps){fixed(m[2] + m[0] * 0.5 + m[1] * 0.5), fixed(m[5] + m[3] * 0.5 + m[4] * 0.5),
                   fixed(m[0]), fixed(m[3]), fixed(m[1]), fixed(m[4])};
}

/* A shear along the rows only moves each of them. */
static void shift_rows(Pixels source, Pixels out, Steps steps, const Fill *fill)
{
    for (int y = 0; y < out.height; y++, steps.x += steps.x_down, steps.y += steps.y_down) {
        Pixels row = {out.data + y * row_length(out), 1, out.width, out.channels};
        place(source, row, -(steps.x >> FRACTION_BITS), -(steps.y >> FRACTION_BITS), fill);
    }
}

LOOP Frame make_frame(Pixels source, size_t channels, const Fill *fill, uint8_t *to)
{
    size_t length = row_length(source), pitch = length + 2 * MARGIN * channels;
    Frame frame = {to + MARGIN * (pitch + channels), (int32_t)pitch, 0, source.width, source.height};
    for (int y = -MARGIN; y < source.height + MARGIN; y++, to += pitch) {
        const uint8_t *row = source.data + min(max(y, 0), source.height - 1) * length;
        memcpy(to + MARGIN * channels, row, length);
        for (size_t x = 0; x < MARGIN; x++) {
            memcpy(to + x * channels, row, channels);
            memcpy(to + (MARGIN + x) * channels + length, row + length - channels, channels);
        }
    }
    fill_bytes(fill, to, MOST_TAPS * pitch + FETCH_SLACK);
    frame.fill = (int32_t)(to + pitch + channels - frame.origin);
    return frame;
}

/* The loops below run to a multiple of BATCH, past the end of the row. Unsigned numbers may wrap there. */
#define EACH_PIXEL for (int i = 0; i < (count + BATCH - 1) / BATCH * BATCH; i++)

LOOP void locate_fixed(Frame frame, uint32_t channels, Steps steps, uint32_t left, uint32_t row, int count,
                       Chunk *restrict chunk)
{
    uint32_t at_x = steps.x + left * steps.x_across + row * steps.x_down;
    uint32_t at_y = steps.y + left * steps.y_across + row * steps.y_down;
    EACH_PIXEL {
        uint32_t x = (int32_t)at_x >> FRACTION_BITS, y = (int32_t)at_y >> FRACTION_BITS;
        bool inside = (x < (uint32_t)frame.width) & (y < (uint32_t)frame.height);
        chunk->offsets[i] = inside ? (int32_t)(y * frame.pitch + x * channels) : frame.fill;
        at_x += steps.x_across, at_y += steps.y_across;
    }
}

LOOP uint64_t bits_of(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

LOOP double from_bits(uint64_t bits)
{
    double value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Returns the axes on which some place is between two pixels. On the others, one tap is the whole answer. */
LOOP int locate(Frame frame, int channels, const double *m, bool perspective, bool nearest, int left, int y,
                int count, Chunk *restrict chunk)
{
    const double row = y + 0.5, width = frame.width, height = frame.height, back = nearest ? 0.0 : 0.5;
    uint64_t any_right = 0, any_down = 0;
    EACH_PIXEL {
        double column = left + i + 0.5;
        double x = m[0] * column + m[1] * row + m[2], y = m[3] * column + m[4] * row + m[5];
        if (perspective)
            x /= depth_at(m, column, row), y /= depth_at(m, column, row);
        bool inside = (x >= 0.0) & (x < width) & (y >= 0.0) & (y < height);
        x = inside ? x - back : 0.0, y = inside ? y - back : 0.0;
        double whole_x = floor(x), whole_y = floor(y), offset = whole_y * frame.pitch + whole_x * channels;
        chunk->offsets[i] = (int32_t)(inside ? offset : frame.fill);
        if (!nearest) {
            any_right |= bits_of(chunk->right[i] = x - whole_x);
            any_down |= bits_of(chunk->down[i] = y - whole_y);
        }
    }
    return (any_right ? BETWEEN_COLUMNS : 0) | (any_down ? BETWEEN_ROWS : 0);
}

/* Copies `count` pixels that are each followed by a readable byte. */
#define STORE_PIXELS(from)                                                                                  \
    do {                                                                                                    \
        _Pragma("GCC unroll 8") for (int i = 0; i < count - 1; i++)                                         \
            memcpy(out + i * channels, (from), channels == 3 ? 4 : 1);                                      \
        int i = count - 1;                                                                                  \
        memcpy(out + i * channels, (from), channels);                                                       \
    } while (0)

LOOP int words_for(int across, size_t channels)
{
    return across * channels > sizeof(uint64_t) ? 2 : 1;
}

LOOP void fetch(Frame frame, size_t channels, int across, int down, int count, Chunk *restrict chunk)
{
    const uint8_t *first = frame.origin - (down == 4 ? frame.pitch : 0) - (across == 4 ? channels : 0);
    size_t words = words_for(across, channels);
    for (int start = 0; start < count; start += BATCH) {
#pragma GCC unroll 16
        for (size_t i = start; i < (size_t)start + BATCH; i++) {
            const uint8_t *from = first + chunk->offsets[i];
            for (ptrdiff_t y = 0; y < down; y++)
                memcpy(chunk->taps[y] + i * words, from + y * frame.pitch, words * sizeof(uint64_t));
        }
    }
}

/* A level plus `bias(channel)`, a power of two so large that the level can stay where it is in the word. That
 * needs no shift or conversion, and the bias cancels exactly in a difference of levels. */
LOOP double bias(size_t channel)
{
    return 0x1p52 / (1 << 8 * channel);
}

LOOP double biased_level(uint64_t pixel, size_t channel)
{
    return from_bits((pixel & 255ull << 8 * channel) | bits_of(bias(channel)));
}

/* Interpolates one channel along a row of taps. Sums of levels are exact, so their order is free. */
LOOP double along_row(const uint64_t *words, size_t channels, size_t channel, int taps, double t)
{
    double a = biased_level(words[0], channel), b = biased_level(words[0] >> 8 * channels, channel);
    if (taps < 4)
        return taps == 1 ? a - bias(channel) : (a - bias(channel)) + (b - a) * t;
    uint64_t third = channels == 3 ? words[0] >> 48 | words[1] << 16 : words[0] >> 16;
    uint64_t fourth = channels == 3 ? words[1] >> 8 : words[0] >> 24;
    double c = biased_level(third, channel), both = (a - b) + (c - biased_level(fourth, channel));
    return (b - bias(channel)) + t * ((c - a) + t * ((both + (a - b)) - t * both));
}

LOOP double along_column(const double *v, int taps, double t)
{
    if (taps < 4)
        return taps == 1 ? v[0] : v[0] + (v[1] - v[0]) * t;
    double fall = v[0] - v[1];
    return v[1] + t * ((v[2] - v[0]) + t * ((2 * fall + v[2] - v[3]) + t * (v[3] - (fall + v[2]))));
}

LOOP void interpolate(Frame frame, size_t channels, int across, int down, int count, Chunk *restrict chunk)
{
    fetch(frame, channels, across, down, count, chunk);
    EACH_PIXEL {
        uint32_t colour = 0;
#pragma GCC unroll 3
        for (size_t c = 0; c < channels; c++) {
            double rows[MOST_TAPS];
#pragma GCC unroll 4
            for (int y = 0; y < down; y++)
                rows[y] = along_row(chunk->taps[y] + i * words_for(across, channels), channels, c, across,
                                    chunk->right[i]);
            int32_t level = (int32_t)along_column(rows, down, chunk->down[i]);
            colour |= (uint32_t)(across == 4 || down == 4 ? min(max(level, 0), 255) : level) << 8 * c;
        }
        chunk->colours[i] = colour;
    }
}

LOOP void interpolate_between(int axes, Frame frame, size_t channels, int taps, int count, Chunk *chunk)
{
    if (axes == BETWEEN_COLUMNS)
        interpolate(frame, channels, taps, 1, count, chunk);
    else if (axes == BETWEEN_ROWS)
        interpolate(frame, channels, 1, taps, count, chunk);
    else
        interpolate(frame, channels, taps, taps, count, chunk);
}

#ifdef HAVE_AVX2_PATH
/* Estimates RGB pixels, and interpolates exactly only those that are in doubt. */
LOOP void estimate_between(int axes, Frame frame, int taps, int count, Chunk *chunk, uint8_t *out)
{
    uint8_t doubtful[CHUNK];
    int found = avx2_estimate(&frame, axes, taps, count, chunk, out, doubtful);
    if (!found)
        return;
    for (int i = 0; i < found; i++) {
        chunk->offsets[i] = chunk->offsets[doubtful[i]];
        chunk->right[i] = chunk->right[doubtful[i]];
        chunk->down[i] = chunk->down[doubtful[i]];
    }
    interpolate_between(axes, frame, 3, taps, found, chunk);
    for (int i = 0; i < found; i++)
        memcpy(out + doubtful[i] * 3, chunk->colours + i, 3);
}

LOOP bool falls_inside(Frame frame, const double *m, int column, int row)
{
    double x = m[0] * (column + 0.5) + m[1] * (row + 0.5) + m[2];
    double y = m[3] * (column + 0.5) + m[4] * (row + 0.5) + m[5];
    return x >= 0.0 && x < frame.width && y >= 0.0 && y < frame.height;
}

__attribute__((target("avx2,fma"))) static void warp_rgb_avx2(Frame frame, const Warp *how, int left, int y,
                                                              int count, uint8_t *restrict out)
{
    const size_t channels = 3;
    Chunk chunk;
    int axes;
    if (how->perspective) {
        axes = locate(frame, 3, how->matrix, true, false, left, y, count, &chunk);
    } else {
        /* Neither coordinate turns back along a row, so the pixels that fall inside are one run. */
        for (; count && !falls_inside(frame, how->matrix, left, y); left++, count--, out += 3)
            memcpy(out, how->fill.pattern, 3);
        for (; count && !falls_inside(frame, how->matrix, left + count - 1, y); count--)
            memcpy(out + (count - 1) * 3, how->fill.pattern, 3);
        if (!count)
            return;
        axes = avx2_locate(&frame, how->matrix, left, y, count, &chunk);
    }
    if (!axes)
        STORE_PIXELS(frame.origin + chunk.offsets[i]);
    else if (how->filter == BILINEAR)
        estimate_between(axes, frame, 2, count, &chunk, out);
    else
        estimate_between(axes, frame, 4, count, &chunk, out);
}
#endif

LOOP void warp_chunk(Frame frame, size_t channels, const Warp *how, Steps steps, bool avx2, int left, int y,
                     int count, uint8_t *restrict out)
{
#ifdef HAVE_AVX2_PATH
    if (avx2 && channels == 3 && how->filter != NEAREST) {
        warp_rgb_avx2(frame, how, left, y, count, out);
        return;
    }
#endif
    Chunk chunk;
    const double *m = how->matrix;
    int axes = 0;
    if (how->filter != NEAREST)
        axes = how->perspective ? locate(frame, channels, m, true, false, left, y, count, &chunk)
                                : locate(frame, channels, m, false, false, left, y, count, &chunk);
    else if (how->perspective)
        locate(frame, channels, m, true, true, left, y, count, &chunk);
    else
        locate_fixed(frame, channels, steps, left, y, count, &chunk);
    if (!axes) {
        STORE_PIXELS(frame.origin + chunk.offsets[i]);
        return;
    }
    if (how->filter == BILINEAR)
        interpolate_between(axes, frame, channels, 2, count, &chunk);
    else
        interpolate_between(axes, frame, channels, 4, count, &chunk);
    STORE_PIXELS(chunk.colours + i);
}

LOOP void warp_channels(Pixels source, Pixels out, size_t channels, const Warp *how, Steps steps, bool avx2,
                        void *scratch)
{
    const Warp own = *how; /* Or it would be read again after each byte that is written. */
    Frame frame = make_frame(source, channels, &how->fill, scratch);
    for (int y = 0; y < out.height; y++)
        for (int left = 0; left < out.width; left += CHUNK)
            warp_chunk(frame, channels, &own, steps, avx2, left, y, min(CHUNK, out.width - left),
                       out.data + y * row_length(out) + left * channels);
}

LOOP bool warp_framed_loop(Pixels source, Pixels out, const Warp *how, Steps steps, bool avx2)
{
    uint8_t *scratch = malloc(frame_bytes(source));
    if (!scratch)
        return false;
    if (source.channels == 3)
        warp_channels(source, out, 3, how, steps, avx2, scratch);
    else
        warp_channels(source, out, 1, how, steps, avx2, scratch);
    free(scratch);
    return true;
}

BUILD_FOR_EACH_ISA(warp_framed, (Pixels source, Pixels out, const Warp *how, Steps steps, bool avx2),
                   (source, out, how, steps, avx2))

bool warp(Isa isa, Pixels source, Pixels out, const Warp *how)
{
    if (only_scales(how))
        return scale(isa, source, out, how);
    Steps steps = how->filter == NEAREST && !how->perspective ? steps_of(how->matrix) : (Steps){0};
    if (steps.x_across != ONE || steps.y_across != 0)
        return warp_framed(isa, source, out, how, steps, isa == ISA_AVX2);
    shift_rows(source, out, steps, &how->fill);
    return true;
}
