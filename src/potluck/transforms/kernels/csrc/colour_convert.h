/* Conversions between grey, RGB and RGBA, and tables of levels. Part of colour_kernels.h. */
#ifndef POTLUCK_COLOUR_CONVERT_H
#define POTLUCK_COLOUR_CONVERT_H

/* `luma` times 256, with the high and the low byte of each weight taken apart to stay inside 16 bits. */
OPERATION Words scaled_luma(Words red, Words green, Words blue)
{
    Words from_red = red - green, from_blue = blue - green, base = green << 8;
    Words low = 139 * from_red + 47 * from_blue + base;
    return 76 * from_red + 29 * from_blue + base - green + (low >> 8) + 128;
}

OPERATION Bytes grey_of(Rgb rgb)
{
    Wide red = widen(rgb.red), green = widen(rgb.green), blue = widen(rgb.blue);
    Words even = scaled_luma(red.even, green.even, blue.even), odd = scaled_luma(red.odd, green.odd, blue.odd);
    return (Bytes)(even >> 8 | (odd & 0xff00));
}

OPERATION void store_grey(uint8_t *to, Bytes grey)
{
    store_rgb(to, (Rgb){grey, grey, grey});
}

KERNEL void make_grey(Pixels image)
{
    if (image.channels == 3)
        FOR_EACH_RGB(image, store_grey(to, grey_of(load_rgb(from))));
}

KERNEL void rgb_to_grey(const uint8_t *in, size_t count, uint8_t *out)
{
    FOR_EACH_VECTOR(in, 3, out, 1, count, store(to, grey_of(load_rgb(from))));
}

KERNEL void grey_to_rgb(const uint8_t *in, size_t count, uint8_t *out)
{
    FOR_EACH_VECTOR(in, 1, out, 3, count, store_grey(to, load(from)));
}

KERNEL void grey_to_rgba(const uint8_t *restrict in, size_t count, uint8_t *restrict out)
{
    for (size_t i = 0; i < count; i++)
        out[4 * i] = out[4 * i + 1] = out[4 * i + 2] = in[i], out[4 * i + 3] = 255;
}

KERNEL void rgb_to_rgba(const uint8_t *restrict in, size_t count, uint8_t *restrict out)
{
    for (size_t i = 0; i < count; i++, in += 3, out += 4)
        out[0] = in[0], out[1] = in[1], out[2] = in[2], out[3] = 255;
}

KERNEL void rgba_to_rgb(const uint8_t *restrict in, size_t count, uint8_t *restrict out)
{
    for (size_t i = 0; i < count; i++, in += 4, out += 3)
        out[0] = in[0], out[1] = in[1], out[2] = in[2];
}

KERNEL void rgba_to_grey(const uint8_t *restrict in, size_t count, uint8_t *restrict out)
{
    for (size_t i = 0; i < count; i++)
        out[i] = luma(in + 4 * i);
}

OPERATION Rgb look_up_rgb(const Table tables[3], Rgb rgb)
{
    return (Rgb){look_up(tables, rgb.red), look_up(tables + 1, rgb.green), look_up(tables + 2, rgb.blue)};
}

KERNEL void point(Pixels image, const uint8_t *levels)
{
    Table tables[3];
    make_table(tables, levels);
    if (image.channels == 1 || memcmp(levels, levels + LEVELS, 2 * LEVELS) == 0) {
        FOR_EACH_SAMPLE(image, store(to, look_up(tables, load(from))));
        return;
    }
    make_table(tables + 1, levels + LEVELS);
    make_table(tables + 2, levels + 2 * LEVELS);
    FOR_EACH_RGB(image, store_rgb(to, look_up_rgb(tables, load_rgb(from))));
}

#endif
