/* Filter weights equal to Pillow's, or to those that torch has for bytes.
 *
 * Every floating-point expression here has to round as Pillow's does. An algebraically equal form, such as
 * multiplying by the reciprocal of the total, changes a weight's last bit now and then. The exception is the
 * estimate of a filter with sines, which is only used where it is sure to round to the same 22 bits. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "edits.h"

/* Weights are made for BATCH outputs at once, an output to a vector lane. */
typedef double Lanes[BATCH];
#define EACH_LANE _Pragma("GCC unroll 1") for (int lane = 0; lane < BATCH; lane++)

/* An estimate is within 1e-14 of the filter, so within 1e-6 of a weight that is scaled to WEIGHT_BITS. */
#define ESTIMATE_DOUBT 1e-5

static const double SUPPORT[FILTERS] = {
    [LANCZOS] = 3, [BILINEAR] = 1, [BICUBIC] = 2, [BOX] = 0.5, [HAMMING] = 1, [MKS2013] = 2.5, [MKS2021] = 4.5,
};

/* Keys' cubic with a = -1/2. */
LOOP double cubic(double d)
{
    double inner = (1.5 * d - 2.5) * d * d + 1.0, outer = (((d - 5.0) * d + 8.0) * d - 4.0) * -0.5;
    return d < 1.0 ? inner : d < 2.0 ? outer : 0.0;
}

/* Costella's Magic Kernel Sharp, in its two versions. */
LOOP double magic_2013(double d)
{
    double weight = d < 2.5 ? -0.125 * ((d - 2.5) * (d - 2.5)) : 0.0;
    weight = d < 1.5 ? (1.0 - d) * (1.75 - d) : weight;
    return d < 0.5 ? 1.0625 - 1.75 * (d * d) : weight;
}

LOOP double magic_2021(double d)
{
    double weight = d < 4.5 ? -1.0 / 288 * ((d - 4.5) * (d - 4.5)) : 0.0;
    weight = d < 3.5 ? 1.0 / 36 * (d - 3.0) * (d - 3.75) : weight;
    weight = d < 2.5 ? 1.0 / 6 * (d - 2.0) * (65.0 / 24 - d) : weight;
    weight = d < 1.5 ? 35.0 / 36 * (d - 1.0) * (d - 239.0 / 140) : weight;
    return d < 0.5 ? 577.0 / 576 - 239.0 / 144 * (d * d) : weight;
}

static double sinc(double x)
{
    return x == 0.0 ? 1.0 : sin(x * M_PI) / (x * M_PI);
}

/* Taylor's series for sin(angle) / angle, given the square of an angle up to pi. */
LOOP double sinc_series(double square)
{
    double sum = 0.0, factor = 1.0, factors[14];
#pragma GCC unroll 14
    for (int term = 0; term < 14; factor /= -(2 * term + 2) * (2 * term + 3), term++)
        factors[term] = factor;
#pragma GCC unroll 7
    for (int term = 12; term >= 0; term -= 2)
        sum = sum * (square * square) + (factors[term] + factors[term + 1] * square);
    return sum;
}

LOOP double lanczos(double x, bool estimate)
{
    if (!estimate)
        return x >= -3.0 && x < 3.0 ? sinc(x) * sinc(x / 3) : 0.0;
    /* sin 3a = sin a (3 - 4 sin^2 a) */
    double square = x * x * (M_PI * M_PI / 9), third = sinc_series(square);
    return fabs(x) < 3.0 ? third * third * (1.0 - 4.0 / 3 * square * (third * third)) : 0.0;
}

LOOP double hamming(double d, bool estimate)
{
    /* cos 2a = 1 - 2 sin^2 a */
    double square = d * d * (M_PI * M_PI), half = sinc_series(square / 4);
    double cosine = estimate ? 1.0 - square / 2 * (half * half) : cos(d * M_PI);
    double weight = (estimate ? sinc_series(square) : sinc(d)) * (0.54f + 0.46f * cosine);
    return d == 0.0 ? 1.0 : d < 1.0 ? weight : 0.0;
}

