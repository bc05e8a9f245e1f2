/* Kernels that move pixels into a new image. None of them knows Python, or changes its source.
 *
 * Each takes at least one pixel of 1 or 3 channels unless it says otherwise, and returns false if it had no
 * memory. */
#ifndef POTLUCK_GEOMETRY_H
#define POTLUCK_GEOMETRY_H

#include "edits.h"

/* place.c. These take 1 to 4 channels, and empty images. */
typedef struct {
    uint8_t pattern[96]; /* the colour, over and over */
} Fill;

void fill_init(Fill *fill, const uint8_t *colour, int channels);
/* `out` is the start of a pixel. */
void fill_bytes(const Fill *fill, uint8_t *out, size_t length);
void place(Pixels source, Pixels out, int left, int top, const Fill *fill);

/* nearest.c. A Picker copies chosen columns of a row. */
typedef struct {
    int width, channels;
    int begin, end;   /* the outputs whose column is inside the row; the others get the fill */
    int32_t *offsets; /* in bytes */
    bool adjacent;    /* whether the columns are a run of the row */
    int loads;        /* how many vectors each vector of the result comes from; 0 for no vectors */
    int32_t *starts;  /* for each vector of the result, where its loads start */
    uint8_t *places;  /* and which of their bytes it takes */
} Picker;

/* Stores where outputs [start, start + count) fall, adding up steps as Pillow does. Outside `size` is -1. */
void find_nearest(double from, double step, int size, int start, int count, int32_t *out);
/* `columns` never rises after it has fallen, nor the reverse, apart from -1 at either end. */
bool picker_init(Picker *picker, Isa isa, const int32_t *columns, int width, int channels, int row_width);
void pick_row(const Picker *picker, const uint8_t *row, const Fill *fill, uint8_t *out);
void picker_free(Picker *picker);

/* warp.c. The matrix takes a place in the result to one in the source. An affine one ends with two zeros. */
typedef struct {
    double matrix[8];
    bool perspective;
    int filter;
    Fill fill;
} Warp;

/* Whether Pillow would use the arithmetic that `warp` has. Looks at no pixels. */
bool can_warp(Pixels source, Pixels out, const Warp *how);
bool warp(Isa isa, Pixels source, Pixels out, const Warp *how);

/* transpose.c, with Pillow's numbers. */
enum { ROTATE_90 = 2, ROTATE_180, ROTATE_270, TRANSPOSE, TRANSVERSE };

void transpose(const Path *path, Pixels source, Pixels out, int method);

/* reduce.c. `out` has a pixel for each block of the box, including those that its edges cut short. */
bool reduce(Isa isa, Pixels source, Box box, int across, int down, Pixels out);

#endif
