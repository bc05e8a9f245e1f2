/* Pillow's box blur, its Gaussian blur, which is three box blurs, and its unsharp mask.
 *
 * A pass takes the levels inside a box with one 24-bit weight and the two next to it with another, repeats the
 * image's edge, and rounds to levels. All passes across come before those down. Here rows go through every pass
 * while they are in the cache, as 16-bit samples, in loops that the compiler vectorises. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "colour.h"

enum {
    BLOCK = CACHE_LINE / sizeof(uint16_t), /* Rows are padded to a multiple of this many samples. */
    GAUSSIAN_PASSES = 3,
    ONE = 1 << 24,
};

typedef struct {
    int radius;
    uint32_t inner, outer; /* The weights. */
    bool by_difference;    /* Whether `weigh_difference` is exact. */
} BoxFilter;

/* One pass, and the few rows of its input that it still needs. */
typedef struct {
    BoxFilter box;
    bool across;
    int delay;       /* It makes row y in round y + delay. */
    uint16_t **rows; /* Where each row of the input is kept, from -radius - 1 to height + radius. */
    uint16_t *sums;  /* For a pass down with a large radius, the sums of the latest boxes. */
} Pass;

LOOP size_t padded(size_t samples)
{
    return (samples + BLOCK - 1) & -(size_t)BLOCK;
}

/* With radius 0, a level changes by `outer` times the second difference. But if `inner` is odd, the weights add
 * up to ONE - 1, which takes up to 255 from the sum. For most weights that never changes how it rounds. */
LOOP bool difference_is_enough(uint32_t inner, uint32_t outer)
{
    uint32_t near_ties = 0;
    for (int difference = -512; difference < 512; difference++)
        near_ties += ((uint32_t)difference * outer + ONE / 2) % ONE < 255;
    return inner % 2 == 0 || !near_ties;
}

LOOP BoxFilter plan_box(float radius)
{
    BoxFilter box = {.radius = (int)radius, .inner = (uint32_t)(ONE / (2 * radius + 1))};
    box.outer = (ONE - (uint32_t)(2 * box.radius + 1) * box.inner) / 2;
    box.by_difference = box.radius == 0 && difference_is_enough(box.inner, box.outer);
    return box;
}

LOOP uint16_t high_product(uint16_t a, uint16_t b)
{
    return (uint16_t)((uint32_t)a * b >> 16);
}

/* The top byte of `inside * inner + outside * outer + ONE / 2`, from 16-bit halves. */
LOOP uint16_t weigh(uint16_t inside, uint16_t outside, BoxFilter box)
{
    uint16_t inner = (uint16_t)box.inner, outer = (uint16_t)box.outer;
    uint16_t first = (uint16_t)((uint32_t)inside * inner), low = (uint16_t)(first + (uint32_t)outside * outer);
    uint16_t high = inside * (uint16_t)(box.inner >> 16) + outside * (uint16_t)(box.outer >> 16);
    high += high_product(inside, inner) + high_product(outside, outer) + (low < first) + 128;
    return high >> 8;
}

/* The same for radius 0, with a third of the products. */
LOOP uint16_t weigh_difference(uint16_t inside, uint16_t outside, BoxFilter box)
{
    int16_t low = (int16_t)box.outer, high = (int16_t)((box.outer + 0x8000) >> 16);
    int16_t difference = (int16_t)(outside - 2 * inside);
    return (uint16_t)((inside << 8) + 128 + difference * high + (int16_t)(difference * low >> 16)) >> 8;
}

/* Each `*_row` makes `length` samples from rows, or from one row at several offsets. */

LOOP void difference_row(const uint16_t *before, const uint16_t *inside, const uint16_t *after, BoxFilter box,
                         size_t length, uint16_t *restrict out)
{
#pragma GCC ivdep
    for (size_t i = 0; i < length; i++)
        out[i] = weigh_difference(inside[i], before[i] + after[i], box);
}

LOOP void five_tap_row(const uint16_t *a, const uint16_t *b, const uint16_t *c, const uint16_t *d,
                       const uint16_t *e, BoxFilter box, size_t length, uint16_t *restrict out)
{
#pragma GCC ivdep
    for (size_t i = 0; i < length; i++)
        out[i] = weigh(b[i] + c[i] + d[i], a[i] + e[i], box);
}

LOOP void summed_row(const uint16_t *before, const uint16_t *sums, const uint16_t *after, BoxFilter box,
                     size_t length, uint16_t *restrict out)
{
#pragma GCC ivdep
    for (size_t i = 0; i < length; i++)
        out[i] = weigh(sums[i], before[i] + after[i], box);
}

