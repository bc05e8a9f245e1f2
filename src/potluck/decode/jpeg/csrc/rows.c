/* From rows of samples to pixels. */
#include "rows.h"

#ifdef HAVE_DECODER

enum {
    CHROMA_REACH = 2, /* in pixels: upsampling looks at the next sample of chroma */
    NEUTRAL_CHROMA = 128,
};

static int clamp(int value, int most)
{
    return value < 0 ? 0 : value > most ? most : value;
}

static Part mcus_for(const Frame *frame, Part pixels)
{
    int width = 8 * frame->across, height = 8 * frame->down;
    int reach_across = frame->across == 2 ? CHROMA_REACH : 0;
    int reach_down = frame->down == 2 ? CHROMA_REACH : 0;
    return (Part){
        .top = clamp(pixels.top - reach_down, frame->height) / height,
        .left = clamp(pixels.left - reach_across, frame->width) / width,
        .bottom = divide_up(clamp(pixels.bottom + reach_down, frame->height), height),
        .right = divide_up(clamp(pixels.right + reach_across, frame->width), width),
    };
}

void plan_rows(Rows *rows, const Frame *frame, Part pixels, Layout layout, uint8_t *image)
{
    *rows = (Rows){.frame = frame, .layout = layout, .pixels = pixels, .image = image, .next = pixels.top};
    rows->mcus = mcus_for(frame, pixels);
    rows->components = layout == GREY ? 1 : frame->channels;
    for (int c = 0; c < rows->components; c++)
        build_quantiser(frame->components[c].quantisation, &rows->quantisers[c]);
}

/* An odd number of cache lines, so that the rows of a block don't compete for one set. */
static size_t stride_of(const Frame *frame)
{
    return ((divide_up(frame->width, 64) + ROW_MARGIN / 64) | 1) * 64;
}

size_t rows_size(const Frame *frame, int mcu_rows)
{
    return ROW_MARGIN + (8 * mcu_rows * (frame->down + 2) + 2) * stride_of(frame);
}

void place_rows(Rows *rows, int mcu_rows, uint8_t *memory)
{
    size_t stride = stride_of(rows->frame);
    uint8_t *next = memory + ROW_MARGIN;
    for (int c = 0; c < 3; c++) {
        rows->planes[c] = (Plane){next, stride, 8 * mcu_rows * (c ? 1 : rows->frame->down)};
        next += rows->planes[c].rows * stride;
    }
    rows->upsampled[0] = next;
    rows->upsampled[1] = next + stride;
}

/* A row of chroma with a sample for each wanted pixel, at that pixel's place. */
INLINE const uint8_t *chroma_row(const Rows *rows, int c, int y)
{
    const Frame *frame = rows->frame;
    const Plane *plane = &rows->planes[c];
    uint8_t *out = rows->upsampled[c - 1];
    /* One sample more on each side, since the first and the last are treated as the image's edges. */
    int all = divide_up(frame->width, 2), first = clamp(rows->pixels.left / 2 - 1, all);
    int count = clamp(divide_up(rows->pixels.right, 2) + 1, all) - first;
    if (frame->channels == 1)
        return memset(out, NEUTRAL_CHROMA, frame->width);
    if (frame->across == 1)
        return row_of(plane, y);
    if (frame->down == 1) {
        upsample_across(row_of(plane, y) + first, count, out + 2 * first);
        return out;
    }
    int nearer = y / 2, farther = y % 2 ? nearer + 1 : nearer - 1;
    if (farther < 0 || farther == divide_up(frame->height, 2))
        farther = nearer;
    upsample_both_ways(row_of(plane, nearer) + first, row_of(plane, farther) + first, count, out + 2 * first);
    return out;
}

INLINE void write_row(const Rows *rows, int y)
{
    const Frame *frame = rows->frame;
    int left = rows->pixels.left, width = rows->pixels.right - left;
    const uint8_t *luma = row_of(&rows->planes[0], y) + left;
    uint8_t *out = rows->image + ((size_t)y * frame->width + left) * channels_of(rows->layout);
    if (rows->layout == GREY)
        memcpy(out, luma, width);
    else
        convert_colours(luma, chroma_row(rows, 1, y) + left, chroma_row(rows, 2, y) + left, width,
                        rows->layout, out);
}

AVX2 void write_rows(Rows *rows, int mcu_rows)
{
    const Frame *frame = rows->frame;
    int waiting = frame->down == 2; /* The last row of pixels needs chroma from the next row of MCUs. */
    int ready = mcu_rows == frame->mcus_down ? frame->height : 8 * frame->down * mcu_rows - waiting;
    for (; rows->next < ready && rows->next < rows->pixels.bottom; rows->next++)
        write_row(rows, rows->next);
}

#endif
