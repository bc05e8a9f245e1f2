/* Brightness, contrast and saturation: Pillow's blend of an image with a duller version of itself. */
#ifndef POTLUCK_BLEND_H
#define POTLUCK_BLEND_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { TOWARDS_BLACK, TOWARDS_MEAN_GREY, TOWARDS_OWN_GREY };

/* In place, on `count` packed pixels of 1 or 3 channels. `factor` is from 0 to MAX_BLEND_FACTOR. */
void blend(uint8_t *pixels, size_t count, int channels, int towards, float factor, bool avx2);

/* Keeps every intermediate value far inside an int. */
#define MAX_BLEND_FACTOR 1000

#endif
