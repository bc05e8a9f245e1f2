/* Brightness, contrast, saturation and sharpness: Pillow's blend of an image with a duller one. */
#include <stdlib.h>
#include <string.h>

#include "edits.h"

enum { CHUNK = 1024 }; /* Pixels. */

/* In single precision, rounding the product and the sum apart, and truncating. */
LOOP void mix(uint8_t *restrict levels, const uint8_t *restrict dull, size_t count, float factor)
{
    for (size_t i = 0; i < count; i++) {
        int level = (int)((float)dull[i] + factor * (float)(levels[i] - dull[i]));
        levels[i] = (uint8_t)(level < 0 ? 0 : level > 255 ? 255 : level);
    }
}

LOOP uint8_t mean_grey(const uint8_t *pixels, size_t count, int channels)
{
    uint64_t total = 0;
    for (size_t start = 0; start < count; start += CHUNK) {
        size_t end = count - start < CHUNK ? count : start + CHUNK;
        uint32_t sum = 0;
        if (channels == 3)
            for (size_t i = start; i < end; i++)
                sum += luma(pixels + 3 * i);
        else
            for (size_t i = start; i < end; i++)
                sum += pixels[i];
        total += sum;
    }
    return (uint8_t)((double)total / (double)count + 0.5);
}

LOOP bool blend_loop(uint8_t *pixels, size_t count, int channels, int towards, float factor)
{
    if (!count || (towards == TOWARDS_OWN_GREY && channels == 1))
        return true;
    uint8_t dull[3 * CHUNK];
    memset(dull, towards == TOWARDS_MEAN_GREY ? mean_grey(pixels, count, channels) : 0, sizeof dull);
    for (size_t start = 0; start < count; start += CHUNK) {
        size_t length = count - start < CHUNK ? count - start : CHUNK;
        uint8_t *chunk = pixels + start * (size_t)channels;
        if (towards == TOWARDS_OWN_GREY)
            for (size_t i = 0; i < length; i++)
                dull[3 * i] = dull[3 * i + 1] = dull[3 * i + 2] = luma(chunk + 3 * i);
        mix(chunk, dull, length * (size_t)channels, factor);
    }
    return true;
}

BUILD_FOR_EACH_ISA(blend, (uint8_t *pixels, size_t count, int channels, int towards, float factor),
                   (pixels, count, channels, towards, factor))

/* The mean of nine neighbours, the middle one counted five times. Thirteenths never round from a tie, so
 * integers give what Pillow's floats do. */
LOOP void smooth(const uint8_t *above, const uint8_t *row, const uint8_t *below, size_t length, size_t step,
                 uint8_t *restrict out)
{
    for (size_t i = 0; i < length; i++) {
        uint16_t sum = above[i] + above[i + step] + above[i + 2 * step] + row[i] + 5 * row[i + step] +
                       row[i + 2 * step] + below[i] + below[i + step] + below[i + 2 * step];
        out[i] = (uint8_t)((uint16_t)(sum + 6) / 13);
    }
}

/* The outermost pixels stay as they are. */
LOOP bool sharpen_loop(Pixels image, float factor)
{
    if (image.height < 3 || image.width < 3)
        return true;
    size_t pitch = row_length(image), step = (size_t)image.channels, inner = pitch - 2 * step;
    uint8_t *dull = malloc(2 * inner);
    if (!dull)
        return false;
    /* A row is changed only once the row below it has been smoothed. */
    for (int y = 1; y < image.height; y++) {
        uint8_t *row = image.data + y * pitch;
        if (y < image.height - 1)
            smooth(row - pitch, row, row + pitch, inner, step, dull + y % 2 * inner);
        if (y > 1)
            mix(row - pitch + step, dull + (y - 1) % 2 * inner, inner, factor);
    }
    free(dull);
    return true;
}

BUILD_FOR_EACH_ISA(sharpen, (Pixels image, float factor), (image, factor))
