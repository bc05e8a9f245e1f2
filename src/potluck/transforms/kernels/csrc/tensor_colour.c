/* The colour changes of torchvision's v2 for a tensor of bytes. They are in single precision, and each operation
 * rounds where torch's does: an addition with a weight is one fused multiply-add. */
#include <math.h>

#include "edits.h"

enum { CHUNK = 512 }; /* Pixels. */

/* Planes of floats, between which the compiler vectorises far better than within packed pixels. */
typedef struct {
    float red[CHUNK], green[CHUNK], blue[CHUNK];
} Planes;

LOOP size_t chunk_at(size_t start, size_t count)
{
    return count - start < CHUNK ? count - start : CHUNK;
}

LOOP void unpack(const uint8_t *restrict rgb, size_t count, Planes *restrict out)
{
    for (size_t i = 0; i < count; i++)
        out->red[i] = rgb[3 * i], out->green[i] = rgb[3 * i + 1], out->blue[i] = rgb[3 * i + 2];
}

LOOP float larger(float a, float b)
{
    return a > b ? a : b;
}

LOOP float smaller(float a, float b)
{
    return a < b ? a : b;
}

LOOP uint8_t level_of(float value)
{
    return (uint8_t)(int32_t)smaller(larger(value, 0.0f), 255.0f);
}

LOOP void pack(const Planes *restrict planes, size_t count, uint8_t *restrict rgb)
{
    for (size_t i = 0; i < count; i++) {
        rgb[3 * i] = level_of(planes->red[i]);
        rgb[3 * i + 1] = level_of(planes->green[i]);
        rgb[3 * i + 2] = level_of(planes->blue[i]);
    }
}

/* Of a value that is not negative. */
LOOP float whole(float value)
{
    return (float)(int32_t)value;
}

LOOP float grey_of(const Planes *planes, size_t i)
{
    return whole(fmaf(planes->blue[i], 0.114f, fmaf(planes->green[i], 0.587f, planes->red[i] * 0.2989f)));
}

LOOP bool tensor_greys_loop(Pixels image, float *greys)
{
    Planes planes;
    for (size_t start = 0, count = pixel_count(image); start < count; start += CHUNK) {
        size_t length = chunk_at(start, count);
        unpack(image.data + 3 * start, length, &planes);
        for (size_t i = 0; i < length; i++)
            greys[start + i] = grey_of(&planes, i);
    }
    return true;
}

BUILD_FOR_EACH_ISA(tensor_greys, (Pixels image, float *greys), (image, greys))

LOOP bool tensor_fade_loop(Pixels image, double factor, float dull)
{
    uint8_t *levels = image.data;
    float own = (float)factor, other = (float)(1.0 - factor);
    for (size_t i = 0, count = 3 * pixel_count(image); i < count; i++)
        levels[i] = level_of(fmaf(dull, other, (float)levels[i] * own));
    return true;
}

BUILD_FOR_EACH_ISA(tensor_fade, (Pixels image, double factor, float dull), (image, factor, dull))

LOOP bool tensor_saturate_loop(Pixels image, double factor)
{
    Planes planes;
    float own = (float)factor, other = (float)(1.0 - factor);
    for (size_t start = 0, count = pixel_count(image); start < count; start += CHUNK) {
        size_t length = chunk_at(start, count);
        unpack(image.data + 3 * start, length, &planes);
        for (size_t i = 0; i < length; i++) {
            float grey = grey_of(&planes, i);
            planes.red[i] = fmaf(grey, other, planes.red[i] * own);
            planes.green[i] = fmaf(grey, other, planes.green[i] * own);
            planes.blue[i] = fmaf(grey, other, planes.blue[i] * own);
        }
        pack(&planes, length, image.data + 3 * start);
    }
    return true;
}

BUILD_FOR_EACH_ISA(tensor_saturate, (Pixels image, double factor), (image, factor))

/* Nested choices become branches, which the compiler doesn't vectorise. */
LOOP float choose(bool condition, float yes, float no)
{
    union {
        float value;
        int32_t bits;
    } a = {yes}, b = {no};
    a.bits = b.bits ^ ((a.bits ^ b.bits) & -(int32_t)condition);
    return a.value;
}

LOOP void turn_planes(Planes *planes, size_t count, float turn)
{
    const float to_unit = (float)(1.0 / 255.0), to_level = (float)(256.0 - 1e-3);
    for (size_t i = 0; i < count; i++) {
        float r = planes->red[i] * to_unit, g = planes->green[i] * to_unit, b = planes->blue[i] * to_unit;
        float high = larger(r, larger(g, b)), range = high - smaller(r, smaller(g, b));
        float depth = range / choose(range > 0.0f, high, 1.0f), span = choose(range > 0.0f, range, 1.0f);
        float behind = (high - choose(r == high, b, choose(g == high, r, g))) / span;
        float ahead = (high - choose(r == high, g, choose(g == high, b, r))) / span;
        float primary = choose(r == high, 0.0f, choose(g == high, 2.0f, 4.0f));
        float hue = (behind + primary - ahead) * (float)(1.0 / 6.0) + 1.0f;
        hue = hue - whole(hue) + turn;
        hue -= choose(hue < 0.0f, -1.0f, whole(hue));

        int32_t sixth = (int32_t)(hue * 6.0f); /* A 6 stands for 0. */
        float drop = depth * (hue * 6.0f - (float)sixth), low = 1.0f - depth;
        float middle = choose(sixth & 1, 1.0f - drop, drop + low) * high;
        float first = choose(sixth & 1, middle, high), second = choose(sixth & 1, high, middle);
        bool early = (sixth & 6) == 2, late = (sixth & 6) == 4;
        low *= high;
        planes->red[i] = choose(early, low, choose(late, second, first)) * to_level;
        planes->green[i] = choose(early, first, choose(late, low, second)) * to_level;
        planes->blue[i] = choose(early, second, choose(late, first, low)) * to_level;
    }
}

LOOP bool tensor_turn_hue_loop(Pixels image, float turn)
{
    Planes planes;
    for (size_t start = 0, count = pixel_count(image); start < count; start += CHUNK) {
        size_t length = chunk_at(start, count);
        unpack(image.data + 3 * start, length, &planes);
        turn_planes(&planes, length, turn);
        pack(&planes, length, image.data + 3 * start);
    }
    return true;
}

BUILD_FOR_EACH_ISA(tensor_turn_hue, (Pixels image, float turn), (image, turn))
