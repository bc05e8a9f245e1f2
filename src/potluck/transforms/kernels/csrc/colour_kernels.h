/* Builds the ColourKernels named KERNELS from one instruction set's vectors. The including file defines:
 *
 *   VECTOR                       the bytes in a vector, before it includes vectors.h
 *   TARGET                       the attribute that lets a function use the instruction set, likewise
 *   FAST_LOOK_UP                 whether `look_up` is faster than a blend's arithmetic
 *   larger, smaller              of two Bytes
 *   Mask, equal, at_least        comparisons of Bytes
 *   choose(mask, yes, no)
 *   high_product(a, b)           the upper 16 bits of the product of Words
 *   reciprocals(bytes)           65535 / n, rounded down, for n from 1 up
 *   bit_at(bits, places)         0 or 1 from 32 bytes of bits, the lowest bit first
 *   Table, make_table, look_up   256 bytes indexed by Bytes
 *   to_floats(bytes, quarter)    a quarter of the lanes
 *   to_bytes(quarters)           its inverse, which truncates and clamps
 *   load_rgb, store_rgb          between VECTOR packed pixels and a vector for each channel */
#include "colour_blend.h"
#include "colour_convert.h"
#include "colour_filter.h"
#include "colour_hue.h"

const ColourKernels KERNELS = {
    .turn_hue = turn_hue,
    .enhance = enhance,
    .fade = fade,
    .blend = blend,
    .point = point,
    .make_grey = make_grey,
    .sharpen = sharpen,
    .filter_3x3 = filter_3x3,
    .convert = {
        [MODE_L] = {[MODE_RGB] = grey_to_rgb, [MODE_RGBA] = grey_to_rgba},
        [MODE_RGB] = {[MODE_L] = rgb_to_grey, [MODE_RGBA] = rgb_to_rgba, [MODE_HSV] = rgb_to_hsv},
        [MODE_RGBA] = {[MODE_L] = rgba_to_grey, [MODE_RGB] = rgba_to_rgb},
        [MODE_HSV] = {[MODE_RGB] = hsv_to_rgb},
    },
};
