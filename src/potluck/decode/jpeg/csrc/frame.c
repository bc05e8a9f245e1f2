/* The order of the work: two MCUs at a time into rows of samples, and each row of MCUs into pixels while it
 * is still in the cache. */
#include "huffman.h"

#ifdef HAVE_DECODER

enum {
    MAX_MCU_BLOCKS = 6,
    CHROMA_REACH = 2, /* in pixels: upsampling looks at the next sample of chroma */
    NEUTRAL_CHROMA = 128,
};

/* Starts the scratch memory, so that the next file finds the tables of the last. */
typedef struct {
    AcTable ac[3];
    DcTable dc[3];
} Tables;

/* The latest rows of one component. */
typedef struct {
    uint8_t *samples;
    size_t stride;
    int rows; /* a power of two */
} Plane;

typedef struct {
    const Frame *frame;
    Layout layout;
    int mcus_across, mcus_down, mcu_blocks;
    Part pixels, mcus;               /* those that are wanted, and those that they depend on */
    Twins twins[MAX_MCU_BLOCKS];     /* of two MCUs: luma in rows, then chroma */
    Block blocks[2][MAX_MCU_BLOCKS]; /* for the left MCU and for the right */
    Quantiser quantisers[3];
    Plane planes[3];
    uint8_t *upsampled[2];

    Reader reader;
    uint8_t *interval;     /* the reader's copy */
    const uint8_t *unread; /* in the file */
    int intervals, mcus_left, mcus_left_in_interval;
    int predictors[3];
} Decoder;

static int divide_up(int value, int divisor)
{
    return (value + divisor - 1) / divisor;
}

static int clamp(int value, int most)
{
    return value < 0 ? 0 : value > most ? most : value;
}

static uint8_t *row_of(const Plane *plane, int y)
{
    return plane->samples + (y & (plane->rows - 1)) * plane->stride;
}

/* Returns the scratch memory, which the caller gives back; or NULL. */
static Tables *allocate(Decoder *decoder)
{
    const Frame *frame = decoder->frame;
    /* An odd number of cache lines, so that the rows of a block don't compete for one set. */
    size_t stride = ((divide_up(frame->width, 64) + ROW_MARGIN / 64) | 1) * 64;
    /* Upsampling downwards looks across the border between rows of MCUs, so two of those are kept. */
    int chroma_rows = 8 * frame->down, luma_rows = chroma_rows * frame->down;
    size_t rows_size = ROW_MARGIN + (luma_rows + 2 * chroma_rows + 2) * stride;
    Tables *tables = take_scratch(sizeof(Tables) + rows_size + (frame->end - frame->scan) + READER_MARGIN);
    if (!tables)
        return NULL;
    uint8_t *next = (uint8_t *)(tables + 1) + ROW_MARGIN;
    for (int c = 0; c < 3; c++) {
        decoder->planes[c] = (Plane){next, stride, c ? chroma_rows : luma_rows};
        next += decoder->planes[c].rows * stride;
    }
    decoder->upsampled[0] = next;
    decoder->upsampled[1] = next + stride;
    decoder->interval = next + 2 * stride;
    return tables;
}

/* Fills in all of `block` but its coefficients. */
static bool prepare_component(Decoder *decoder, Tables *tables, int c, Block *block)
{
    const Component *components = decoder->frame->components;
    int dc = 0, ac = 0; /* Components with one definition share one table, which spares the cache. */
    while (components[dc].dc != components[c].dc)
        dc++;
    while (components[ac].ac != components[c].ac)
        ac++;
    *block = (Block){&tables->dc[dc], &tables->ac[ac], &decoder->predictors[c], NULL};
    build_quantiser(components[c].quantisation, &decoder->quantisers[c]);
    return build_dc_table(components[c].dc, &tables->dc[dc]) &&
           build_ac_table(components[c].ac, &tables->ac[ac]);
}

static bool plan_blocks(Decoder *decoder, Tables *tables)
{
    const Frame *frame = decoder->frame;
    for (int c = 0; c < frame->channels; c++) {
        int across = c ? 1 : frame->across, down = c ? 1 : frame->down, first = decoder->mcu_blocks;
        Block block;
        if (!prepare_component(decoder, tables, c, &block))
            return false;
        for (int side = 0; side < 2; side++)
            for (int i = 0; i < across * down; i++) {
                int x = side * across + i % across, y = i / across;
                block.coefficients = (int16_t *)&decoder->twins[first + y * across + x / 2] + x % 2 * 8;
                decoder->blocks[side][first + i] = block;
            }
        decoder->mcu_blocks += across * down;
    }
    return true;
}

static bool start_interval(Decoder *decoder)
{
    int interval = decoder->frame->restart_interval;
    bool last = interval == 0 || decoder->mcus_left <= interval;
    int marker = last ? EOI : RST0 + decoder->intervals++ % 8;
    decoder->mcus_left_in_interval = last ? decoder->mcus_left : interval;
    decoder->mcus_left -= decoder->mcus_left_in_interval;
    memset(decoder->predictors, 0, sizeof decoder->predictors);
    decoder->unread =
        open_interval(&decoder->reader, decoder->unread, decoder->frame->end, marker, decoder->interval);
    return decoder->unread != NULL;
}

INLINE bool read_mcu(Decoder *decoder, int side, bool keep)
{
    if (decoder->mcus_left_in_interval == 0 && !start_interval(decoder))
        return false;
    if (!(keep ? read_blocks : skip_blocks)(&decoder->reader, decoder->blocks[side], decoder->mcu_blocks))
        return false;
    return --decoder->mcus_left_in_interval > 0 || interval_is_spent(&decoder->reader);
}

