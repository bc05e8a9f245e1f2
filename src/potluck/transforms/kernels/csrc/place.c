/* Pasting an image onto a canvas of one colour, which covers padding, shifts and crops that stick out. */
#include <string.h>

#include "geometry.h"

void fill_init(Fill *fill, const uint8_t *colour, int channels)
{
    uint8_t twelve[12]; /* whole pixels, for any number of channels */
    for (int i = 0, channel = 0; i < 12; i++, channel = channel + 1 < channels ? channel + 1 : 0)
        twelve[i] = colour[channel];
    for (size_t at = 0; at < sizeof fill->pattern; at += sizeof twelve)
        memcpy(fill->pattern + at, twelve, sizeof twelve);
}

void fill_bytes(const Fill *fill, uint8_t *out, size_t length)
{
    const Fill own = *fill;
    for (; length >= sizeof own; length -= sizeof own, out += sizeof own)
        memcpy(out, &own, sizeof own);
    if (length)
        memcpy(out, fill->pattern, length);
}

void place(Pixels source, Pixels out, int left, int top, const Fill *fill)
{
    int begin = max(left, 0), end = min(left + source.width, out.width);
    int bottom = min(top + source.height, out.height);
    size_t channels = out.channels, done = 0;
    for (int y = max(top, 0); begin < end && y < bottom; y++) {
        size_t at = y * row_length(out) + begin * channels, length = (end - begin) * channels;
        if (at > done)
            fill_bytes(fill, out.data + done, at - done);
        memcpy(out.data + at, source.data + (y - top) * row_length(source) + (begin - left) * channels, length);
        done = at + length;
    }
    fill_bytes(fill, out.data + done, pixel_count(out) * channels - done);
}
