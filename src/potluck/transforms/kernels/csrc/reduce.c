/* Pillow's `reduce`: the mean of each block of pixels.
 *
 * A block's rows are added up first. For narrow blocks, vectors then take the mean of a block at every column,
 * and a Picker keeps those that are wanted. */
#include <stdlib.h>

#include "geometry.h"

enum { NARROW = 4 };

/* Pillow divides by multiplying with a 24-bit reciprocal that it finds in single precision. */
typedef struct {
    uint32_t half, reciprocal;
} Divisor;

LOOP Divisor divisor_of(uint32_t across, uint32_t down)
{
    uint32_t area = across * down, scaled = area << 8;
    return (Divisor){area / 2, scaled ? (uint32_t)(0x1p32f / (float)scaled) : 0};
}

LOOP uint8_t divide(uint32_t sum, Divisor by)
{
    return (uint8_t)((sum + by.half) * by.reciprocal >> 24);
}

LOOP void add_rows(const uint8_t *restrict in, size_t pitch, int rows, size_t length, uint32_t *restrict sums)
{
    if (rows % 2)
        for (size_t i = 0; i < length; i++)
            sums[i] = in[i];
    else
        for (size_t i = 0; i < length; i++)
            sums[i] = (uint16_t)(in[i] + in[pitch + i]);
    for (int row = 2 - rows % 2; row < rows; row += 2)
        for (size_t i = 0, at = row * pitch; i < length; i++)
            sums[i] += (uint16_t)(in[at + i] + in[at + pitch + i]);
}

LOOP void average_everywhere(const uint32_t *restrict sums, size_t length, size_t channels, int across,
                             Divisor by, uint8_t *restrict means)
{
    for (size_t i = 0; i < length; i++) {
        uint32_t sum = 0;
        for (int x = 0; x < across; x++)
            sum += sums[i + x * channels];
        means[i] = divide(sum, by);
    }
}

LOOP void average_blocks(const uint32_t *sums, int blocks, size_t channels, int across, Divisor by, uint8_t *out)
{
    for (int block = 0; block < blocks; block++) {
        uint32_t sum[3] = {0};
        for (int x = 0; x < across; x++)
            for (size_t c = 0; c < channels; c++)
                sum[c] += *sums++;
        for (size_t c = 0; c < channels; c++)
            *out++ = divide(sum[c], by);
    }
}

/* `sums` has room for a row of the box, a NARROW block more, and then the means. `picker` may be zeroed. */
LOOP bool reduce_rows_loop(Pixels source, Box box, int across, int down, Pixels image, const Picker *picker,
                           uint32_t *sums)
{
    size_t channels = source.channels, pitch = row_length(source), length = box.width * channels;
    /* Whole vectors are quicker than a loop's remainder. */
    size_t padded = whole_lines(length);
    uint8_t *means = (uint8_t *)(sums + padded + NARROW * channels), *out = image.data;
    int blocks = box.width / across, rest = box.width % across;
    for (int top = 0; top < box.height; top += down, out += row_length(image)) {
        int rows = min(down, box.height - top);
        size_t start = (box.top + top) * pitch + box.left * channels;
        bool has_room = start + (rows - 1) * pitch + padded <= source.height * pitch;
        add_rows(source.data + start, pitch, rows, has_room ? padded : length, sums);
        Divisor by = divisor_of(across, rows);
        if (picker->width) {
            switch (across) {
            case 1: average_everywhere(sums, padded, channels, 1, by, means); break;
            case 2: average_everywhere(sums, padded, channels, 2, by, means); break;
            case 3: average_everywhere(sums, padded, channels, 3, by, means); break;
            default: average_everywhere(sums, padded, channels, NARROW, by, means);
            }
            pick_row(picker, means, NULL, out);
        } else if (channels == 3) {
            average_blocks(sums, blocks, 3, across, by, out);
        } else {
            average_blocks(sums, blocks, 1, across, by, out);
        }
        if (rest)
            average_blocks(sums + blocks * across * channels, 1, channels, rest, divisor_of(rest, rows),
                           out + blocks * channels);
    }
    return true;
}

BUILD_FOR_EACH_ISA(reduce_rows,
                   (Pixels source, Box box, int across, int down, Pixels out, const Picker *picker, uint32_t *sums),
                   (source, box, across, down, out, picker, sums))

bool reduce(Isa isa, Pixels source, Box box, int across, int down, Pixels out)
{
    size_t padded = whole_lines((size_t)box.width * source.channels);
    void *block = calloc(1, CACHE_LINE + (padded + NARROW * 3) * sizeof(uint32_t) + padded);
    Picker picker = {0};
    bool ready = block != NULL;
    if (ready && isa != ISA_PORTABLE && across <= NARROW) {
        int32_t *columns = on_a_line(block);
        find_nearest(-0.5 * across, across, box.width, 0, box.width / across, columns);
        ready = picker_init(&picker, isa, columns, box.width / across, source.channels, box.width);
    }
    if (ready)
        reduce_rows(isa, source, box, across, down, out, &picker, on_a_line(block));
    picker_free(&picker);
    free(block);
    return ready;
}
