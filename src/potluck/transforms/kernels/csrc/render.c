/* Takes a request through a path's row operations.
 *
 * The image between the two passes never exists whole. Only the rows that the next output needs are held, so
 * scratch memory stays in the cache and is small enough for malloc to reuse without page faults. */
#include <stdlib.h>
#include <string.h>

#include "geometry.h"

enum {
    /* The hardware prefetcher loses track of a crop, whose rows are short and apart. */
    PREFETCH_ROWS = 6,
    PREFETCH_MAX_BYTES = 4096,
    STREAM_MIN_BYTES = 256 * 1024,
};

typedef struct {
    const Request *request;
    const Path *path;
    bool nearest, resize_x, resize_y; /* the last two are passes with weights */
    Weights x, y;

    /* The part of the source that the window depends on. */
    const uint8_t *input, *source_end;
    size_t pitch;
    int input_rows, input_bytes, prefetched;

    /* Scratch. */
    uint8_t *wide[STRIP_ROWS];   /* rows that the horizontal pass will read */
    uint8_t *narrow[STRIP_ROWS]; /* rows as wide as the window */
    uint8_t *mirrored;
    uint8_t *ring; /* the latest rows out of the horizontal pass, when the vertical one follows */
    size_t ring_pitch;
    int ring_rows;
    const uint8_t **rows; /* the vertical pass's inputs */

    OutRow out; /* last, because its tables need no zeroing */
} Run;

static inline const uint8_t *input_row(const Run *run, int row)
{
    return run->input + row * run->pitch;
}

static inline void prefetch_after(Run *run, int row)
{
    int bytes = min(run->input_bytes, PREFETCH_MAX_BYTES);
    for (int end = min(row + PREFETCH_ROWS, run->input_rows); run->prefetched < end; run->prefetched++) {
        const uint8_t *start = input_row(run, run->prefetched);
        for (int offset = 0; offset < bytes; offset += CACHE_LINE)
            __builtin_prefetch(start + offset);
        __builtin_prefetch(start + bytes - 1);
    }
}

static void write_row(Run *run, int row, const uint8_t *pixels)
{
    const Request *request = run->request;
    OutRow *out = &run->out;
    if (request->flip_x) {
        run->path->mirror(pixels, out->width, out->channels, run->mirrored);
        pixels = run->mirrored;
    }
    size_t position = request->flip_y ? request->window.height - 1 - row : row;
    size_t sample = position * out->width * (out->plane ? 1 : out->channels);
    out->start = (uint8_t *)request->out + sample * (out->table ? sizeof(float) : 1);
    run->path->write(pixels, out);
}

/* Resizes `rows_at_once` input rows from `row` on; the last row stands in for any past it. */
static void horizontal_from_input(Run *run, int row, uint8_t *const *out)
{
    int channels = run->request->channels, count = run->x.rows_at_once;
    const uint8_t *in[2 * STRIP_ROWS];
    if (count < STRIP_ROWS || row == 0)
        prefetch_after(run, row + count);
    for (int i = 0; i < 2 * count; i++)
        in[i] = input_row(run, min(row + i, run->input_rows - 1));
    /* The pass reads past the pixels it needs, which the end of the source can't allow. */
    for (int i = 0; i < count; i++)
        if ((size_t)(run->source_end - in[i]) < horizontal_reach(&run->x, channels))
            in[i] = memcpy(run->wide[i], in[i], run->input_bytes);
    run->path->horizontal(&run->x, channels, in, out);
}

static void vertical_from_input(Run *run, int row, uint8_t *out)
{
    int first = run->y.first[row], taps = run->y.taps[row];
    prefetch_after(run, first + taps);
    for (int tap = 0; tap < taps; tap++)
        run->rows[tap] = input_row(run, first + tap);
    run->rows[taps] = run->rows[0];
    run->path->vertical(&run->y, row, run->rows, run->input_bytes, out);
}

static void copy_only(Run *run)
{
    for (int row = 0; row < run->input_rows; row++) {
        prefetch_after(run, row + 1);
        write_row(run, row, input_row(run, row));
    }
}

