/* Filters of three by three pixels, which leave the outermost pixels as they are. Part of colour_kernels.h.
 *
 * They run over a copy of the image as if it were one long row, and then put the first and last column back. */
#ifndef POTLUCK_COLOUR_FILTER_H
#define POTLUCK_COLOUR_FILTER_H

#include <stdlib.h>

#include "colour_blend.h"

/* The blend with the mean of nine neighbours, the middle one counted five times. Thirteenths never round from
 * a tie, so integers give what Pillow's floats do. */
OPERATION Bytes sharpened(const uint8_t *middle, ptrdiff_t pitch, ptrdiff_t step, float factor)
{
    /* `both` adds up pairs of bytes as words. Less the odd bytes' share, that is the sum of the even ones. */
    Words both = (Words)load(middle) << 2, odd = (Words)load(middle) >> 8 << 2;
    for (int y = -1; y <= 1; y++) {
        for (int x = -1; x <= 1; x++) {
            Words pairs = (Words)load(middle + y * pitch + x * step);
            both += pairs, odd += pairs >> 8;
        }
    }
    Words even = both - (odd << 8), thirteenth = all_words(65536 / 13 + 1);
    Bytes smooth = narrow(high_product(even + 6, thirteenth), high_product(odd + 6, thirteenth));
    return mix(load(middle), smooth, factor);
}

/* In single precision, adding in Pillow's order. */
OPERATION Bytes filtered(const uint8_t *middle, ptrdiff_t pitch, ptrdiff_t step, const Filter3x3 *filter)
{
    Floats sums[4];
    for (int quarter = 0; quarter < 4; quarter++)
        sums[quarter] = (Floats){0} + (filter->offset + 0.5f);
    for (int y = 0; y < 3; y++) {
        const uint8_t *row = middle + (1 - y) * pitch;
        const float *weights = filter->weights + 3 * y;
        Bytes left = load(row - step), centre = load(row), right = load(row + step);
        for (int quarter = 0; quarter < 4; quarter++)
            sums[quarter] += to_floats(left, quarter) * weights[0] + to_floats(centre, quarter) * weights[1] +
                             to_floats(right, quarter) * weights[2];
    }
    return to_bytes(sums);
}

/* Applies `filter`, or sharpens by `factor` if that is NULL. */
OPERATION bool filter_inside(Pixels image, const Filter3x3 *filter, float factor)
{
    if (image.height < 3 || image.width < 3)
        return true;
    size_t size = sample_count(image), pitch = row_length(image), step = (size_t)image.channels;
    uint8_t *copy = malloc(size + VECTOR);
    if (!copy)
        return false;
    memcpy(copy, image.data, size);
    memset(copy + size, 0, VECTOR);
    uint8_t *first = image.data + pitch + step;
    const uint8_t *end = copy + size - pitch - step;
    FOR_EACH_VECTOR(first, 1, first, 1, size - 2 * (pitch + step),
                    store(to, filter ? filtered(end - left, pitch, step, filter)
                                     : sharpened(end - left, pitch, step, factor)));
    for (size_t row = 2 * pitch; row < size - pitch; row += pitch) {
        if (step == 3)
            memcpy(image.data + row - 3, copy + row - 3, 6);
        else
            memcpy(image.data + row - 1, copy + row - 1, 2);
    }
    free(copy);
    return true;
}

KERNEL bool sharpen(Pixels image, float factor)
{
    return filter_inside(image, NULL, factor);
}

KERNEL bool filter_3x3(Pixels image, const Filter3x3 *filter)
{
    Filter3x3 local = *filter; /* Which no store to the pixels can change, so it stays in registers. */
    return filter_inside(image, &local, 0);
}

#endif
