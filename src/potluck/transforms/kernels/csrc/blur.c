/* torchvision's Gaussian blur: a two-dimensional convolution in single precision, rounded to levels.
 *
 * Two one-dimensional passes give nearly the same sum for a fraction of the work. The difference has a bound,
 * so wherever the passes' result is farther than that from a tie, both round to the same level. The other
 * samples, a few in a thousand, are summed as the library sums them: row by row, with fused multiply-adds.
 * `sums_match` lets the caller see that the library does so for a given shape. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "edits.h"

enum {
    BLOCK = 64,  /* Samples that a pass holds in registers. */
    AT_ONCE = 8, /* Exact sums that are in flight together, since each is one long chain. */
};

#define UNIT_ROUNDOFF 0x1p-24
#define NEGLIGIBLE_TAP 0x1p-24f
#define SMALL_PRODUCT 0x1p-26f

typedef struct {
    const Blur *how;
    Pixels image;
    float *products; /* [tap down][tap across] */
    uint8_t *framed; /* The image with its reflection around it. */
    size_t pitch;
} Exact;

static inline int reflect(int place, int size)
{
    return place < 0 ? -place : place < size ? place : 2 * (size - 1) - place;
}

/* The caller frees `products`, which the frame follows. */
static bool prepare(Exact *exact, Pixels image, const Blur *how)
{
    int side = how->across.count / 2, top = how->down.count / 2;
    size_t channels = (size_t)image.channels, length = row_length(image);
    size_t pitch = length + 2 * side * channels, taps = (size_t)how->across.count * how->down.count;
    float *products = malloc(taps * sizeof(float) + pitch * (image.height + 2 * top));
    if (!products)
        return false;
    *exact = (Exact){how, image, products, (uint8_t *)(products + taps), pitch};
    for (int y = 0; y < how->down.count; y++)
        for (int x = 0; x < how->across.count; x++)
            *products++ = how->down.weights[y] * how->across.weights[x];
    for (int y = -top; y < image.height + top; y++) {
        const uint8_t *row = image.data + reflect(y, image.height) * length;
        uint8_t *to = memcpy(exact->framed + (y + top) * pitch + side * channels, row, length);
        for (size_t x = 1; x <= (size_t)side; x++) {
            for (size_t c = 0; c < channels; c++) {
                (to - x * channels)[c] = row[x * channels + c];
                to[length + (x - 1) * channels + c] = row[length - (x + 1) * channels + c];
            }
        }
    }
    return true;
}

/* `places` are offsets into the image. */
LOOP void sum_exactly(const Exact *exact, const size_t places[AT_ONCE], float out[AT_ONCE])
{
    size_t length = row_length(exact->image), step = (size_t)exact->image.channels;
    const float *product = exact->products;
    const uint8_t *from[AT_ONCE];
    float sums[AT_ONCE] = {0};
    for (int i = 0; i < AT_ONCE; i++)
        from[i] = exact->framed + places[i] / length * exact->pitch + places[i] % length;
    for (int y = 0; y < exact->how->down.count; y++) {
        size_t at = y * exact->pitch;
        for (int x = 0; x < exact->how->across.count; x++, at += step, product++)
#pragma GCC unroll 8
            for (int i = 0; i < AT_ONCE; i++)
                sums[i] = fmaf(from[i][at], *product, sums[i]);
    }
    memcpy(out, sums, sizeof sums);
}

LOOP bool sums_match_loop(Pixels image, const Blur *how, const float *expected, bool *match)
{
    Exact exact;
    if (!prepare(&exact, image, how))
        return false;
    size_t count = image.height * row_length(image), places[AT_ONCE];
    float sums[AT_ONCE];
    *match = true;
    for (size_t start = 0; start < count && *match; start += AT_ONCE) {
        for (size_t i = 0; i < AT_ONCE; i++)
            places[i] = start + i < count ? start + i : start;
        sum_exactly(&exact, places, sums);
        for (size_t i = 0; i < AT_ONCE; i++)
            *match &= sums[i] == expected[places[i]];
    }
    free(exact.products);
    return true;
}

BUILD_FOR_EACH_ISA(sums_match, (Pixels image, const Blur *how, const float *expected, bool *match),
                   (image, how, expected, match))

/* The taps that the passes use, and how far their sum may be from the library's: `share` of it and `margin`.
 *
 * No term is negative, so each rounding errs by at most UNIT_ROUNDOFF times the whole sum. Adding a small
 * term errs by no more than the term itself, which is the better bound for most of a wide kernel. */
typedef struct {
    int first_x, count_x, first_y, count_y;
    float share, margin;
} Passes;

/* Returns the weight that is left out. */
static double trim(Taps taps, int *first, int *count)
{
    int start = 0, end = taps.count;
    double dropped = 0;
    while (end - start > 1 && taps.weights[start] < NEGLIGIBLE_TAP)
        dropped += taps.weights[start++];
    while (end - start > 1 && taps.weights[end - 1] < NEGLIGIBLE_TAP)
        dropped += taps.weights[--end];
    *first = start, *count = end - start;
    return dropped;
}

