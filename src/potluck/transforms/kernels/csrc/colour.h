/* Pillow's colour operations and filters on packed pixels. None of them knows Python.
 *
 * Most are written once, on vectors of any width, in the headers that colour_kernels.h includes. Each of
 * colour_{portable,avx2,avx512}.c defines the basic operations on its vectors and then builds them all. */
#ifndef POTLUCK_COLOUR_H
#define POTLUCK_COLOUR_H

#include "edits.h"

typedef enum { MODE_L, MODE_RGB, MODE_RGBA, MODE_HSV, MODES } Mode;

/* Writes `count` pixels to `out`, which does not overlap `in`. */
typedef void Conversion(const uint8_t *in, size_t count, uint8_t *out);

/* The row below comes first, as in Pillow. */
typedef struct {
    float weights[9], offset;
} Filter3x3;

enum {
    MAX_RADIUS = 127, /* Keeps the sum of a box's levels inside 16 bits. */
    /* These keep every intermediate value far inside an int. */
    MAX_WEIGHT = 200000,
    MAX_PERCENT = 100000,
};

/* No factor is farther from 0 than MAX_BLEND_FACTOR. False: no memory, and nothing has changed. */
typedef struct {
    void (*turn_hue)(Pixels image, uint8_t turn);
    void (*enhance)(Pixels image, int towards, float factor);
    void (*fade)(Pixels image, const uint8_t *colour, float factor);
    void (*blend)(Pixels image, const uint8_t *other, float factor);
    void (*point)(Pixels image, const uint8_t *tables);
    void (*make_grey)(Pixels image);
    bool (*sharpen)(Pixels image, float factor);
    bool (*filter_3x3)(Pixels image, const Filter3x3 *filter);
    Conversion *convert[MODES][MODES]; /* [from][to], or NULL */
} ColourKernels;

extern const ColourKernels portable_colour;
#ifdef HAVE_AVX2_PATH
extern const ColourKernels avx2_colour, avx512_colour;
#endif

static inline const ColourKernels *colour_kernels(Isa isa)
{
#ifdef HAVE_AVX2_PATH
    if (isa != ISA_PORTABLE)
        return isa == ISA_AVX512 ? &avx512_colour : &avx2_colour;
#endif
    (void)isa;
    return &portable_colour;
}

static inline size_t sample_count(Pixels image)
{
    return pixel_count(image) * (size_t)image.channels;
}

/* box_blur.c. Radii are from 0 to MAX_RADIUS. */
bool box_blur(Isa isa, Pixels image, float radius_x, float radius_y);
bool gaussian_blur(Isa isa, Pixels image, float radius_x, float radius_y);
bool unsharp_mask(Isa isa, Pixels image, float radius, int percent, int threshold);

/* histogram.c. Adds to LEVELS counts for each channel. */
void histogram(Pixels image, size_t *counts);

#endif