LOOP double filter_at(int filter, double x, bool estimate)
{
    switch (filter) {
    case BILINEAR: return fabs(x) < 1.0 ? 1.0 - fabs(x) : 0.0;
    case BICUBIC: return cubic(fabs(x));
    case BOX: return (x > -0.5) & (x <= 0.5) ? 1.0 : 0.0;
    case HAMMING: return hamming(fabs(x), estimate);
    case LANCZOS: return lanczos(x, estimate);
    case MKS2013: return magic_2013(fabs(x));
    default: return magic_2021(fabs(x));
    }
}

/* A filter laid over the input. It has no weights for outputs from `end` on. */
typedef struct {
    int filter, size, end;
    int most_taps; /* no output has more */
    double from, scale, shrink, radius;
} Sampling;

static Sampling sampling_of(int filter, Axis axis, int end)
{
    double scale = step_of(axis), stretch = scale > 1.0 ? scale : 1.0;
    double radius = SUPPORT[filter & ~LIKE_TORCH] * stretch;
    int most_taps = min((int)(2.0 * radius) + 2, axis.size);
    return (Sampling){filter & ~LIKE_TORCH, axis.size, end, most_taps, axis.from, scale, 1.0 / stretch, radius};
}

LOOP double centre_of(Sampling how, int output)
{
    return how.from + (output + 0.5) * how.scale;
}

LOOP int first_of(Sampling how, int output)
{
    return max((int)(centre_of(how, output) - how.radius + 0.5), 0);
}

LOOP int taps_of(Sampling how, int output)
{
    int taps = min((int)(centre_of(how, output) + how.radius + 0.5), how.size) - first_of(how, output);
    return output < how.end ? taps : 0;
}

LOOP void weigh_with(int filter, bool estimate, Sampling how, int output, int taps, Lanes *restrict exact)
{
    Lanes centre, first, own_taps, total;
    EACH_LANE {
        centre[lane] = centre_of(how, output + lane);
        first[lane] = first_of(how, output + lane);
        own_taps[lane] = taps_of(how, output + lane);
        total[lane] = 0.0;
    }
    for (int tap = 0; tap < taps; tap++) {
        EACH_LANE {
            double weight = filter_at(filter, (first[lane] + tap - centre[lane] + 0.5) * how.shrink, estimate);
            total[lane] += exact[tap][lane] = tap < own_taps[lane] ? weight : 0.0;
        }
    }
    for (int tap = 0; tap < taps; tap++)
        EACH_LANE exact[tap][lane] /= total[lane] == 0.0 ? 1.0 : total[lane];
}

/* Stores `taps` weights for each of BATCH outputs. Returns whether they are estimates. */
LOOP bool weigh_loop(const Sampling *how, int output, int taps, Lanes *exact)
{
    switch (how->filter) {
    case BILINEAR: weigh_with(BILINEAR, false, *how, output, taps, exact); return false;
    case BICUBIC: weigh_with(BICUBIC, false, *how, output, taps, exact); return false;
    case BOX: weigh_with(BOX, false, *how, output, taps, exact); return false;
    case MKS2013: weigh_with(MKS2013, false, *how, output, taps, exact); return false;
    case MKS2021: weigh_with(MKS2021, false, *how, output, taps, exact); return false;
    case HAMMING: weigh_with(HAMMING, true, *how, output, taps, exact); return true;
    default: weigh_with(LANCZOS, true, *how, output, taps, exact); return true;
    }
}

BUILD_FOR_EACH_ISA(weigh, (const Sampling *how, int output, int taps, Lanes *exact), (how, output, taps, exact))

