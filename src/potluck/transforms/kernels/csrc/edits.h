/* Kernels that change packed pixels in place: colours and filters. None of them knows Python.
 *
 * They are plain loops that the compiler vectorises, built once for each instruction set. */
#ifndef POTLUCK_EDITS_H
#define POTLUCK_EDITS_H

#include "kernel.h"

/* At least one pixel, of 1 or 3 channels. No side is over MAX_SIDE. */
typedef struct {
    uint8_t *data;
    int height, width, channels;
} Pixels;

static inline size_t pixel_count(Pixels image)
{
    return (size_t)image.height * (size_t)image.width;
}

static inline size_t row_length(Pixels image)
{
    return (size_t)image.width * (size_t)image.channels;
}

#define LOOP static inline __attribute__((always_inline))
#define UNWRAP(...) __VA_ARGS__

/* Defines `bool name(Isa, parameters)`, which runs the build of the LOOP `name_loop` for that set. */
#ifdef HAVE_AVX2_PATH
#define BUILD_FOR_EACH_ISA(name, parameters, arguments)                                                     \
    __attribute__((target(AVX512_FEATURES))) static bool name##_avx512 parameters                           \
    {                                                                                                       \
        return name##_loop arguments;                                                                       \
    }                                                                                                       \
    __attribute__((target("avx2,fma"))) static bool name##_avx2 parameters                                  \
    {                                                                                                       \
        return name##_loop arguments;                                                                       \
    }                                                                                                       \
    bool name(Isa isa, UNWRAP parameters)                                                                   \
    {                                                                                                       \
        return isa == ISA_AVX512 ? name##_avx512 arguments                                                  \
               : isa == ISA_AVX2 ? name##_avx2 arguments                                                    \
                                 : name##_loop arguments;                                                   \
    }
#else
#define BUILD_FOR_EACH_ISA(name, parameters, arguments)                                                     \
    bool name(Isa isa, UNWRAP parameters)                                                                   \
    {                                                                                                       \
        (void)isa;                                                                                          \
        return name##_loop arguments;                                                                       \
    }
#endif

/* ITU-R 601 luma in 16-bit fixed point, rounded. */
LOOP uint8_t luma(const uint8_t *rgb)
{
    return (uint8_t)((19595u * rgb[0] + 38470u * rgb[1] + 7471u * rgb[2] + 0x8000u) >> 16);
}

enum { TOWARDS_BLACK, TOWARDS_MEAN_GREY, TOWARDS_OWN_GREY };

/* Keeps every intermediate value far inside an int. */
#define MAX_BLEND_FACTOR 1000

/* Every kernel returns false if it had no memory, and has then changed nothing. */

/* tensor_colour.c. Each takes three channels. A factor is from 0 to MAX_BLEND_FACTOR, a dull level from 0 to
 * 255 and a turn from -0.5 to 0.5. */
bool tensor_greys(Isa isa, Pixels image, float *greys);
bool tensor_fade(Isa isa, Pixels image, double factor, float dull);
bool tensor_saturate(Isa isa, Pixels image, double factor);
bool tensor_turn_hue(Isa isa, Pixels image, float turn);

/* tones.c */
bool spread(Isa isa, Pixels image, bool equalize);

/* blur.c. An odd number of weights, none negative, with a sum of about 1 at most, and fewer than twice the
 * image's side. */
enum { MAX_BLUR_TAPS = 127 };

typedef struct {
    int count;
    float weights[MAX_BLUR_TAPS];
} Taps;

typedef struct {
    Taps across, down;
} Blur;

bool blur(Isa isa, Pixels image, const Blur *how);
/* Changes nothing. `expected` has a sum for each sample. */
bool sums_match(Isa isa, Pixels image, const Blur *how, const float *expected, bool *match);

#endif
