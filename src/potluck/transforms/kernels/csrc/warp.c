/* Pillow's affine transform onto an image of the same size: shears, shifts and rotations.
 *
 * Pillow finds nearest neighbours in 16.16 fixed point and interpolates in double precision. Every expression
 * here has to round as its counterpart does. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "edits.h"

enum {
    FRACTION_BITS = 16,
    FARTHEST = 32000, /* A coordinate that leaves room in the other 16 bits for one more step. */
    MARGIN = 2,       /* How far outside the image a cubic's taps reach. */
};

/* One pixel's channels and a spare lane. */
typedef double Colour __attribute__((vector_size(32)));
typedef int32_t Whole __attribute__((vector_size(16)));

static bool is_near(const double *row, int height, int width)
{
    return fabs(row[0]) * (width + 1) + fabs(row[1]) * (height + 1) + fabs(row[2]) < FARTHEST;
}

static bool moves_whole_pixels(double scale, double shift)
{
    return fabs(scale) == 1.0 && shift == floor(shift);
}

bool can_warp(int height, int width, const Warp *how)
{
    const double *m = how->matrix;
    if (!is_near(m, height, width) || !is_near(m + 3, height, width))
        return false;
    if (how->filter != NEAREST)
        return how->filter == BILINEAR || how->filter == BICUBIC;
    /* Pillow has other arithmetic for a matrix that only scales and shifts. */
    return m[1] != 0 || m[3] != 0 || (moves_whole_pixels(m[0], m[2]) && moves_whole_pixels(m[4], m[5]));
}

static inline int32_t fixed(double value)
{
    return (int32_t)floor(value * (1 << FRACTION_BITS) + 0.5);
}

LOOP void pick_nearest(const uint8_t *source, Pixels image, size_t channels, const Warp *how)
{
    const double *m = how->matrix;
    int32_t across = fixed(m[0]), down = fixed(m[3]);
    int32_t row_x = fixed(m[2] + m[0] * 0.5 + m[1] * 0.5), row_y = fixed(m[5] + m[3] * 0.5 + m[4] * 0.5);
    uint8_t *out = image.data;
    for (int row = 0; row < image.height; row++, row_x += fixed(m[1]), row_y += fixed(m[4])) {
        int32_t at_x = row_x, at_y = row_y;
        for (int column = 0; column < image.width; column++, at_x += across, at_y += down, out += channels) {
            uint32_t x = (uint32_t)(at_x >> FRACTION_BITS), y = (uint32_t)(at_y >> FRACTION_BITS);
            bool inside = x < (uint32_t)image.width && y < (uint32_t)image.height;
            memcpy(out, inside ? source + ((size_t)y * image.width + x) * channels : how->fill, channels);
        }
    }
}

static inline int clamp(int value, int size)
{
    return value < 0 ? 0 : value < size ? value : size - 1;
}

/* Copies the image into the middle of a larger one, with its outermost pixels repeated around it. */
static void frame(Pixels image, uint8_t *framed)
{
    size_t channels = (size_t)image.channels, length = row_length(image);
    for (int y = -MARGIN; y < image.height + MARGIN; y++, framed += length + 2 * MARGIN * channels) {
        const uint8_t *row = image.data + clamp(y, image.height) * length;
        memcpy(framed + MARGIN * channels, row, length);
        for (size_t x = 0; x < MARGIN; x++) {
            memcpy(framed + x * channels, row, channels);
            memcpy(framed + (MARGIN + x) * channels + length, row + length - channels, channels);
        }
    }
}

/* These are macros because a function that returns a wide vector has another ABI in each build. */
#define COLOUR_AT(from) __builtin_convertvector(((Whole){(from)[0], (from)[1], (from)[2], (from)[3]}), Colour)
#define LINEAR(v, t) ((v)[0] + ((v)[1] - (v)[0]) * (t))
#define CUBIC(v, t)                                                                                         \
    ((v)[1] + (t) * (((v)[2] - (v)[0]) + (t) * ((2 * ((v)[0] - (v)[1]) + (v)[2] - (v)[3]) +                 \
                                                (t) * ((v)[1] - (v)[0] - (v)[2] + (v)[3]))))

/* `from` is the first of `taps` by `taps` pixels. */
LOOP void interpolate(const uint8_t *from, size_t pitch, size_t channels, int taps, double right, double down,
                      uint8_t *out)
{
    Colour rows[4], row[4];
    for (int y = 0; y < taps; y++) {
        for (int x = 0; x < taps; x++)
            row[x] = COLOUR_AT(from + y * pitch + x * channels);
        rows[y] = taps == 2 ? LINEAR(row, right) : CUBIC(row, right);
    }
    Whole levels = __builtin_convertvector(taps == 2 ? LINEAR(rows, down) : CUBIC(rows, down), Whole);
    if (taps == 4)
        levels = (levels & (levels > 0)) | (levels > 255);
    for (size_t c = 0; c < channels; c++)
        out[c] = (uint8_t)levels[c];
}

LOOP void resample(const uint8_t *framed, Pixels image, size_t channels, int taps, const Warp *how)
{
    const Warp own = *how; /* Or it would be read again after each byte that is written. */
    const double *m = own.matrix, width = image.width, height = image.height;
    size_t pitch = (image.width + 2 * MARGIN) * channels;
    const uint8_t *origin = framed + (MARGIN + 1 - taps / 2) * (pitch + channels);
    uint8_t *out = image.data;
    for (double row = 0.5; row < height; row++) {
        for (double column = 0.5; column < width; column++, out += channels) {
            double x = m[0] * column + m[1] * row + m[2], y = m[3] * column + m[4] * row + m[5];
            if (x < 0.0 || x >= width || y < 0.0 || y >= height) {
                memcpy(out, own.fill, channels);
                continue;
            }
            x -= 0.5, y -= 0.5;
            double left = floor(x), top = floor(y);
            const uint8_t *from = origin + ((ptrdiff_t)top * (ptrdiff_t)pitch + (ptrdiff_t)left * (ptrdiff_t)channels);
            interpolate(from, pitch, channels, taps, x - left, y - top, out);
        }
    }
}

LOOP void warp_channels(uint8_t *scratch, Pixels image, size_t channels, const Warp *how)
{
    if (how->filter == NEAREST) {
        pick_nearest(memcpy(scratch, image.data, pixel_count(image) * channels), image, channels, how);
        return;
    }
    frame(image, scratch);
    if (how->filter == BILINEAR)
        resample(scratch, image, channels, 2, how);
    else
        resample(scratch, image, channels, 4, how);
}

LOOP bool warp_loop(Pixels image, const Warp *how)
{
    size_t bytes = (size_t)(image.height + 2 * MARGIN) * (image.width + 2 * MARGIN) * image.channels;
    uint8_t *scratch = malloc(bytes + sizeof(int32_t));
    if (!scratch)
        return false;
    memset(scratch + bytes, 0, sizeof(int32_t)); /* The last pixel's spare lanes. */
    if (image.channels == 3)
        warp_channels(scratch, image, 3, how);
    else
        warp_channels(scratch, image, 1, how);
    free(scratch);
    return true;
}

BUILD_FOR_EACH_ISA(warp, (Pixels image, const Warp *how), (image, how))