/* Whether every weight, scaled to `bits`, is farther than `doubt` from a tie. */
LOOP bool clear_of_ties_loop(const double *exact, size_t count, int bits, double doubt)
{
    int64_t close = 0;
    for (size_t i = 0; i < count; i++) {
        double scaled = fabs(exact[i]) * (1 << bits);
        close += fabs(scaled - (int32_t)scaled - 0.5) > doubt ? 0 : 1;
    }
    return !close;
}

BUILD_FOR_EACH_ISA(clear_of_ties, (const double *exact, size_t count, int bits, double doubt),
                   (exact, count, bits, doubt))

static double largest_weight(Isa isa, const Sampling *how, Lanes *scratch)
{
    Lanes largest = {0};
    for (int output = 0; output < how->end; output += BATCH) {
        weigh(isa, how, output, how->most_taps, scratch);
        for (int tap = 0; tap < how->most_taps; tap++)
            EACH_LANE largest[lane] = scratch[tap][lane] > largest[lane] ? scratch[tap][lane] : largest[lane];
    }
    EACH_LANE largest[0] = largest[lane] > largest[0] ? largest[lane] : largest[0];
    return largest[0];
}

/* torch keeps as many bits as let the whole axis's largest weight fit an int16. */
static int torch_bits(double largest)
{
    int bits = 0;
    while (bits < WEIGHT_BITS && 0.5 + largest * (2 << bits) < 1 << 15)
        bits++;
    return bits;
}

bool rounds_clearly(Isa isa, int filter, int size, int new_size)
{
    Sampling how = sampling_of(filter, (Axis){size, new_size, 0, (float)size}, new_size);
    Lanes *scratch = malloc(how.most_taps * sizeof(Lanes));
    if (!scratch)
        return false;
    /* Over ten times what fusing a multiply-add could change in a scaled weight. */
    double doubt = 1e-10 * max(size, new_size), largest = largest_weight(isa, &how, scratch);
    int bits = torch_bits(largest * (1 - doubt / (1 << 15)));
    bool clear = bits == torch_bits(largest * (1 + doubt / (1 << 15)));
    for (int output = 0; clear && output < new_size; output += BATCH) {
        weigh(isa, &how, output, how.most_taps, scratch);
        clear = clear_of_ties(isa, *scratch, (size_t)how.most_taps * BATCH, bits, doubt);
    }
    free(scratch);
    return clear;
}

LOOP void store_digits(int32_t (*quad)[BATCH], uint32_t *restrict out, size_t pitch)
{
    for (int digit = 0; digit < DIGITS; digit++, out += pitch) {
        EACH_LANE {
            uint32_t four = 0;
            for (int tap = 0; tap < QUAD; tap++)
                four |= ((uint32_t)(quad[tap][lane] + 0x808080) >> 8 * digit & 255) << 8 * tap;
            out[lane] = four ^ 0x80808080;
        }
    }
}

LOOP void store_pair(int32_t (*pair)[BATCH], int32_t *restrict whole, SplitPair *restrict split, size_t stride)
{
    int32_t both[BATCH][2];
    SplitPair halves[BATCH];
    EACH_LANE {
        for (int tap = 0; tap < 2; tap++) {
            both[lane][tap] = pair[tap][lane];
            halves[lane].low[tap] = (int16_t)pair[tap][lane];
            halves[lane].high[tap] = (int16_t)((pair[tap][lane] + (1 << (LOW_BITS - 1))) >> LOW_BITS);
        }
    }
    for (size_t lane = 0; lane < BATCH; lane++) {
        memcpy(whole + lane * stride, both[lane], sizeof *both);
        split[lane * (stride / 2)] = halves[lane];
    }
}

