/* The row operations in plain C, for any CPU. Other paths also use them for rows too short for a vector. */
#include <string.h>

#include "kernel.h"

/* Called with constant channel and tap counts, these compile to a loop for each. */
#define SPECIALISED static inline __attribute__((always_inline))

enum { CHUNK = 256 };

static inline uint8_t to_level(int32_t sum)
{
    /* Narrowing first lets compilers clamp with 16-bit vector instructions. */
    int16_t level = (int16_t)(sum >> WEIGHT_BITS);
    level = level < 0 ? 0 : level;
    return (uint8_t)(level > 255 ? 255 : level);
}

SPECIALISED void resize_rows(const Weights *weights, int channels, int taps, const uint8_t *const in[2],
                             uint8_t *const out[2])
{
    const uint8_t *in0 = in[0], *in1 = in[1];
    uint8_t *restrict out0 = out[0], *restrict out1 = out[1];
    const int32_t *weight = weights->whole, *first = weights->first;
    int outputs = weights->outputs, stride = weights->stride;
    for (int x = 0; x < outputs; x++, weight += stride) {
        const uint8_t *from0 = in0 + first[x] * channels, *from1 = in1 + first[x] * channels;
        int32_t sum0[3] = {ROUNDING, ROUNDING, ROUNDING}, sum1[3] = {ROUNDING, ROUNDING, ROUNDING};
        for (int tap = 0; tap < taps; tap++, from0 += channels, from1 += channels) {
            for (int c = 0; c < channels; c++) {
                sum0[c] += from0[c] * weight[tap];
                sum1[c] += from1[c] * weight[tap];
            }
        }
        for (int c = 0; c < channels; c++) {
            *out0++ = to_level(sum0[c]);
            *out1++ = to_level(sum1[c]);
        }
    }
}

SPECIALISED void resize_by_taps(const Weights *weights, int channels, const uint8_t *const in[2],
                                uint8_t *const out[2])
{
    switch (weights->max_taps) {
    case 2: resize_rows(weights, channels, 2, in, out); break;
    case 3: resize_rows(weights, channels, 3, in, out); break;
    case 4: resize_rows(weights, channels, 4, in, out); break;
    default: resize_rows(weights, channels, weights->max_taps, in, out);
    }
}

static void horizontal(const Weights *weights, int channels, const uint8_t *const in[2],
                       uint8_t *const out[2])
{
    if (channels == 3)
        resize_by_taps(weights, 3, in, out);
    else
        resize_by_taps(weights, 1, in, out);
}

static void vertical(const Weights *weights, int index, const uint8_t *const *rows, int length, uint8_t *out)
{
    const int32_t *weight = weights->whole + (size_t)index * weights->stride;
    int32_t sums[CHUNK];
    for (int start = 0; start < length; start += CHUNK) {
        int count = length - start < CHUNK ? length - start : CHUNK;
        for (int i = 0; i < count; i++)
            sums[i] = ROUNDING;
        for (int tap = 0; tap < weights->taps[index]; tap++) {
            const uint8_t *from = rows[tap] + start;
            for (int i = 0; i < count; i++)
                sums[i] += from[i] * weight[tap];
        }
        for (int i = 0; i < count; i++)
            out[start + i] = to_level(sums[i]);
    }
}

SPECIALISED void mirror_pixels(const uint8_t *restrict in, size_t width, size_t channels,
                               uint8_t *restrict out)
{
    for (size_t x = 0; x < width; x++)
        memcpy(out + x * channels, in + (width - 1 - x) * channels, channels);
}

static void mirror(const uint8_t *in, int width, int channels, uint8_t *out)
{
    if (channels == 3)
        mirror_pixels(in, width, 3, out);
    else
        mirror_pixels(in, width, 1, out);
}

SPECIALISED void write_floats(const uint8_t *in, const OutRow *row, size_t channels, size_t step,
                              size_t plane)
{
    float *restrict out = row->start;
    const float *table = row->table;
    for (size_t x = 0, width = row->width; x < width; x++)
        for (size_t c = 0; c < channels; c++)
            out[c * plane + x * step] = table[c * LEVELS + in[x * channels + c]];
}

static void write_planar_bytes(const uint8_t *restrict in, const OutRow *row)
{
    uint8_t *restrict out = row->start;
    for (size_t x = 0, width = row->width, plane = row->plane; x < width; x++)
        for (size_t c = 0; c < 3; c++)
            out[c * plane + x] = in[x * 3 + c];
}

static void write_row(const uint8_t *in, const OutRow *out)
{
    if (!out->table && !out->plane)
        memmove(out->start, in, (size_t)out->width * out->channels);
    else if (!out->table)
        write_planar_bytes(in, out);
    else if (out->plane)
        write_floats(in, out, 3, 1, out->plane);
    else if (out->channels == 3)
        write_floats(in, out, 3, 3, 1);
    else
        write_floats(in, out, 1, 1, 0);
}

static bool supported(void)
{
    return true;
}

const Path portable_path = {
    "portable", ISA_PORTABLE, supported, horizontal, vertical, mirror, write_row, NULL, NULL, NULL,
};
