/* Kernels that make one pass over a tensor's memory. None of them knows Python.
 *
 * The values are `pixels` times `channels`: either interleaved, or one plane after another. */
#ifndef POTLUCK_TENSORS_H
#define POTLUCK_TENSORS_H

#include "edits.h"

enum { MAX_CHANNELS = 4 };

/* From 1 to MAX_CHANNELS channels. */
typedef struct {
    size_t pixels;
    int channels;
} Extent;

/* Divides each byte by 255, or multiplies it by the reciprocal. Interleaved channels come out as planes. */
bool unit_floats(Isa isa, const uint8_t *source, Extent extent, bool divide, float *out);
/* Subtracts each channel's mean and divides by its deviation. `out` may be `source`. */
bool normalize(Isa isa, const float *source, Extent extent, bool interleaved, const float *mean, const float *std,
               float *out);
/* Copies interleaved items of 1, 2, 4 or 8 bytes to planes, if `stream` then past the cache. */
bool copy_planes(Isa isa, const uint8_t *source, Extent extent, int item_size, bool stream, uint8_t *out);

#endif
