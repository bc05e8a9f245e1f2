/* The operations of Pillow's ImageOps that map each level to another. */
#include "colour.h"

/* Makes the darkest level black and the brightest white. */
static void plan_stretch(int darkest, int brightest, uint8_t *table)
{
    double scale = 255.0 / (brightest - darkest), offset = -darkest * scale;
    for (int level = darkest; level <= brightest; level++)
        table[level] = (uint8_t)(int)(level * scale + offset);
}

/* Gives each level a share of the range as large as its share of the pixels. */
static void plan_equalize(const size_t *counts, size_t below_brightest, uint8_t *table)
{
    size_t step = below_brightest / 255, darker = step / 2;
    for (int level = 0; step && level < LEVELS; darker += counts[level++])
        table[level] = (uint8_t)(darker / step < 255 ? darker / step : 255);
}

static void plan_spread(const size_t *counts, size_t pixels, bool equalize, uint8_t *table)
{
    int darkest = 0, brightest = LEVELS - 1;
    for (int level = 0; level < LEVELS; level++)
        table[level] = (uint8_t)level;
    while (!counts[darkest])
        darkest++;
    while (!counts[brightest])
        brightest--;
    if (equalize)
        plan_equalize(counts, pixels - counts[brightest], table);
    else if (darkest < brightest)
        plan_stretch(darkest, brightest, table);
}

bool spread(Isa isa, Pixels image, bool equalize)
{
    size_t counts[3 * LEVELS] = {0};
    uint8_t tables[3 * LEVELS];
    histogram(image, counts);
    for (int c = 0; c < image.channels; c++)
        plan_spread(counts + c * LEVELS, pixel_count(image), equalize, tables + c * LEVELS);
    colour_kernels(isa)->point(image, tables);
    return true;
}
