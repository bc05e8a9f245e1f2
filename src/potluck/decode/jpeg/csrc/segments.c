/* Decoding with an index: the segments that a part needs are dealt to the streams in the order of the file,
 * and each becomes samples as soon as its stream has finished. */
#include "rows.h"
#include "tables.h"

#ifdef HAVE_DECODER

enum { IDLE = MAX_SIDE }; /* the row of a stream that has no segment */

typedef struct {
    int row, left, mcus; /* in MCUs; it stops at the right of the part */
    Point start;
} Segment;

/* Two blocks that are side by side, among those of two MCUs. */
typedef struct {
    int component;
    int left, right; /* their first coefficients, from those of the first MCU */
    int x, y;        /* in samples */
} Pair;

typedef struct {
    const Frame *frame;
    const uint8_t *index, *scan;
    size_t scan_bits;
    Rows rows;
    int kept_rows; /* of MCUs */
    Pair pairs[MAX_MCU_BLOCKS];
    int pair_count;
    Streams *streams;
    Segment segments[STREAMS];
} Decoder;

static void plan_pairs(Decoder *decoder)
{
    const Frame *frame = decoder->frame;
    for (int c = 0, first = 0; c < decoder->rows.components; c++) {
        int across = c ? 1 : frame->across, down = c ? 1 : frame->down;
        for (int y = 0; y < down; y++)
            for (int x = 0; x < across; x++) {
                int left = x * frame->mcu_blocks + first + y * across;
                int right = left + (across == 2 ? 1 : frame->mcu_blocks);
                decoder->pairs[decoder->pair_count++] = (Pair){c, 64 * left, 64 * right, 16 * x, 8 * y};
            }
        first += across * down;
    }
}

/* Turns the DC differences into coefficients. */
INLINE void add_predictions(const Frame *frame, const Segment *segment, int16_t *block)
{
    const int *predictors = segment->start.predictors;
    int luma = predictors[0], cb = predictors[1], cr = predictors[2];
    int luma_blocks = frame->across * frame->down;
    for (int mcu = 0; mcu < segment->mcus; mcu++) {
        for (int i = 0; i < luma_blocks; i++, block += 64)
            *block = (int16_t)(luma += *block);
        if (frame->channels == 3) {
            block[0] = (int16_t)(cb += block[0]);
            block[64] = (int16_t)(cr += block[64]);
            block += 2 * 64;
        }
    }
}

/* Makes the samples of a stream that has finished, and leaves it idle. */
INLINE bool transform_segment(Decoder *decoder, int stream)
{
    const Frame *frame = decoder->frame;
    const Rows *rows = &decoder->rows;
    Segment *segment = &decoder->segments[stream];
    int block_count = segment->mcus * frame->mcu_blocks;
    int16_t *blocks = first_block(decoder->streams, stream, block_count);
    add_predictions(frame, segment, blocks);
    int unwanted = rows->mcus.left > segment->left ? (rows->mcus.left - segment->left) & ~1 : 0;
    bool exact = true;
    for (const Pair *pair = decoder->pairs; pair < decoder->pairs + decoder->pair_count; pair++) {
        int c = pair->component, width = c ? 8 : 8 * frame->across, height = c ? 8 : 8 * frame->down;
        const Plane *plane = &rows->planes[c];
        uint8_t *out = row_of(plane, segment->row * height + pair->y) + segment->left * width + pair->x;
        for (int mcu = unwanted; mcu < segment->mcus; mcu += 2) {
            int16_t *first = blocks + 64 * mcu * frame->mcu_blocks;
            exact &= inverse_dct_of_zigzags(first + pair->left, first + pair->right, &rows->quantisers[c],
                                            out + mcu * width, plane->stride);
        }
    }
    int not_zeroed = rows->components < frame->channels ? block_count : unwanted * frame->mcu_blocks;
    memset(blocks, 0, 64 * not_zeroed * sizeof *blocks);
    segment->row = IDLE;
    return exact;
}

/* Finishes the segments above a row one by one, and writes their pixels. */
INLINE bool finish_above(Decoder *decoder, int row)
{
    for (int stream = 0; stream < STREAMS; stream++)
        if (decoder->segments[stream].row < row &&
            !(finish_stream(decoder->streams, stream) && transform_segment(decoder, stream)))
            return false;
    write_rows(&decoder->rows, row);
    return true;
}

/* Returns an idle stream, after running them all if there is none; or -1. */
INLINE int free_stream(Decoder *decoder)
{
    for (int stream = 0; stream < STREAMS; stream++)
        if (decoder->segments[stream].row == IDLE)
            return stream;
    int stream = finish_any_stream(decoder->streams);
    return stream >= 0 && transform_segment(decoder, stream) ? stream : -1;
}

INLINE bool start_segment(Decoder *decoder, Segment segment)
{
    int stream = free_stream(decoder);
    if (stream < 0 || segment.start.position > decoder->scan_bits)
        return false;
    decoder->segments[stream] = segment;
    int blocks = segment.mcus * decoder->frame->mcu_blocks;
    start_stream(decoder->streams, stream, decoder->scan, segment.start.position, blocks);
    return true;
}

INLINE bool decode_rows(Decoder *decoder)
{
    Part mcus = decoder->rows.mcus;
    int width = mcus_in_segment(decoder->frame), across = segments_across(decoder->frame);
    for (int stream = 0; stream < STREAMS; stream++)
        decoder->segments[stream].row = IDLE;
    for (int row = mcus.top; row < mcus.bottom; row++) {
        /* This row overwrites an earlier one, whose last pixels may need the row after that. */
        if (!finish_above(decoder, row - decoder->kept_rows + 2))
            return false;
        for (int column = mcus.left / width; column * width < mcus.right; column++) {
            int left = column * width, count = mcus.right - left < width ? mcus.right - left : width;
            Point start = read_point(decoder->index, (size_t)row * across + column);
            if (!start_segment(decoder, (Segment){row, left, count, start}))
                return false;
        }
    }
    return finish_above(decoder, mcus.bottom);
}

AVX2 bool decode_segments(const Frame *frame, Part part, Layout layout, uint8_t *out, const uint8_t *index)
{
    Decoder decoder = {.frame = frame, .index = index};
    plan_rows(&decoder.rows, frame, part, layout, out);
    plan_pairs(&decoder);
    /* Enough rows that a slow stream seldom holds up the others. */
    bool wide = decoder.rows.mcus.right - decoder.rows.mcus.left > STREAMS * mcus_in_segment(frame);
    decoder.kept_rows = wide ? 4 : 8;
    size_t size = rows_size(frame, decoder.kept_rows);
    Tables *tables = take_scratch(sizeof(Tables) + size + (frame->end - frame->scan) + SEGMENT_MARGIN);
    if (!tables)
        return false;
    uint8_t *memory = (uint8_t *)(tables + 1);
    place_rows(&decoder.rows, decoder.kept_rows, memory);
    const uint8_t *end = copy_scan(frame, memory + size);
    decoder.scan = memory + size;
    decoder.scan_bits = end ? 8 * (end - decoder.scan) : 0;
    decoder.streams = &tables->streams;
    bool done = end && prepare_streams(decoder.streams, frame) && decode_rows(&decoder);
    return_scratch(tables);
    return done;
}

#endif
