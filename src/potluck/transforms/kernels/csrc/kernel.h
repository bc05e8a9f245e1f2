/* What the parts of the kernel share. Only module*.c know Python.
 *
 * module.c checks a request, render.c walks it row by row, weights.c makes the filter weights, and a Path
 * (portable.c, avx2.c, avx512.c) does the arithmetic on single rows. Rows stay packed 8-bit pixels until they are
 * written out. */
#ifndef POTLUCK_KERNEL_H
#define POTLUCK_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_AVX2_PATH 1
#define AVX512_FEATURES "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vbmi,avx512vnni"
#endif

/* Pillow's numbers. */
enum { NEAREST, LANCZOS, BILINEAR, BICUBIC, BOX, HAMMING, MKS2013, MKS2021, FILTERS };

enum {
    LIKE_TORCH = 16, /* Added to BILINEAR or BICUBIC, for the coarser weights with which torch resizes bytes. */
    /* Keeps an offset within a row, and a sum of rounded weights times 255, inside 32 bits. */
    MAX_SIDE = 1 << 20,
    WEIGHT_BITS = 22,
    ROUNDING = 1 << (WEIGHT_BITS - 1),
    LOW_BITS = 16,
    LEVELS = 256,
    CACHE_LINE = 64,
    /* How far past the end of a row `horizontal` may write, and how far past its last padded tap read. */
    ROW_SLACK = 32,
    READ_SLACK = 128,
    /* `horizontal` may work on GROUP outputs at once. Weights are padded to a multiple of BATCH. */
    GROUP = 4,
    BATCH = 16,
    STRIP_ROWS = 16, /* The most rows that `horizontal` takes at once. */
    QUAD = 4,
    DIGITS = 3,
};

typedef enum { ISA_PORTABLE, ISA_AVX2, ISA_AVX512 } Isa;

typedef struct {
    int top, left, height, width;
} Box;

/* A resize along one axis, of the inputs between `from` and `to`. Pillow has those in single precision. */
typedef struct {
    int size, new_size;
    float from, to;
} Axis;

static inline double step_of(Axis axis)
{
    return (double)(axis.to - axis.from) / axis.new_size;
}

/* A request whose every field module.c has checked. */
typedef struct {
    const uint8_t *source;
    int source_height, source_width, channels;
    Box box;
    Axis x, y; /* within the box */
    int filter;
    Box window;
    bool flip_x, flip_y, planar, vertical_first;
    void *out;
    const float *table; /* NULL for 8-bit output */
} Request;

/* The weights of two neighbouring taps, each equal to (high << LOW_BITS) + low, for 16-bit multipliers. */
typedef struct {
    int16_t low[2], high[2];
} SplitPair;

/* The filter along one axis, for the outputs inside the window. Output i is the weighted sum of `taps[i]`
 * inputs, starting at input `origin + first[i]`. Neither end of that range falls as i rises. */
typedef struct {
    int outputs;
    int origin, span; /* the inputs that any output needs */
    int max_taps;
    int rows_at_once; /* for `horizontal`: 2, unless `prepare` makes it STRIP_ROWS */
    int stride; /* even, and at least max_taps; weights past an output's taps are zero */
    int32_t *first, *taps;
    int32_t *whole;   /* [output][stride] */
    SplitPair *split; /* [output][stride / 2] */
    /* [quad of taps][digit][output], each a signed byte of four weights. Only made for AVX-512. */
    uint32_t *digits;
    size_t digit_pitch;
    void *block; /* from malloc, for all of the above */
    void *plan;  /* from malloc, if the path's `prepare` made one */
} Weights;

/* Weights for outputs [start, start + outputs), with any filter but NEAREST. False: no memory. */
bool weights_init(Weights *weights, Isa isa, int filter, Axis axis, int start, int outputs);
/* Whether every weight of a LIKE_TORCH filter is clear of a tie, which torch's builds might round either way. */
bool rounds_clearly(Isa isa, int filter, int size, int new_size);
/* Also accepts zeroed weights. */
void weights_free(Weights *weights);

/* (level / 255 - mean) / deviation, where `lost` says how the first division rounds. */
typedef struct {
    float lost, mean, deviation;
} Normalization;

/* Where one row of the result goes. */
typedef struct {
    void *start;
    size_t plane; /* samples from one channel's plane to the next; 0 for interleaved output */
    const float *table;
    int width, channels;
    bool stream; /* the result is too large to be worth keeping in the cache */
    bool normalizes; /* `prepare_write` found that these give the table: */
    Normalization normalizations[3];
    uint8_t split[3][sizeof(float)][LEVELS]; /* the table byte by byte, if `prepare_write` wants it so */
} OutRow;

typedef struct {
    const char *name;
    Isa isa;
    bool (*supported)(void);
    /* Resizes `rows_at_once` rows, given from the weights' origin. May read horizontal_reach() bytes of each,
     * and write ROW_SLACK bytes past each result. A strip is followed in `in` by the next, to prefetch. */
    void (*horizontal)(const Weights *weights, int channels, const uint8_t *const *in, uint8_t *const *out);
    /* Blends `length` bytes of the rows into output row `index`. An odd number of rows is followed by one
     * more readable row. Like the two below, it touches nothing outside its rows. */
    void (*vertical)(const Weights *weights, int index, const uint8_t *const *rows, int length, uint8_t *out);
    void (*mirror)(const uint8_t *in, int width, int channels, uint8_t *out);
    void (*write)(const uint8_t *in, const OutRow *out);
    /* Makes streamed rows visible to other threads. May be NULL. */
    void (*finish)(void);
    /* Comes before `horizontal`, which must also work if this makes no plan. May be NULL. */
    void (*prepare)(Weights *weights, int channels);
    /* Comes before `write`. May be NULL. */
    void (*prepare_write)(OutRow *out);
} Path;

static inline int min(int a, int b)
{
    return a < b ? a : b;
}

static inline int max(int a, int b)
{
    return a > b ? a : b;
}

static inline size_t whole_lines(size_t bytes)
{
    return (bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
}

/* The first start of a cache line at or after `block`. */
static inline void *on_a_line(void *block)
{
    return (uint8_t *)block + -(uintptr_t)block % CACHE_LINE;
}

static inline size_t horizontal_reach(const Weights *weights, int channels)
{
    return (size_t)(weights->span + weights->stride) * channels + READ_SLACK;
}

extern const Path portable_path;
#ifdef HAVE_AVX2_PATH
extern const Path avx2_path, avx512_path;
#endif

/* Keeps no state, so any number of threads may call it. False: no memory. */
bool render(const Request *request, const Path *path);

#endif