/* Rounds the weights of BATCH outputs to `bits`, and stores them with WEIGHT_BITS in each of their forms. */
LOOP bool store_block_loop(const Weights *weights, size_t index, Lanes *exact, int bits)
{
    size_t stride = weights->stride, pitch = weights->digit_pitch;
    for (size_t start = 0; start < stride; start += QUAD) {
        int32_t quad[QUAD][BATCH];
        for (int tap = 0; tap < QUAD; tap++) {
            const double *from = exact[start + tap];
            EACH_LANE {
                int32_t rounded = (int32_t)(from[lane] * (1 << bits) + copysign(0.5, from[lane]));
                quad[tap][lane] = (int32_t)((uint32_t)rounded << (WEIGHT_BITS - bits));
            }
        }
        for (size_t tap = 0; tap < QUAD && start + tap < stride; tap += 2) {
            size_t at = index * stride + start + tap;
            store_pair(quad + tap, weights->whole + at, weights->split + at / 2, stride);
        }
        if (pitch)
            store_digits(quad, weights->digits + start / QUAD * DIGITS * pitch + index, pitch);
    }
    return true;
}

BUILD_FOR_EACH_ISA(store_block, (const Weights *weights, size_t index, Lanes *exact, int bits),
                   (weights, index, exact, bits))

LOOP bool find_taps_loop(Weights *weights, const Sampling *sampling, int start, int padded)
{
    const Sampling how = *sampling;
    int32_t *restrict first = weights->first, *restrict taps = weights->taps;
    int origin = first_of(how, start), last = how.end - 1, max_taps = 0;
    for (int index = 0; index < padded; index++) {
        first[index] = first_of(how, min(start + index, last)) - origin;
        taps[index] = taps_of(how, start + index);
        max_taps = max(max_taps, taps[index]);
    }
    weights->origin = origin;
    weights->span = first_of(how, last) + taps_of(how, last) - origin;
    weights->max_taps = max_taps;
    weights->stride = (max_taps + 1) & ~1;
    return true;
}

BUILD_FOR_EACH_ISA(find_taps, (Weights *weights, const Sampling *how, int start, int padded),
                   (weights, how, start, padded))

bool weights_init(Weights *weights, Isa isa, int filter, Axis axis, int start, int outputs)
{
    Sampling how = sampling_of(filter, axis, start + outputs), all = sampling_of(filter, axis, axis.new_size);
    /* With a spare block, so that a vector can be loaded from any output. */
    size_t padded = (size_t)(outputs + BATCH - 1) / BATCH * BATCH + BATCH;
    size_t quads = (how.most_taps + QUAD - 1) / QUAD, pitch = isa == ISA_AVX512 ? padded : 0;
    size_t words = (2 + 2 * QUAD * quads) * padded + DIGITS * quads * pitch;
    *weights = (Weights){.outputs = outputs, .rows_at_once = 2, .digit_pitch = pitch};
    if (!(weights->block = malloc(CACHE_LINE + QUAD * quads * sizeof(Lanes) + words * sizeof(int32_t))))
        return false;
    Lanes *exact = on_a_line(weights->block);
    weights->first = (int32_t *)(exact + QUAD * quads);
    weights->taps = weights->first + padded;
    find_taps(isa, weights, &how, start, (int)padded);
    weights->whole = weights->taps + padded;
    weights->split = (SplitPair *)(weights->whole + padded * weights->stride);
    weights->digits = (uint32_t *)(weights->split + padded * (weights->stride / 2));

    int bits = filter & LIKE_TORCH ? torch_bits(largest_weight(isa, &all, exact)) : WEIGHT_BITS;
    int taps = weights->max_taps;
    memset(exact + taps, 0, -taps % (unsigned)QUAD * sizeof(Lanes));
    for (int index = 0; index < outputs; index += BATCH) {
        if (weigh(isa, &how, start + index, taps, exact) &&
            !clear_of_ties(isa, *exact, (size_t)taps * BATCH, bits, ESTIMATE_DOUBT))
            weigh_with(how.filter, false, how, start + index, taps, exact);
        store_block(isa, weights, index, exact, bits);
    }
    return true;
}

void weights_free(Weights *weights)
{
    free(weights->block);
    free(weights->plan);
}
