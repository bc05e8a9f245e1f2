/* What warp.c shares with avx2_warp.c. */
#ifndef POTLUCK_WARP_H
#define POTLUCK_WARP_H

#include "kernel.h"

enum { MOST_TAPS = 4, CHUNK = 128 };

/* The source with its outermost pixels repeated around it, and below that a square of the fill. */
typedef struct {
    const uint8_t *origin; /* the source's first pixel */
    int32_t pitch, fill;   /* `fill` is the offset of a pixel whose taps are all in that square */
    int width, height;
} Frame;

/* Pixels of one row of the result. */
typedef struct {
    _Alignas(CACHE_LINE) int32_t offsets[CHUNK]; /* of the pixel at or before each place */
    double right[CHUNK], down[CHUNK];            /* how far past that pixel the place is */
    uint64_t taps[MOST_TAPS][2 * CHUNK];         /* for each row of taps, one or two words a pixel */
    uint32_t colours[CHUNK];
} Chunk;

enum { BETWEEN_COLUMNS = 1, BETWEEN_ROWS = 2 };

/* Equal to warp.c's `locate` for RGB pixels, an affine matrix, a filter that interpolates, and places that
 * are all inside the source. */
int avx2_locate(const Frame *frame, const double *matrix, int left, int y, int count, Chunk *chunk);
/* Writes `count` RGB pixels, interpolated from 2 or 4 `taps` along `axes`. Lists in `doubtful` the pixels
 * that may be a level off, and returns how many they are. */
int avx2_estimate(const Frame *frame, int axes, int taps, int count, const Chunk *chunk, uint8_t *out,
                  uint8_t *doubtful);

#endif