static void horizontal_only(Run *run)
{
    for (int row = 0; row < run->input_rows; row++) {
        if (row % run->x.rows_at_once == 0)
            horizontal_from_input(run, row, run->narrow);
        write_row(run, row, run->narrow[row % run->x.rows_at_once]);
    }
}

static void vertical_only(Run *run)
{
    for (int row = 0; row < run->y.outputs; row++) {
        vertical_from_input(run, row, run->narrow[0]);
        write_row(run, row, run->narrow[0]);
    }
}

static void vertical_then_horizontal(Run *run)
{
    const uint8_t *in[2 * STRIP_ROWS];
    for (int i = 0; i < 2 * STRIP_ROWS; i++)
        in[i] = run->wide[i % STRIP_ROWS];
    for (int row = 0; row < run->y.outputs; row += run->x.rows_at_once) {
        int count = min(run->x.rows_at_once, run->y.outputs - row);
        for (int i = 0; i < count; i++)
            vertical_from_input(run, row + i, run->wide[i]);
        run->path->horizontal(&run->x, run->request->channels, in, run->narrow);
        for (int i = 0; i < count; i++)
            write_row(run, row + i, run->narrow[i]);
    }
}

static inline uint8_t *ring_row(const Run *run, int row)
{
    return run->ring + (row & (run->ring_rows - 1)) * run->ring_pitch;
}

static void horizontal_then_vertical(Run *run)
{
    int resized = 0, length = run->out.width * run->out.channels;
    for (int row = 0; row < run->y.outputs; row++) {
        int first = run->y.first[row], taps = run->y.taps[row];
        for (; resized < first + taps; resized += run->x.rows_at_once) {
            uint8_t *out[STRIP_ROWS];
            for (int i = 0; i < run->x.rows_at_once; i++)
                out[i] = ring_row(run, resized + i);
            horizontal_from_input(run, resized, out);
        }
        for (int tap = 0; tap <= taps; tap++)
            run->rows[tap] = ring_row(run, first + tap);
        run->path->vertical(&run->y, row, run->rows, length, run->narrow[0]);
        write_row(run, row, run->narrow[0]);
    }
}

static void pick_rows(Run *run, const Picker *picker, const int32_t *rows)
{
    static const Fill black;
    for (int row = 0; row < run->request->window.height; row++) {
        if (rows[row] < 0)
            fill_bytes(&black, run->narrow[0], (size_t)run->out.width * run->out.channels);
        else if (row == 0 || rows[row] != rows[row - 1])
            pick_row(picker, input_row(run, rows[row]), &black, run->narrow[0]);
        write_row(run, row, run->narrow[0]);
    }
}

static bool nearest_only(Run *run)
{
    const Request *request = run->request;
    const Box *window = &request->window;
    int32_t *columns = malloc(((size_t)window->width + window->height) * sizeof(int32_t));
    if (!columns)
        return false;
    int32_t *rows = columns + window->width;
    find_nearest(request->x.from, step_of(request->x), request->x.size, window->left, window->width, columns);
    find_nearest(request->y.from, step_of(request->y), request->y.size, window->top, window->height, rows);
    Picker picker;
    bool ready = picker_init(&picker, run->path->isa, columns, window->width, request->channels, request->x.size);
    if (ready)
        pick_rows(run, &picker, rows);
    picker_free(&picker);
    free(columns);
    return ready;
}

static bool plan_input(Run *run)
{
    const Request *request = run->request;
    const Box *box = &request->box, *window = &request->window;
    Box needed = *window;
    needed.left += (int)request->x.from;
    needed.top += (int)request->y.from;
    if (run->nearest)
        needed = (Box){0, 0, box->height, box->width};
    if (run->resize_x) {
        if (!weights_init(&run->x, run->path->isa, request->filter, request->x, window->left, window->width))
            return false;
        if (run->path->prepare)
            run->path->prepare(&run->x, request->channels);
        needed.left = run->x.origin;
        needed.width = run->x.span;
    }
    if (run->resize_y) {
        if (!weights_init(&run->y, run->path->isa, request->filter, request->y, window->top, window->height))
            return false;
        needed.top = run->y.origin;
        needed.height = run->y.span;
    }
    run->pitch = (size_t)request->source_width * request->channels;
    run->source_end = request->source + request->source_height * run->pitch;
    run->input = request->source + (box->top + needed.top) * run->pitch +
                 (size_t)(box->left + needed.left) * request->channels;
    run->input_rows = needed.height;
    run->input_bytes = needed.width * request->channels;
    return true;
}

