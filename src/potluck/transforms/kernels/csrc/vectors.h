/* Vectors of VECTOR bytes, and the operations on them that are the same in every instruction set. */
#ifndef POTLUCK_VECTORS_H
#define POTLUCK_VECTORS_H

#include <string.h>

#include "colour.h"

#define OPERATION static inline TARGET __attribute__((always_inline))
#define KERNEL static TARGET

typedef uint8_t Bytes __attribute__((vector_size(VECTOR)));
typedef uint16_t Words __attribute__((vector_size(VECTOR)));
typedef float Floats __attribute__((vector_size(VECTOR)));

/* The lanes of Bytes at 16 bits each. */
typedef struct {
    Words even, odd;
} Wide;

typedef struct {
    Bytes red, green, blue;
} Rgb;

OPERATION Bytes load(const uint8_t *from)
{
    Bytes bytes;
    memcpy(&bytes, from, VECTOR);
    return bytes;
}

OPERATION void store(uint8_t *to, Bytes bytes)
{
    memcpy(to, &bytes, VECTOR);
}

OPERATION Bytes all_bytes(uint8_t value)
{
    return (Bytes){0} + value;
}

OPERATION Words all_words(uint16_t value)
{
    return (Words){0} + value;
}

OPERATION Wide widen(Bytes bytes)
{
    return (Wide){(Words)bytes & 255, (Words)bytes >> 8};
}

/* No lane may be over 255. */
OPERATION Bytes narrow(Words even, Words odd)
{
    return (Bytes)(even | odd << 8);
}

/* Runs `statement` for each VECTOR of `count` pixels, with `from` pointing into `in` and `to` into `out`. The
 * last few pixels go through a buffer, so nothing outside the two is touched. */
#define FOR_EACH_VECTOR(in, in_channels, out, out_channels, count, statement)                               \
    do {                                                                                                    \
        const uint8_t *from = (in);                                                                         \
        uint8_t *to = (out);                                                                                \
        size_t left = (count);                                                                              \
        for (; left >= VECTOR; left -= VECTOR, from += VECTOR * (in_channels), to += VECTOR * (out_channels)) \
            statement;                                                                                      \
        if (left) {                                                                                         \
            uint8_t buffer[3 * VECTOR] = {0}, *last_out = to;                                                 \
            from = to = memcpy(buffer, from, left * (in_channels));                                         \
            statement;                                                                                      \
            memcpy(last_out, buffer, left * (out_channels));                                                \
        }                                                                                                   \
    } while (0)

#define FOR_EACH_RGB(image, statement)                                                                      \
    FOR_EACH_VECTOR(image.data, 3, image.data, 3, pixel_count(image), statement)
#define FOR_EACH_SAMPLE(image, statement)                                                                   \
    FOR_EACH_VECTOR(image.data, 1, image.data, 1, sample_count(image), statement)

#endif
