/* Filter weights equal to Pillow's.
 *
 * Every floating-point expression here has to round as Pillow's does. An algebraically equal form, such as
 * multiplying by the reciprocal of the total, changes a weight's last bit now and then. */
#include <math.h>
#include <stdlib.h>

#include "kernel.h"

static inline double triangle(double distance)
{
    return distance < 1.0 ? 1.0 - distance : 0.0;
}

/* Keys' cubic with a = -1/2. */
static inline double cubic(double distance)
{
    if (distance < 1.0)
        return (1.5 * distance - 2.5) * distance * distance + 1.0;
    if (distance < 2.0)
        return (((distance - 5.0) * distance + 8.0) * distance - 4.0) * -0.5;
    return 0.0;
}

static inline int32_t to_fixed_point(double weight)
{
    return (int32_t)(weight * (1 << WEIGHT_BITS) + copysign(0.5, weight));
}

/* Stores one output's weights. `raw` is scratch for as many doubles as it has taps. */
static void fill_output(Weights *weights, int index, int filter, double centre, double shrink, double *raw)
{
    int first = weights->origin + weights->first[index], taps = weights->taps[index];
    int32_t *whole = weights->whole + (size_t)index * weights->stride;
    SplitPair *split = weights->split + (size_t)index * (weights->stride / 2);
    double total = 0.0;
    for (int tap = 0; tap < taps; tap++) {
        double distance = fabs((first + tap - centre + 0.5) * shrink);
        raw[tap] = filter == BICUBIC ? cubic(distance) : triangle(distance);
        total += raw[tap];
    }
    /* The nearest input is at most half a pixel from the centre, so the total is positive. */
    for (int tap = 0; tap < taps; tap++) {
        int32_t weight = to_fixed_point(raw[tap] / total);
        whole[tap] = weight;
        split[tap / 2].low[tap % 2] = (int16_t)(weight & ((1 << LOW_BITS) - 1));
        split[tap / 2].high[tap % 2] = (int16_t)(weight >> LOW_BITS);
    }
}

static void find_taps(Weights *weights, int size, int start, double scale, double radius)
{
    for (int index = 0; index < weights->outputs; index++) {
        double centre = (start + index + 0.5) * scale;
        int first = (int)(centre - radius + 0.5), end = (int)(centre + radius + 0.5);
        first = first < 0 ? 0 : first;
        end = end > size ? size : end;
        if (index == 0)
            weights->origin = first;
        weights->first[index] = first - weights->origin;
        weights->taps[index] = end - first;
        weights->span = end - weights->origin;
        if (end - first > weights->max_taps)
            weights->max_taps = end - first;
    }
    weights->stride = (weights->max_taps + 1) & ~1;
}

bool weights_init(Weights *weights, int filter, int size, int new_size, int start, int outputs)
{
    double scale = (double)size / new_size;
    double stretch = scale > 1.0 ? scale : 1.0;
    size_t padded = (size_t)(outputs + GROUP - 1) / GROUP * GROUP;

    *weights = (Weights){.outputs = outputs, .first = calloc(2 * padded, sizeof(int32_t))};
    if (!weights->first)
        return false;
    weights->taps = weights->first + padded;
    find_taps(weights, size, start, scale, filter == BICUBIC ? 2.0 * stretch : stretch);

    weights->whole = calloc(padded * weights->stride, sizeof(int32_t));
    weights->split = calloc(padded * (weights->stride / 2), sizeof(SplitPair));
    double *raw = malloc(weights->stride * sizeof(double));
    bool allocated = weights->whole && weights->split && raw;
    for (int index = 0; allocated && index < outputs; index++)
        fill_output(weights, index, filter, (start + index + 0.5) * scale, 1.0 / stretch, raw);
    free(raw);
    return allocated;
}

void weights_free(Weights *weights)
{
    free(weights->first);
    free(weights->whole);
    free(weights->split);
}
