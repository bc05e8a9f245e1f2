/* Pillow's blend of an image with another, a colour or its own grey. Part of colour_kernels.h. */
#ifndef POTLUCK_COLOUR_BLEND_H
#define POTLUCK_COLOUR_BLEND_H

#include "colour_convert.h"

/* In single precision, rounding the product and the sum apart, and truncating. */
OPERATION Bytes mix(Bytes levels, Bytes other, float factor)
{
    Floats mixed[4];
    for (int quarter = 0; quarter < 4; quarter++) {
        Floats start = to_floats(other, quarter);
        mixed[quarter] = start + factor * (to_floats(levels, quarter) - start);
    }
    return to_bytes(mixed);
}

OPERATION Rgb mix_rgb(Rgb rgb, Rgb other, float factor)
{
    return (Rgb){mix(rgb.red, other.red, factor), mix(rgb.green, other.green, factor),
                 mix(rgb.blue, other.blue, factor)};
}

KERNEL void blend(Pixels image, const uint8_t *other, float factor)
{
    size_t count = sample_count(image), whole = count - count % VECTOR;
    uint8_t last[VECTOR] = {0};
    memcpy(last, other + whole, count - whole);
    FOR_EACH_SAMPLE(image,
                    store(to, mix(load(from), load(left < VECTOR ? last : other + count - left), factor)));
}

KERNEL void fade(Pixels image, const uint8_t *colour, float factor)
{
    if (FAST_LOOK_UP) {
        uint8_t tables[3 * LEVELS];
        for (int i = 0; i < 3 * LEVELS; i++)
            tables[i] = (uint8_t)i;
        for (int i = 0; i < image.channels * LEVELS; i += VECTOR)
            store(tables + i, mix(load(tables + i), all_bytes(colour[i / LEVELS]), factor));
        point(image, tables);
    } else if (image.channels == 1 || (colour[0] == colour[1] && colour[1] == colour[2])) {
        Bytes grey = all_bytes(colour[0]);
        FOR_EACH_SAMPLE(image, store(to, mix(load(from), grey, factor)));
    } else {
        Rgb plain = {all_bytes(colour[0]), all_bytes(colour[1]), all_bytes(colour[2])};
        FOR_EACH_RGB(image, store_rgb(to, mix_rgb(load_rgb(from), plain, factor)));
    }
}

KERNEL uint8_t mean_grey(Pixels image)
{
    enum { MOST_VECTORS = 128 }; /* Before a sum could leave 16 bits. */
    size_t count = pixel_count(image), done = 0;
    uint64_t total = 0;
    while (count - done >= VECTOR) {
        Words sums = {0};
        for (int i = 0; i < MOST_VECTORS && count - done >= VECTOR; i++, done += VECTOR) {
            Wide grey = widen(image.channels == 3 ? grey_of(load_rgb(image.data + 3 * done))
                                                  : load(image.data + done));
            sums += grey.even + grey.odd;
        }
        for (int i = 0; i < VECTOR / 2; i++)
            total += sums[i];
    }
    for (; done < count; done++)
        total += image.channels == 3 ? luma(image.data + 3 * done) : image.data[done];
    return (uint8_t)((double)total / (double)count + 0.5);
}

OPERATION Rgb saturate(Rgb rgb, float factor)
{
    Bytes grey = grey_of(rgb);
    return mix_rgb(rgb, (Rgb){grey, grey, grey}, factor);
}

KERNEL void enhance(Pixels image, int towards, float factor)
{
    if (towards != TOWARDS_OWN_GREY) {
        uint8_t level = towards == TOWARDS_MEAN_GREY ? mean_grey(image) : 0;
        fade(image, (uint8_t[]){level, level, level}, factor);
    } else if (image.channels == 3) {
        FOR_EACH_RGB(image, store_rgb(to, saturate(load_rgb(from), factor)));
    }
}

#endif
