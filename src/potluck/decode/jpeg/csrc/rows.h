/* The latest rows of samples, and their way into the image while they are still in the cache. */
#ifndef POTLUCK_ROWS_H
#define POTLUCK_ROWS_H

#include "baseline.h"

#ifdef HAVE_DECODER

/* The latest rows of one component. */
typedef struct {
    uint8_t *samples;
    size_t stride;
    int rows; /* a power of two */
} Plane;

typedef struct {
    const Frame *frame;
    Layout layout;
    Part pixels, mcus; /* those that are wanted, and those that they depend on */
    int components;    /* that the layout needs */
    Quantiser quantisers[3];
    Plane planes[3];
    uint8_t *upsampled[2];
    uint8_t *image;
    int next; /* the first row of pixels that is not written yet */
} Rows;

static inline uint8_t *row_of(const Plane *plane, int y)
{
    return plane->samples + (y & (plane->rows - 1)) * plane->stride;
}

void plan_rows(Rows *rows, const Frame *frame, Part pixels, Layout layout, uint8_t *image);
/* The memory for `mcu_rows` rows of MCUs, which is a power of two. Upsampling downwards looks across the
 * border between two of them, and then needs both. */
size_t rows_size(const Frame *frame, int mcu_rows);
void place_rows(Rows *rows, int mcu_rows, uint8_t *memory);
/* Writes the pixels that need no more than the first `mcu_rows` rows of MCUs. */
AVX2 void write_rows(Rows *rows, int mcu_rows);

#endif
#endif