/* The sums of `width` pixels from each sample of `row` on. Each step doubles the boxes, and may add a pixel. */
LOOP const uint16_t *sum_across(const uint16_t *row, int width, size_t step, size_t length, uint16_t *spare[2])
{
    const uint16_t *sums = row;
    for (int bit = 30 - __builtin_clz((unsigned)width); bit >= 0; bit--) {
        size_t half = (size_t)(width >> (bit + 1)) * step, count = padded(length + (width - (width >> bit)) * step);
        uint16_t *doubled = spare[bit % 2], one_more = width >> bit & 1 ? 0xffff : 0;
#pragma GCC ivdep
        for (size_t i = 0; i < count; i++)
            doubled[i] = sums[i] + sums[i + half] + (row[i + 2 * half] & one_more);
        sums = doubled;
    }
    return sums;
}

LOOP void pass_across(const Pass *pass, int y, size_t step, size_t length, uint16_t *spare[2], uint16_t *out)
{
    const uint16_t *row = pass->rows[y];
    BoxFilter box = pass->box;
    size_t reach = (size_t)box.radius * step;
    if (box.by_difference)
        difference_row(row - step, row, row + step, box, length, out);
    else if (box.radius == 1)
        five_tap_row(row - 2 * step, row - step, row, row + step, row + 2 * step, box, length, out);
    else
        summed_row(row - reach - step, sum_across(row - reach, 2 * box.radius + 1, step, length, spare),
                   row + reach + step, box, length, out);
}

LOOP void pass_down(const Pass *pass, int y, size_t length, uint16_t *out)
{
    uint16_t *const *rows = pass->rows + y, *sums = pass->sums;
    BoxFilter box = pass->box;
    if (box.by_difference) {
        difference_row(rows[-1], rows[0], rows[1], box, length, out);
    } else if (box.radius == 1) {
        five_tap_row(rows[-2], rows[-1], rows[0], rows[1], rows[2], box, length, out);
    } else {
        const uint16_t *before = rows[-box.radius - 1], *last = rows[box.radius];
        for (int k = -box.radius - 1; y == 0 && k < box.radius; k++)
            for (size_t i = 0; i < length; i++)
                sums[i] += rows[k][i];
#pragma GCC ivdep
        for (size_t i = 0; i < length; i++)
            sums[i] += last[i] - before[i];
        summed_row(before, sums, rows[box.radius + 1], box, length, out);
    }
}

LOOP void repeat_edges(uint16_t *row, size_t samples, size_t channels, int times)
{
    uint16_t first[3], last[3], *before = row, *after = row + samples;
    memcpy(first, row, channels * sizeof *row);
    memcpy(last, after - channels, channels * sizeof *row);
    for (int i = 0; i < times; i++, after += channels) {
        memcpy(before -= channels, first, channels * sizeof *row);
        memcpy(after, last, channels * sizeof *row);
    }
}

/* A round takes in one row and moves each pass on by one. The last pass goes first, so that no pass reads what
 * has only just been stored. `passes[count]` only has the row of results. */
LOOP void run_passes(Pixels image, size_t channels, const Pass *passes, int count, uint16_t *spare[2])
{
    size_t samples = row_length(image), length = padded(samples);
    uint16_t *results = passes[count].rows[0];
    for (int round = 0; round < image.height + passes[count].delay; round++) {
        if (round >= passes[count].delay) {
            uint8_t *restrict to = image.data + (size_t)(round - passes[count].delay) * samples;
            for (size_t i = 0; i < samples; i++)
                to[i] = (uint8_t)results[i];
        }
        for (const Pass *next = passes + count; next > passes; next--) {
            const Pass *pass = next - 1;
            int y = round - pass->delay;
            if (y < 0 || y >= image.height)
                continue;
            if (pass->across)
                pass_across(pass, y, channels, length, spare, next->rows[y]);
            else
                pass_down(pass, y, length, next->rows[y]);
            if (next->across)
                repeat_edges(next->rows[y], samples, channels, next->box.radius + 1);
        }
        if (round < image.height) {
            const uint8_t *restrict from = image.data + (size_t)round * samples;
            uint16_t *row = passes->rows[round];
            for (size_t i = 0; i < samples; i++)
                row[i] = from[i];
            if (passes->across)
                repeat_edges(row, samples, channels, passes->box.radius + 1);
        }
    }
}

