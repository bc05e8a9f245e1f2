/* A turn of the hue: Pillow's conversion to 8-bit HSV, an addition that wraps, and its conversion back.
 *
 * On the way there many colours lie exactly on the edge between two hues or saturations, and rounding decides
 * their side, so the operations are Pillow's. On the way back no colour is near a tie. Tests try them all. */
#include "edits.h"

enum { CHUNK = 512 }; /* Pixels. */

/* The whole part of the exact product with 255, which single precision may round up to the next level. */
LOOP int32_t level_of(float share)
{
    int32_t level = (int32_t)(share * 255.0f);
    return level - (share * 256.0f - (float)level < share);
}

LOOP uint8_t larger(uint8_t a, uint8_t b)
{
    return a > b ? a : b;
}

LOOP uint8_t smaller(uint8_t a, uint8_t b)
{
    return a < b ? a : b;
}

/* A colour's levels in order, and its hue in sixths of a turn as `corner + side * (high - middle) / range`. */
typedef struct {
    uint8_t high[CHUNK], middle[CHUNK], low[CHUNK];
    int8_t corner[CHUNK], side[CHUNK];
    uint8_t sixth[CHUNK];
} Sorted;

LOOP void sort_levels(const uint8_t *restrict rgb, size_t count, Sorted *restrict out)
{
    for (size_t i = 0; i < count; i++) {
        uint8_t r = rgb[3 * i], g = rgb[3 * i + 1], b = rgb[3 * i + 2];
        uint8_t high = larger(r, larger(g, b)), low = smaller(r, smaller(g, b));
        int8_t primary = r == high ? 0 : g == high ? 2 : 4;
        uint8_t next = r == high ? g : g == high ? b : r;
        int8_t side = next == low ? 1 : -1;
        out->high[i] = high, out->low[i] = low, out->middle[i] = (uint8_t)(r + g + b - high - low);
        out->corner[i] = (int8_t)(primary - side), out->side[i] = side;
    }
}

LOOP void turn_sorted(Sorted *colours, size_t count, int32_t turn)
{
    for (size_t i = 0; i < count; i++) {
        float high = colours->high[i], range = high - colours->low[i];
        float fall = (high - colours->middle[i]) / (range > 1.0f ? range : 1.0f);
        float sixths = colours->corner[i] + colours->side[i] * fall;
        float share = (float)((double)sixths * (1.0 / 6.0) + (double)(sixths < 0.0f ? 1.0f : 0.0f));
        float hue = (float)((level_of(share) + turn) & 255);
        float depth = high * (float)level_of(range / (high > 1.0f ? high : 1.0f));

        int32_t sixth = (int32_t)((hue * 6.0f + 0.5f) * (1.0f / 255.0f));
        float past = hue * 6.0f - (float)sixth * 255.0f;
        float drop = depth * (sixth & 1 ? past : 255.0f - past) / 65025.0f;
        colours->middle[i] = (uint8_t)(colours->high[i] - (int32_t)(drop + 0.5f));
        colours->low[i] = (uint8_t)(colours->high[i] - (int32_t)(depth * (1.0f / 255.0f) + 0.5f));
        colours->sixth[i] = (uint8_t)sixth;
    }
}

LOOP void unsort_levels(const Sorted *restrict colours, size_t count, uint8_t *restrict rgb)
{
    for (size_t i = 0; i < count; i++) {
        uint8_t high = colours->high[i], middle = colours->middle[i], low = colours->low[i];
        uint8_t sixth = colours->sixth[i] == 6 ? 0 : colours->sixth[i];
        uint8_t first = sixth & 1 ? middle : high, second = sixth & 1 ? high : middle;
        rgb[3 * i] = sixth < 2 ? first : sixth < 4 ? low : second;
        rgb[3 * i + 1] = sixth < 2 ? second : sixth < 4 ? first : low;
        rgb[3 * i + 2] = sixth < 2 ? low : sixth < 4 ? second : first;
    }
}

LOOP bool turn_hue_loop(Pixels image, uint8_t turn)
{
    size_t count = image.channels == 3 ? pixel_count(image) : 0;
    Sorted colours __attribute__((aligned(CACHE_LINE)));
    for (size_t start = 0; start < count; start += CHUNK) {
        size_t length = count - start < CHUNK ? count - start : CHUNK;
        sort_levels(image.data + 3 * start, length, &colours);
        turn_sorted(&colours, length, turn);
        unsort_levels(&colours, length, image.data + 3 * start);
    }
    return true;
}

BUILD_FOR_EACH_ISA(turn_hue, (Pixels image, uint8_t turn), (image, turn))
