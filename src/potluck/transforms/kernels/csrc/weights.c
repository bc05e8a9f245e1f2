/* Filter weights equal to Pillow's, or to those that torch has for bytes.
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

/* A resize along one axis. */
typedef struct {
    int size, new_size;
    bool cubic;
    double scale, shrink, radius;
} Axis;

static Axis axis_of(int filter, int size, int new_size)
{
    double scale = (double)size / new_size, stretch = scale > 1.0 ? scale : 1.0;
    bool is_cubic = (filter & ~LIKE_TORCH) == BICUBIC;
    return (Axis){size, new_size, is_cubic, scale, 1.0 / stretch, is_cubic ? 2.0 * stretch : stretch};
}

/* Returns how many inputs an output depends on. */
static inline int taps_of(const Axis *axis, int output, int *first)
{
    double centre = (output + 0.5) * axis->scale;
    int start = (int)(centre - axis->radius + 0.5), end = (int)(centre + axis->radius + 0.5);
    *first = start < 0 ? 0 : start;
    return (end > axis->size ? axis->size : end) - *first;
}

static double *room_for_taps(const Axis *axis)
{
    return malloc(((size_t)(2.0 * axis->radius) + 2) * sizeof(double));
}

/* Stores one output's weights, and returns their number. */
static inline int weigh(const Axis *axis, int output, double *out)
{
    int first, taps = taps_of(axis, output, &first);
    double centre = (output + 0.5) * axis->scale, total = 0.0;
    for (int tap = 0; tap < taps; tap++) {
        double distance = fabs((first + tap - centre + 0.5) * axis->shrink);
        out[tap] = axis->cubic ? cubic(distance) : triangle(distance);
        total += out[tap];
    }
    /* The nearest input is at most half a pixel from the centre, so the total is positive. */
    for (int tap = 0; tap < taps; tap++)
        out[tap] /= total;
    return taps;
}

static double largest_weight(const Axis *axis, double *scratch)
{
    double largest = 0.0;
    for (int output = 0; output < axis->new_size; output++)
        for (int tap = 0, taps = weigh(axis, output, scratch); tap < taps; tap++)
            largest = scratch[tap] > largest ? scratch[tap] : largest;
    return largest;
}

/* torch keeps as many bits as let the whole axis's largest weight fit an int16. */
static int torch_bits(double largest)
{
    int bits = 0;
    while (bits < WEIGHT_BITS && 0.5 + largest * (2 << bits) < 1 << 15)
        bits++;
    return bits;
}

bool rounds_clearly(int filter, int size, int new_size)
{
    Axis axis = axis_of(filter, size, new_size);
    double *scratch = room_for_taps(&axis);
    if (!scratch)
        return false;
    /* Over ten times what fusing a multiply-add could change in a scaled weight. */
    double doubt = 1e-10 * (size > new_size ? size : new_size), largest = largest_weight(&axis, scratch);
    int bits = torch_bits(largest * (1 - doubt / (1 << 15)));
    bool clear = bits == torch_bits(largest * (1 + doubt / (1 << 15)));
    for (int output = 0; clear && output < new_size; output++) {
        for (int tap = 0, taps = weigh(&axis, output, scratch); tap < taps; tap++) {
            double scaled = fabs(scratch[tap]) * (1 << bits);
            clear &= fabs(scaled - (int32_t)scaled - 0.5) > doubt;
        }
    }
    free(scratch);
    return clear;
}

/* Rounds one output's weights to `bits`, and stores them with WEIGHT_BITS. */
static void fill_output(Weights *weights, int index, const double *exact, int bits)
{
    int32_t *whole = weights->whole + (size_t)index * weights->stride;
    SplitPair *split = weights->split + (size_t)index * (weights->stride / 2);
    for (int tap = 0; tap < weights->taps[index]; tap++) {
        int32_t rounded = (int32_t)(exact[tap] * (1 << bits) + copysign(0.5, exact[tap]));
        int32_t weight = whole[tap] = rounded * (1 << (WEIGHT_BITS - bits));
        split[tap / 2].low[tap % 2] = (int16_t)(weight & ((1 << LOW_BITS) - 1));
        split[tap / 2].high[tap % 2] = (int16_t)(weight >> LOW_BITS);
    }
}

static void find_taps(Weights *weights, const Axis *axis, int start)
{
    for (int index = 0; index < weights->outputs; index++) {
        int first, taps = weights->taps[index] = taps_of(axis, start + index, &first);
        if (index == 0)
            weights->origin = first;
        weights->first[index] = first - weights->origin;
        weights->span = first + taps - weights->origin;
        if (taps > weights->max_taps)
            weights->max_taps = taps;
    }
    weights->stride = (weights->max_taps + 1) & ~1;
}

bool weights_init(Weights *weights, int filter, int size, int new_size, int start, int outputs)
{
    Axis axis = axis_of(filter, size, new_size);
    size_t padded = (size_t)(outputs + GROUP - 1) / GROUP * GROUP;

    *weights = (Weights){.outputs = outputs, .first = calloc(2 * padded, sizeof(int32_t))};
    if (!weights->first)
        return false;
    weights->taps = weights->first + padded;
    find_taps(weights, &axis, start);

    weights->whole = calloc(padded * weights->stride, sizeof(int32_t));
    weights->split = calloc(padded * (weights->stride / 2), sizeof(SplitPair));
    double *exact = room_for_taps(&axis);
    bool allocated = weights->whole && weights->split && exact;
    int bits = allocated && filter & LIKE_TORCH ? torch_bits(largest_weight(&axis, exact)) : WEIGHT_BITS;
    for (int index = 0; allocated && index < outputs; index++) {
        weigh(&axis, start + index, exact);
        fill_output(weights, index, exact, bits);
    }
    free(exact);
    return allocated;
}

void weights_free(Weights *weights)
{
    free(weights->first);
    free(weights->whole);
    free(weights->split);
    free(weights->plan);
}