static Passes plan_passes(const Exact *exact)
{
    const Blur *how = exact->how;
    Passes passes;
    double weight = trim(how->across, &passes.first_x, &passes.count_x);
    weight += trim(how->down, &passes.first_y, &passes.count_y);
    /* Each pass's additions and products, and the rounding of the library's weights. */
    int roundings = passes.count_x + 1 + passes.count_y + 1 + 1;
    for (int i = 0; i < how->across.count * how->down.count; i++) {
        if (exact->products[i] < SMALL_PRODUCT)
            weight += exact->products[i];
        else
            roundings++;
    }
    /* The hundredth covers errors of errors, and the last term what underflows. */
    passes.share = (float)(1.01 * roundings * UNIT_ROUNDOFF);
    passes.margin = (float)(1.01 * 255 * weight + UNIT_ROUNDOFF);
    return passes;
}

/* `length` is a whole number of blocks. */
LOOP void weigh_rows(const float *const *rows, const float *weights, int count, size_t length,
                     float *restrict out)
{
    for (size_t start = 0; start < length; start += BLOCK) {
        float sums[BLOCK] = {0};
        for (int tap = 0; tap < count; tap++) {
            const float *from = rows[tap] + start;
            float weight = weights[tap];
#pragma GCC unroll 64
            for (int i = 0; i < BLOCK; i++)
                sums[i] += from[i] * weight;
        }
        memcpy(out + start, sums, sizeof sums);
    }
}

LOOP void round_row(const float *restrict sums, size_t length, float share, float margin,
                    uint8_t *restrict levels, uint8_t *restrict doubts)
{
    for (size_t i = 0; i < length; i++) {
        float nearest = (sums[i] + 0x1p23f) - 0x1p23f;
        levels[i] = (uint8_t)(int32_t)nearest;
        doubts[i] = 0.5f - fabsf(sums[i] - nearest) <= sums[i] * share + margin;
    }
}

typedef struct {
    size_t places[AT_ONCE];
    int count;
} Doubts;

LOOP void settle(const Exact *exact, Doubts *doubts)
{
    float sums[AT_ONCE];
    sum_exactly(exact, doubts->places, sums);
    for (int i = 0; i < doubts->count; i++)
        exact->image.data[doubts->places[i]] = (uint8_t)(int32_t)rintf(sums[i]);
    doubts->count = 0;
}

LOOP bool run_passes(const Exact *exact)
{
    const Passes passes = plan_passes(exact);
    const Pixels image = exact->image;
    size_t length = row_length(image), padded = (length + BLOCK - 1) / BLOCK * BLOCK;
    /* The ring of rows that have had the first pass, the second's result, its doubts, and the first's input. */
    float *block = calloc((passes.count_y + 2) * padded + exact->pitch + 2 * BLOCK, sizeof(float));
    if (!block)
        return false;
    float *ring = on_a_line(block);
    float *sums = ring + passes.count_y * padded, *input = sums + 2 * padded;
    uint8_t *marks = (uint8_t *)(sums + padded);
    const float *shifted[MAX_BLUR_TAPS], *rows[MAX_BLUR_TAPS];
    for (int tap = 0; tap < passes.count_x; tap++)
        shifted[tap] = input + (passes.first_x + tap) * image.channels;

    Doubts doubts = {{0}, 0};
    for (int row = 0; row < image.height + passes.count_y - 1; row++) {
        const uint8_t *levels = exact->framed + (passes.first_y + row) * exact->pitch;
        for (size_t i = 0, pitch = exact->pitch; i < pitch; i++)
            input[i] = levels[i];
        weigh_rows(shifted, exact->how->across.weights + passes.first_x, passes.count_x, padded,
                   ring + row % passes.count_y * padded);
        int y = row - (passes.count_y - 1);
        if (y < 0)
            continue;
        for (int tap = 0; tap < passes.count_y; tap++)
            rows[tap] = ring + (y + tap) % passes.count_y * padded;
        weigh_rows(rows, exact->how->down.weights + passes.first_y, passes.count_y, padded, sums);
        round_row(sums, length, passes.share, passes.margin, image.data + y * length, marks);
        for (uint8_t *mark = marks; (mark = memchr(mark, 1, (size_t)(marks + length - mark))); mark++) {
            doubts.places[doubts.count++] = y * length + (size_t)(mark - marks);
            if (doubts.count == AT_ONCE)
                settle(exact, &doubts);
        }
    }
    settle(exact, &doubts);
    free(block);
    return true;
}

LOOP bool blur_loop(Pixels image, const Blur *how)
{
    Exact exact;
    if (!prepare(&exact, image, how))
        return false;
    bool done = run_passes(&exact);
    free(exact.products);
    return done;
}

BUILD_FOR_EACH_ISA(blur, (Pixels image, const Blur *how), (image, how))
