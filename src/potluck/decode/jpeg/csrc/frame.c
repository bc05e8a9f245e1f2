/* Decoding a scan from its start, two MCUs at a time, and making its index on the way. */
#include "rows.h"
#include "tables.h"

#ifdef HAVE_DECODER

typedef struct {
    const Frame *frame;
    Rows rows;
    Twins twins[MAX_MCU_BLOCKS];     /* of two MCUs: luma in rows, then chroma */
    Block blocks[2][MAX_MCU_BLOCKS]; /* for the left MCU and for the right */

    Intervals intervals;
    Reader reader;
    int mcus_left_in_interval;
    int predictors[3];

    uint8_t *index; /* NULL if none is wanted, or once it has failed */
    size_t points;  /* in the index so far */
} Decoder;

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
    return build_dc_table(components[c].dc, &tables->dc[dc]) &&
           build_ac_table(components[c].ac, &tables->ac[ac]);
}

static bool plan_blocks(Decoder *decoder, Tables *tables)
{
    const Frame *frame = decoder->frame;
    for (int c = 0, first = 0; c < frame->channels; c++) {
        int across = c ? 1 : frame->across, down = c ? 1 : frame->down;
        Block block;
        if (!prepare_component(decoder, tables, c, &block))
            return false;
        for (int side = 0; side < 2; side++)
            for (int i = 0; i < across * down; i++) {
                int x = side * across + i % across, y = i / across;
                block.coefficients = (int16_t *)&decoder->twins[first + y * across + x / 2] + x % 2 * 8;
                decoder->blocks[side][first + i] = block;
            }
        first += across * down;
    }
    return true;
}

INLINE bool reach_mcu(Decoder *decoder)
{
    if (decoder->mcus_left_in_interval > 0)
        return true;
    memset(decoder->predictors, 0, sizeof decoder->predictors);
    decoder->mcus_left_in_interval = open_interval(&decoder->intervals, &decoder->reader);
    return decoder->mcus_left_in_interval > 0;
}

INLINE bool read_mcu(Decoder *decoder, int side, bool keep)
{
    Reader *reader = &decoder->reader;
    return reach_mcu(decoder) &&
           (keep ? read_blocks : skip_blocks)(reader, decoder->blocks[side], decoder->frame->mcu_blocks) &&
           (--decoder->mcus_left_in_interval > 0 || interval_is_spent(reader));
}

INLINE bool add_point(Decoder *decoder)
{
    if (!reach_mcu(decoder))
        return false;
    Point point = {.position = 8 * (decoder->reader.next - decoder->intervals.copy) - decoder->reader.count};
    memcpy(point.predictors, decoder->predictors, sizeof point.predictors);
    if (!write_point(decoder->index, decoder->points++, point))
        decoder->index = NULL;
    return true;
}

INLINE bool transform_two_mcus(Decoder *decoder, int mcu_x, int mcu_y)
{
    const Frame *frame = decoder->frame;
    const Rows *rows = &decoder->rows;
    Twins *twins = decoder->twins;
    bool exact = true;
    for (int c = 0; c < rows->components; c++) {
        const Plane *plane = &rows->planes[c];
        int across = c ? 1 : frame->across, down = c ? 1 : frame->down;
        for (int y = 0; y < down; y++) {
            uint8_t *out = row_of(plane, 8 * (mcu_y * down + y)) + 8 * mcu_x * across;
            for (int x = 0; x < across; x++)
                exact &= inverse_dct(twins++, &rows->quantisers[c], out + 16 * x, plane->stride);
        }
    }
    if (rows->components < frame->channels)
        memset(twins, 0, 2 * sizeof *twins);
    return exact;
}

INLINE bool decode_mcu_row(Decoder *decoder, int mcu_y)
{
    const Frame *frame = decoder->frame;
    const Part *mcus = &decoder->rows.mcus;
    bool wanted = mcu_y >= mcus->top && mcu_y < mcus->bottom;
    for (int x = 0, next_point = 0; x < frame->mcus_across; x += 2) {
        if (decoder->index && x == next_point) {
            if (!add_point(decoder))
                return false;
            next_point += mcus_in_segment(frame);
        }
        bool keep = wanted && x + 1 >= mcus->left && x < mcus->right;
        bool alone = x + 1 == frame->mcus_across;
        bool read = read_mcu(decoder, 0, keep) && (alone || read_mcu(decoder, 1, keep));
        if (!read || (keep && !transform_two_mcus(decoder, x, mcu_y)))
            return false;
    }
    return true;
}

/* Damage below the wanted rows costs only the index. */
INLINE Outcome decode_rows(Decoder *decoder)
{
    int bottom = decoder->rows.mcus.bottom;
    for (int mcu_y = 0; mcu_y < (decoder->index ? decoder->frame->mcus_down : bottom); mcu_y++) {
        if (!decode_mcu_row(decoder, mcu_y))
            return mcu_y < bottom ? DECLINED : DECODED;
        write_rows(&decoder->rows, mcu_y + 1);
    }
    if (!decoder->index)
        return DECODED;
    write_checksums(decoder->frame, decoder->index);
    return INDEXED;
}

AVX2 Outcome decode_frame(const Frame *frame, Part part, Layout layout, uint8_t *out, uint8_t *index)
{
    size_t size = rows_size(frame, frame->down);
    Tables *tables = take_scratch(sizeof(Tables) + size + (frame->end - frame->scan) + READER_MARGIN);
    if (!tables)
        return DECLINED;
    uint8_t *memory = (uint8_t *)(tables + 1);
    Decoder decoder = {.frame = frame, .intervals = intervals_of(frame, memory + size), .index = index};
    plan_rows(&decoder.rows, frame, part, layout, out);
    place_rows(&decoder.rows, frame->down, memory);
    Outcome outcome = plan_blocks(&decoder, tables) ? decode_rows(&decoder) : DECLINED;
    return_scratch(tables);
    return outcome;
}

/* libjpeg fails on tables and markers. Of bad codes, and of too few or too many bits, it only warns. */
AVX2 bool is_sound(const Frame *frame)
{
    Codes codes;
    for (int c = 0; c < frame->channels; c++)
        if (!assign_codes(frame->components[c].dc, false, &codes) ||
            !assign_codes(frame->components[c].ac, true, &codes))
            return false;
    Tables *tables = take_scratch(sizeof(Tables) + (frame->end - frame->scan) + READER_MARGIN);
    if (!tables)
        return false;
    bool sound = copy_scan(frame, (uint8_t *)(tables + 1)) != NULL;
    return_scratch(tables);
    return sound;
}

#endif
