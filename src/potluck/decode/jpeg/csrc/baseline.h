/* What the decoder's files share. A function that returns false declines the file.
 *
 * Only functions marked AVX2 use AVX2 or BMI, so the module loads on any x86-64 CPU. Elsewhere they are left
 * out, and every file is declined. */
#ifndef POTLUCK_BASELINE_H
#define POTLUCK_BASELINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#define HAVE_DECODER
#include <immintrin.h>
#define AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))
#define INLINE static inline AVX2 __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)
#endif

enum {
    MAX_SIDE = 65500, /* libjpeg's limit */
    MAX_CODE_LENGTH = 16,
    MAX_DC_SIZE = 11, /* in bits */
    MAX_AC_SIZE = 10,
    MAX_MCU_BLOCKS = 6,
    RST0 = 0xD0,
    EOI = 0xD9,
};

/* Row-major position of each coefficient, in the order of the file. */
#define ZIGZAG(AT)                                                                                           \
    AT(0), AT(1), AT(8), AT(16), AT(9), AT(2), AT(3), AT(10), AT(17), AT(24), AT(32), AT(25), AT(18),        \
    AT(11), AT(4), AT(5), AT(12), AT(19), AT(26), AT(33), AT(40), AT(48), AT(41), AT(34), AT(27), AT(20),    \
    AT(13), AT(6), AT(7), AT(14), AT(21), AT(28), AT(35), AT(42), AT(49), AT(56), AT(57), AT(50), AT(43),    \
    AT(36), AT(29), AT(22), AT(15), AT(23), AT(30), AT(37), AT(44), AT(51), AT(58), AT(59), AT(52), AT(45),  \
    AT(38), AT(31), AT(39), AT(46), AT(53), AT(60), AT(61), AT(54), AT(47), AT(55), AT(62), AT(63)

/* The tables point into the file. */
typedef struct {
    const uint8_t *quantisation; /* 64 values in zigzag order, none of them 0 */
    const uint8_t *dc, *ac;      /* the number of codes of each length, then at most 256 symbols */
} Component;

typedef struct {
    int width, height, channels;
    int across, down;     /* luma blocks in an MCU */
    int mcu_blocks, mcus_across, mcus_down;
    int restart_interval; /* in MCUs; 0 for none */
    Component components[3];
    const uint8_t *start, *scan, *end; /* of the file; the scan is the first byte after the headers */
} Frame;

typedef struct {
    int top, left, bottom, right; /* the last two just outside */
} Part;

/* The samples of each pixel that is written, whatever the file has. The grey of a colour file is its luma. */
typedef enum { GREY, RGB, BGR } Layout;

static inline int channels_of(Layout layout)
{
    return layout == GREY ? 1 : 3;
}

static inline int divide_up(int value, int divisor)
{
    return (value + divisor - 1) / divisor;
}

typedef enum { DECLINED, DECODED, INDEXED /* decoded, and the index is whole */ } Outcome;

bool read_headers(const uint8_t *file, size_t size, Frame *frame);
/* Copies the APP1 segments of a file whose headers have been read, unless `out` is NULL. Returns their size. */
size_t copy_app1_segments(const uint8_t *file, const Frame *frame, uint8_t *out);

/* At least `size` bytes, aligned to 64, or NULL. They are zeros, or as an earlier call left them. */
void *take_scratch(size_t size);
void return_scratch(void *scratch);

#ifdef HAVE_DECODER

/* `out` has room for the whole image in `layout`, and holds nothing of use if the file is declined. Only
 * `part` of it is written. The scan is read as far as that takes, or to its end to fill an `index`. */
AVX2 Outcome decode_frame(const Frame *frame, Part part, Layout layout, uint8_t *out, uint8_t *index);
/* The same pixels, from only the segments that `part` needs. It is safe with any `index_size` bytes. */
AVX2 bool decode_segments(const Frame *frame, Part part, Layout layout, uint8_t *out, const uint8_t *index);
/* In bytes; 0 for a file that can't have an index. */
size_t index_size(const Frame *frame);
/* Whether the index was made from this file, and is unchanged. */
AVX2 bool index_fits(const Frame *frame, const uint8_t *index, size_t size);
/* Whether libjpeg decodes the file without an error, whatever its scan's bits mean. */
AVX2 bool is_sound(const Frame *frame);

/* The transform takes a row's coefficients in the order 0, 2, 1, 3, 4, 6, 5, 7. */
#define SWAPPED(column) ((column) / 4 * 4 + (column) % 2 * 2 + (column) / 2 % 2)

/* Two blocks that are side by side in the image, so that each has one lane of a vector. */
typedef struct {
    _Alignas(32) int16_t rows[8][2][8];
} Twins;

typedef struct {
    Twins factors;
    Twins limits; /* the largest magnitude whose product fits 16 bits */
    bool coarse;  /* whether an AC coefficient can exceed its limit */
} Quantiser;

void build_quantiser(const uint8_t *quantisation, Quantiser *quantiser);
/* Writes 8 rows of 16 samples, and leaves `twins` zeroed. */
AVX2 bool inverse_dct(Twins *twins, const Quantiser *quantiser, uint8_t *out, size_t stride);
/* The same for two blocks in zigzag order, each aligned to 32 bytes. */
AVX2 bool inverse_dct_of_zigzags(int16_t *left, int16_t *right, const Quantiser *quantiser, uint8_t *out,
                                 size_t stride);

/* Rows of samples may be read up to this many bytes beyond either end. */
enum { ROW_MARGIN = 64 };

/* Each doubles a row of `count` chroma samples, and may write up to ROW_MARGIN bytes more. The sample before
 * each input row and the one after it are overwritten. */
AVX2 void upsample_across(uint8_t *row, int count, uint8_t *out);
AVX2 void upsample_both_ways(uint8_t *nearer, uint8_t *farther, int count, uint8_t *out);
/* Writes exactly 3 * width bytes, as RGB or BGR. */
AVX2 void convert_colours(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int width, Layout layout,
                          uint8_t *out);

#endif
#endif