INLINE bool transform_two_mcus(Decoder *decoder, int mcu_x, int mcu_y)
{
    const Frame *frame = decoder->frame;
    Twins *twins = decoder->twins;
    bool exact = true;
    int wanted = decoder->layout == GREY ? 1 : frame->channels;
    for (int c = 0; c < wanted; c++) {
        const Plane *plane = &decoder->planes[c];
        int across = c ? 1 : frame->across, down = c ? 1 : frame->down;
        for (int y = 0; y < down; y++) {
            uint8_t *out = row_of(plane, 8 * (mcu_y * down + y)) + 8 * mcu_x * across;
            for (int x = 0; x < across; x++)
                exact &= inverse_dct(twins++, &decoder->quantisers[c], out + 16 * x, plane->stride);
        }
    }
    if (wanted < frame->channels)
        memset(twins, 0, 2 * sizeof *twins);
    return exact;
}

INLINE bool decode_mcu_row(Decoder *decoder, int mcu_y)
{
    const Part *mcus = &decoder->mcus;
    for (int x = 0; x < decoder->mcus_across; x += 2) {
        bool keep = mcu_y >= mcus->top && x + 1 >= mcus->left && x < mcus->right;
        bool alone = x + 1 == decoder->mcus_across;
        bool read = read_mcu(decoder, 0, keep) && (alone || read_mcu(decoder, 1, keep));
        if (!read || (keep && !transform_two_mcus(decoder, x, mcu_y)))
            return false;
    }
    return true;
}

/* A row of chroma with a sample for each wanted pixel, at that pixel's place. */
INLINE const uint8_t *chroma_row(const Decoder *decoder, int c, int y)
{
    const Frame *frame = decoder->frame;
    const Plane *plane = &decoder->planes[c];
    uint8_t *out = decoder->upsampled[c - 1];
    /* One sample more on each side, since the first and the last are treated as the image's edges. */
    int all = divide_up(frame->width, 2), first = clamp(decoder->pixels.left / 2 - 1, all);
    int count = clamp(divide_up(decoder->pixels.right, 2) + 1, all) - first;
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

INLINE void write_row(const Decoder *decoder, int y, uint8_t *image)
{
    const Frame *frame = decoder->frame;
    int left = decoder->pixels.left, width = decoder->pixels.right - left;
    const uint8_t *luma = row_of(&decoder->planes[0], y) + left;
    uint8_t *out = image + ((size_t)y * frame->width + left) * channels_of(decoder->layout);
    if (decoder->layout == GREY)
        memcpy(out, luma, width);
    else
        convert_colours(luma, chroma_row(decoder, 1, y) + left, chroma_row(decoder, 2, y) + left, width,
                        decoder->layout, out);
}

INLINE bool decode_rows(Decoder *decoder, uint8_t *out)
{
    const Frame *frame = decoder->frame;
    int waiting = frame->down == 2; /* The last row of pixels needs chroma from the next row of MCUs. */
    for (int mcu_y = 0, y = decoder->pixels.top; mcu_y < decoder->mcus.bottom; mcu_y++) {
        if (!decode_mcu_row(decoder, mcu_y))
            return false;
        bool last = mcu_y + 1 == decoder->mcus_down;
        int ready = last ? frame->height : 8 * frame->down * (mcu_y + 1) - waiting;
        for (; y < ready && y < decoder->pixels.bottom; y++)
            write_row(decoder, y, out);
    }
    return true;
}

/* Returns the scratch memory, which the caller gives back; or NULL. */
static Tables *start(Decoder *decoder)
{
    const Frame *frame = decoder->frame;
    decoder->mcus_across = divide_up(frame->width, 8 * frame->across);
    decoder->mcus_down = divide_up(frame->height, 8 * frame->down);
    decoder->mcus_left = decoder->mcus_across * decoder->mcus_down;
    decoder->unread = frame->scan;
    return allocate(decoder);
}

static Part mcus_for(const Frame *frame, Part pixels)
{
    int width = 8 * frame->across, height = 8 * frame->down;
    return (Part){
        .top = clamp(pixels.top - CHROMA_REACH, frame->height) / height,
        .left = clamp(pixels.left - CHROMA_REACH, frame->width) / width,
        .bottom = divide_up(clamp(pixels.bottom + CHROMA_REACH, frame->height), height),
        .right = divide_up(clamp(pixels.right + CHROMA_REACH, frame->width), width),
    };
}

AVX2 bool decode_frame(const Frame *frame, Part part, Layout layout, uint8_t *out)
{
    Decoder decoder = {.frame = frame, .layout = layout, .pixels = part, .mcus = mcus_for(frame, part)};
    Tables *tables = start(&decoder);
    if (!tables)
        return false;
    bool done = plan_blocks(&decoder, tables) && decode_rows(&decoder, out);
    return_scratch(tables);
    return done;
}

/* libjpeg fails on tables and markers. Of bad codes, and of too few or too many bits, it only warns. */
AVX2 bool is_sound(const Frame *frame)
{
    Decoder decoder = {.frame = frame};
    Tables *tables = start(&decoder);
    if (!tables)
        return false;
    bool sound = plan_blocks(&decoder, tables);
    while (sound && decoder.mcus_left > 0)
        sound = start_interval(&decoder);
    return_scratch(tables);
    return sound;
}

#endif
