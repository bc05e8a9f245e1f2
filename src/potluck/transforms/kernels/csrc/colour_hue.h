/* Pillow's conversions between RGB and 8-bit HSV, in 16-bit integers. Part of colour_kernels.h.
 *
 * Pillow computes in floating point, but gets the exact quotients, rounded down on the way to HSV and to the
 * nearest on the way back. The exception is a colour whose hue is a whole number. Tests try every colour.
 *
 * The circle of hues has three parts of 85, from red to green, from green to blue and from blue to red. In each,
 * one channel is the lowest, the channel `ahead` rises to the highest, and then the channel `behind` falls. */
#ifndef POTLUCK_COLOUR_HUE_H
#define POTLUCK_COLOUR_HUE_H

/* Bit n is set if Pillow's rounding errors turn a hue of exactly n into n - 1. That depends on nothing else,
 * because its first step is a division, whose result is the same for all equal fractions. */
static const uint8_t HUE_FALLS_SHORT[32] = {
    0xfe, 0xff, 0xff, 0xff, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x00, 0x11, 0x11, 0x01, 0x00, 0x00,
    0xaa, 0xaa, 0x2a, 0x22, 0x22, 0x22, 0x23, 0x23, 0x22, 0x22, 0x02, 0x00, 0x00, 0x00, 0x00, 0x00,
};

typedef struct {
    Bytes hue, saturation, value;
} Hsv;

/* 1 if `guess`, which is the quotient or one less, leaves a remainder of at least `divisor + margin`. */
OPERATION Words correction(Words dividend, Words divisor, Words guess, Words margin)
{
    return (guess * divisor + divisor + margin + ~dividend) >> 15;
}

OPERATION Words saturation_of(Words range, Words high, Words reciprocal)
{
    Words dividend = (range << 8) - range, guess = high_product(dividend, reciprocal);
    return guess + correction(dividend, high, guess, all_words(0));
}

/* `start + 85 * (fallen + risen) / (2 * range)`. For a whole quotient other than 0 the guess is one less. */
OPERATION Bytes hue_of(Bytes start, Wide fallen, Wide risen, Bytes range)
{
    Wide divisor = widen(range), reciprocal = reciprocals(range);
    Wide dividend = {85 * (fallen.even + risen.even), 85 * (fallen.odd + risen.odd)};
    Wide guess = {high_product(dividend.even, reciprocal.even) >> 1,
                  high_product(dividend.odd, reciprocal.odd) >> 1};
    Bytes hue = start + narrow(guess.even, guess.odd);
    Wide margin = widen(bit_at(HUE_FALLS_SHORT, hue + 1));
    return hue + narrow(correction(dividend.even, 2 * divisor.even, guess.even, margin.even),
                        correction(dividend.odd, 2 * divisor.odd, guess.odd, margin.odd));
}

OPERATION Hsv to_hsv(Rgb rgb)
{
    Bytes high = larger(rgb.red, larger(rgb.green, rgb.blue)), one = all_bytes(1);
    Bytes low = smaller(rgb.red, smaller(rgb.green, rgb.blue));
    Mask first = equal(rgb.blue, low), second = equal(rgb.red, low);
    Bytes behind = choose(first, rgb.red, choose(second, rgb.green, rgb.blue));
    Bytes ahead = choose(first, rgb.green, choose(second, rgb.blue, rgb.red));
    Bytes start = choose(first, all_bytes(0), choose(second, all_bytes(85), all_bytes(170)));
    Wide range = widen(high - low), divisor = widen(larger(high, one));
    Wide reciprocal = reciprocals(larger(high, one));
    return (Hsv){hue_of(start, widen(high - behind), widen(ahead - low), larger(high - low, one)),
                 narrow(saturation_of(range.even, divisor.even, reciprocal.even),
                        saturation_of(range.odd, divisor.odd, reciprocal.odd)),
                 high};
}

/* Rounds down. `n` is below 65535. */
OPERATION Words over_255(Words n)
{
    return high_product(n + 1, all_words(257));
}

/* `depth * share / 255 / 255`, rounded, where `range` is `depth / 255`, rounded. */
OPERATION Words drop_of(Words depth, Words range, Words share)
{
    Words rest = depth + range - (range << 8);
    return over_255(range * share + over_255(rest * share + 255 * 255 / 2));
}

OPERATION Rgb to_rgb(Hsv hsv)
{
    Mask second = at_least(hsv.hue, all_bytes(85)), third = at_least(hsv.hue, all_bytes(170));
    Bytes past = hsv.hue - choose(third, all_bytes(170), choose(second, all_bytes(85), all_bytes(0)));
    Mask falling = at_least(past, all_bytes(43));
    Bytes thrice = past + past + past, sixfold = thrice + thrice;
    Wide share = widen(choose(falling, sixfold + 1, ~sixfold)); /* How far 6 * past is from 255. */

    Wide value = widen(hsv.value), saturation = widen(hsv.saturation);
    Wide depth = {value.even * saturation.even, value.odd * saturation.odd};
    Wide range = {over_255(depth.even + 127), over_255(depth.odd + 127)};
    Bytes high = hsv.value, low = high - narrow(range.even, range.odd);
    Bytes middle = high - narrow(drop_of(depth.even, range.even, share.even),
                                 drop_of(depth.odd, range.odd, share.odd));

    Bytes behind = choose(falling, middle, high), ahead = choose(falling, high, middle);
    return (Rgb){choose(third, ahead, choose(second, low, behind)),
                 choose(third, low, choose(second, behind, ahead)),
                 choose(third, behind, choose(second, ahead, low))};
}

OPERATION Hsv load_hsv(const uint8_t *from)
{
    Rgb channels = load_rgb(from);
    return (Hsv){channels.red, channels.green, channels.blue};
}

OPERATION void store_hsv(uint8_t *to, Hsv hsv)
{
    store_rgb(to, (Rgb){hsv.hue, hsv.saturation, hsv.value});
}

KERNEL void rgb_to_hsv(const uint8_t *in, size_t count, uint8_t *out)
{
    FOR_EACH_VECTOR(in, 3, out, 3, count, store_hsv(to, to_hsv(load_rgb(from))));
}

KERNEL void hsv_to_rgb(const uint8_t *in, size_t count, uint8_t *out)
{
    FOR_EACH_VECTOR(in, 3, out, 3, count, store_rgb(to, to_rgb(load_hsv(from))));
}

OPERATION Hsv turned(Hsv hsv, uint8_t turn)
{
    return (Hsv){hsv.hue + turn, hsv.saturation, hsv.value};
}

KERNEL void turn_hue(Pixels image, uint8_t turn)
{
    if (image.channels == 3)
        FOR_EACH_RGB(image, store_rgb(to, to_rgb(turned(to_hsv(load_rgb(from)), turn))));
}

#endif