/* Gives a pass `kept` rows from `*unused` on, which the image's rows take in turn. */
static void place_rows(Pass *pass, int height, int kept, size_t pitch, uint16_t **unused)
{
    for (int y = 0, slot = 0; y < height; y++, slot = slot + 1 < kept ? slot + 1 : 0)
        pass->rows[y] = *unused + (size_t)slot * pitch;
    for (int y = 1; y <= pass->box.radius + 1; y++)
        pass->rows[-y] = pass->rows[0], pass->rows[height - 1 + y] = pass->rows[height - 1];
    *unused += (size_t)kept * pitch;
}

LOOP bool repeat_box_loop(Pixels image, float radius_x, float radius_y, int times)
{
    BoxFilter across = plan_box(radius_x), down = radius_y == radius_x ? across : plan_box(radius_y);
    int count_across = radius_x != 0 ? times : 0, count = count_across + (radius_y != 0 ? times : 0);
    int kept = 2 * down.radius + 3 < image.height ? 2 * down.radius + 3 : image.height;
    if (!count)
        return true;
    /* Between rows there is room for the repeated edges of both, and after the last for reading past them. */
    size_t margin = padded(2 * (size_t)(across.radius + 1) * (size_t)image.channels);
    size_t pitch = padded(row_length(image)) + margin, rows = 4 + (size_t)times * (size_t)(kept + 2);
    size_t places = (size_t)image.height + 2 * (MAX_RADIUS + 1);
    uint16_t **table = malloc((size_t)(count + 1) * places * sizeof *table);
    void *block = calloc(margin + (rows + 1) * pitch + BLOCK, sizeof(uint16_t));
    if (table && block) {
        uint16_t *unused = (uint16_t *)on_a_line(block) + margin, *spare[2] = {unused, unused + pitch};
        unused += 3 * pitch;
        Pass passes[2 * GAUSSIAN_PASSES + 1];
        for (int i = 0, delay = 0; i <= count; i++) {
            bool is_across = i < count_across, is_down = !is_across && i < count;
            delay += is_down ? down.radius + 2 : 1;
            passes[i] = (Pass){is_across ? across : down, is_across, delay, table + i * places + MAX_RADIUS + 1,
                               unused};
            unused += is_down ? pitch : 0;
            place_rows(passes + i, image.height, is_down ? kept : 1, pitch, &unused);
        }
        if (image.channels == 3)
            run_passes(image, 3, passes, count, spare);
        else
            run_passes(image, 1, passes, count, spare);
    }
    bool done = table && block;
    free(table);
    free(block);
    return done;
}

BUILD_FOR_EACH_ISA(repeat_box, (Pixels image, float radius_x, float radius_y, int times),
                   (image, radius_x, radius_y, times))

bool box_blur(Isa isa, Pixels image, float radius_x, float radius_y)
{
    return repeat_box(isa, image, radius_x, radius_y, 1);
}

/* The radius of the box whose passes have the variance of the Gaussian (Gwosdek and others, 2011). Each
 * operation has the precision that it has in Pillow. */
static float box_radius(float sigma)
{
    float variance = sigma * sigma / GAUSSIAN_PASSES, width = (float)sqrt(12.0 * variance + 1.0);
    float whole = (float)floor((width - 1.0) / 2.0), next = whole + 1;
    return whole + (2 * whole + 1) * (whole * next - 3 * variance) / (6 * (variance - next * next));
}

bool gaussian_blur(Isa isa, Pixels image, float radius_x, float radius_y)
{
    return repeat_box(isa, image, box_radius(radius_x), box_radius(radius_y), GAUSSIAN_PASSES);
}

LOOP bool add_detail_loop(Pixels image, const uint8_t *restrict blurred, int percent, int threshold)
{
    uint8_t *restrict levels = image.data;
    for (size_t i = 0, count = sample_count(image); i < count; i++) {
        int detail = levels[i] - blurred[i];
        int level = levels[i] + (abs(detail) > threshold ? detail : 0) * percent / 100;
        levels[i] = (uint8_t)(level < 0 ? 0 : level > 255 ? 255 : level);
    }
    return true;
}

BUILD_FOR_EACH_ISA(add_detail, (Pixels image, const uint8_t *blurred, int percent, int threshold),
                   (image, blurred, percent, threshold))

bool unsharp_mask(Isa isa, Pixels image, float radius, int percent, int threshold)
{
    Pixels blurred = image;
    if (!(blurred.data = malloc(sample_count(image))))
        return false;
    memcpy(blurred.data, image.data, sample_count(image));
    bool done = gaussian_blur(isa, blurred, radius, radius) && add_detail(isa, image, blurred.data, percent, threshold);
    free(blurred.data);
    return done;
}