static void plan_output(Run *run)
{
    const Request *request = run->request;
    size_t pixels = (size_t)request->window.height * request->window.width;
    run->out.plane = request->planar && request->channels > 1 ? pixels : 0;
    run->out.table = request->table;
    run->out.normalizes = false;
    run->out.width = request->window.width;
    run->out.channels = request->channels;
    run->out.stream = request->table && pixels * request->channels * sizeof(float) >= STREAM_MIN_BYTES;
}

/* Returns the block to free, or NULL. It is zeroed because padded taps read bytes that nothing wrote. */
static void *allocate_scratch(Run *run)
{
    size_t wide = run->resize_x ? whole_lines(horizontal_reach(&run->x, run->out.channels)) : 0;
    size_t narrow = whole_lines((size_t)run->out.width * run->out.channels + ROW_SLACK);
    size_t pointers = whole_lines((run->y.max_taps + 1) * sizeof *run->rows);
    int at_once = max(run->x.rows_at_once, 1);
    if (run->resize_x && run->resize_y && !run->request->vertical_first) {
        /* A power of two, with room for the rows that arrive together with an output's last tap. */
        for (run->ring_rows = 2; run->ring_rows < run->y.max_taps + at_once - 1;)
            run->ring_rows *= 2;
    }
    uint64_t bytes = CACHE_LINE + pointers + (uint64_t)at_once * (wide + narrow);
    bytes += (1 + (uint64_t)run->ring_rows) * narrow;
    uint8_t *block = bytes <= PTRDIFF_MAX ? calloc(1, (size_t)bytes) : NULL;
    if (!block)
        return NULL;
    uint8_t *next = on_a_line(block);
    run->rows = (const uint8_t **)next;
    next += pointers;
    for (int i = 0; i < at_once; i++, next += wide + narrow)
        run->wide[i] = next, run->narrow[i] = next + wide;
    run->mirrored = next;
    run->ring = run->mirrored + narrow;
    run->ring_pitch = narrow;
    return block;
}

static bool run_passes(Run *run)
{
    bool done = true;
    if (run->path->prepare_write)
        run->path->prepare_write(&run->out);
    if (run->nearest)
        done = nearest_only(run);
    else if (run->resize_x && run->resize_y)
        (run->request->vertical_first ? vertical_then_horizontal : horizontal_then_vertical)(run);
    else if (run->resize_x)
        horizontal_only(run);
    else if (run->resize_y)
        vertical_only(run);
    else
        copy_only(run);
    if (run->path->finish)
        run->path->finish();
    return done;
}

/* Whether each output lies on an input, the next after the last. */
static bool only_crops(Axis axis)
{
    return axis.from == (int)axis.from && axis.to - axis.from == axis.new_size;
}

/* Pillow skips the pass along an axis that it leaves whole. */
static bool is_whole(Axis axis)
{
    return only_crops(axis) && axis.size == axis.new_size;
}

bool render(const Request *request, const Path *path)
{
    Run run;
    memset(&run, 0, offsetof(Run, out));
    run.request = request;
    run.path = path;
    if (!only_crops(request->x) || !only_crops(request->y)) {
        run.nearest = request->filter == NEAREST;
        run.resize_x = !run.nearest && !is_whole(request->x);
        run.resize_y = !run.nearest && !is_whole(request->y);
    }
    plan_output(&run);
    void *scratch = plan_input(&run) ? allocate_scratch(&run) : NULL;
    bool done = scratch && run_passes(&run);
    free(scratch);
    weights_free(&run.x);
    weights_free(&run.y);
    return done;
}
