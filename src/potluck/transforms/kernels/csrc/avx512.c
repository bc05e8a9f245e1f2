/* The AVX-512 path, for CPUs with VBMI and VNNI: Ice Lake, Zen 4 and later.
 *
 * One instruction multiplies four levels by four signed bytes and adds them up, so both passes take taps four
 * at a time, with each weight as three signed digits. Like the AVX2 path's halves, that is exact. */
#include "kernel.h"

#ifdef HAVE_AVX2_PATH
#include <stdlib.h>
#include <string.h>

#include "avx2.h"
#include "avx512.h"

enum {
    MOST_QUADS = 8,
    MOST_GROUPS = 1024,
};

/* Each lane has one digit of four taps' weights. */
typedef struct {
    __m512i low, middle, high;
} Digits;

/* The horizontal pass makes LANES samples at once, whatever their channels. */
typedef struct {
    int groups, quads;
    bool far; /* whether some group's taps lie in two vectors */
    int32_t offsets[MOST_GROUPS];
    __m512i vectors[]; /* for each group, which bytes are its first four taps; then its quads' Digits */
} Plan;

/* Returns how many bytes the group's first four taps span. */
WIDE int plan_group(const Weights *weights, int channels, Plan *plan, int group)
{
    __m512i *next = plan->vectors + group * (1 + DIGITS * plan->quads);
    int pixel = group * LANES / channels, start = weights->first[pixel];
    /* For each lane, its sample counted from `pixel`, and so its pixel and channel. */
    __m512i samples = _mm512_add_epi32(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15),
                                       _mm512_set1_epi32(group * LANES % channels));
    __m512i times = _mm512_set1_epi32(channels);
    __m512i pixels = channels == 3 ? _mm512_mulhi_epu16(samples, _mm512_set1_epi32(0x10000 / 3 + 1)) : samples;
    __m512i first = _mm512_permutexvar_epi32(pixels, _mm512_loadu_si512(weights->first + pixel));
    __m512i skipped = _mm512_sub_epi32(_mm512_sub_epi32(first, _mm512_set1_epi32(start)), pixels);
    __m512i at = _mm512_add_epi32(samples, _mm512_mullo_epi32(skipped, times));
    *next++ = _mm512_add_epi8(_mm512_mullo_epi32(at, _mm512_set1_epi32(0x01010101)),
                              _mm512_set1_epi32(channels * 0x03020100));
    plan->offsets[group] = start * channels;
    const uint32_t *digits = weights->digits + pixel;
    for (int i = 0; i < DIGITS * plan->quads; i++, digits += weights->digit_pitch)
        *next++ = _mm512_permutexvar_epi32(pixels, _mm512_loadu_si512(digits));
    return (weights->first[(group * LANES + LANES - 1) / channels] - start + QUAD) * channels;
}

static AVX512 void prepare(Weights *weights, int channels)
{
    int groups = (weights->outputs * channels + LANES - 1) / LANES, span = 0;
    int quads = (weights->max_taps + QUAD - 1) / QUAD;
    if (groups > MOST_GROUPS || quads > MOST_QUADS)
        return;
    if (!(weights->plan = malloc(VECTOR + sizeof(Plan) + (size_t)groups * (1 + 3 * quads) * VECTOR)))
        return;
    Plan *plan = on_a_line(weights->plan);
    plan->groups = groups, plan->quads = quads;
    for (int group = 0; group < groups; group++) {
        int own = channels == 3 ? plan_group(weights, 3, plan, group) : plan_group(weights, 1, plan, group);
        span = own > span ? own : span;
    }
    plan->far = span > VECTOR;
    if (span > 2 * VECTOR) {
        free(weights->plan);
        weights->plan = NULL;
    }
}

WIDE Digits start_sum(void)
{
    return (Digits){_mm512_set1_epi32(ROUNDING), _mm512_setzero_si512(), _mm512_setzero_si512()};
}

WIDE Digits accumulate(Digits sum, __m512i levels, Digits weights)
{
    return (Digits){_mm512_dpbusd_epi32(sum.low, levels, weights.low),
                    _mm512_dpbusd_epi32(sum.middle, levels, weights.middle),
                    _mm512_dpbusd_epi32(sum.high, levels, weights.high)};
}

WIDE __m512i join(Digits sum)
{
    __m512i upper = _mm512_add_epi32(_mm512_slli_epi32(sum.middle, 8), _mm512_slli_epi32(sum.high, 16));
    return _mm512_srai_epi32(_mm512_add_epi32(sum.low, upper), WEIGHT_BITS);
}

WIDE __m512i pick(const uint8_t *from, __m512i places, bool far)
{
    if (far)
        return _mm512_permutex2var_epi8(_mm512_loadu_si512(from), places, _mm512_loadu_si512(from + VECTOR));
    return _mm512_permutexvar_epi8(places, _mm512_loadu_si512(from));
}

WIDE void resize_rows(const Plan *plan, int quads, bool far, int channels, const uint8_t *const in[2],
                      uint8_t *const out[2])
{
    const __m512i by_row = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 0, 0, 0, 0, 0, 0, 0, 0);
    const uint8_t *in0 = in[0], *in1 = in[1];
    uint8_t *out0 = out[0], *out1 = out[1];
    const __m512i *next = plan->vectors;
    for (int group = 0, groups = plan->groups; group < groups; group++, out0 += LANES, out1 += LANES) {
        __m512i places = *next++;
        Digits upper = start_sum(), lower = upper;
        ptrdiff_t at = plan->offsets[group];
        for (int quad = 0; quad < quads; quad++, next += 3, at += QUAD * channels) {
            Digits weights = {next[0], next[1], next[2]};
            upper = accumulate(upper, pick(in0 + at, places, far), weights);
            lower = accumulate(lower, pick(in1 + at, places, far), weights);
        }
        __m512i words = _mm512_packs_epi32(join(upper), join(lower));
        __m512i levels = _mm512_permutexvar_epi32(by_row, _mm512_packus_epi16(words, words));
        store_lanes(out0, out1, _mm512_castsi512_si256(levels));
    }
}

static AVX512 void horizontal(const Weights *weights, int channels, const uint8_t *const in[2],
                              uint8_t *const out[2])
{
    const Plan *plan = weights->plan ? on_a_line(weights->plan) : NULL;
    if (!plan)
        avx2_horizontal(weights, channels, in, out);
    else if (plan->far)
        resize_rows(plan, plan->quads, true, channels, in, out);
    else if (plan->quads == 1)
        resize_rows(plan, 1, false, channels, in, out);
    else if (plan->quads == 2)
        resize_rows(plan, 2, false, channels, in, out);
    else
        resize_rows(plan, plan->quads, false, channels, in, out);
}

WIDE void blend_rows(const uint8_t *const *restrict rows, const Digits *weights, int quads, ptrdiff_t length,
                     uint8_t *restrict out)
{
    for (ptrdiff_t next = 0; next < length; next += VECTOR) {
        ptrdiff_t at = next < length - VECTOR ? next : length - VECTOR;
        Digits a = start_sum(), b = a, c = a, d = a;
        for (int quad = 0; quad < quads; quad++) {
            const uint8_t *const *four = rows + QUAD * quad;
            __m512i r0 = _mm512_loadu_si512(four[0] + at), r1 = _mm512_loadu_si512(four[1] + at);
            __m512i r2 = _mm512_loadu_si512(four[2] + at), r3 = _mm512_loadu_si512(four[3] + at);
            __m512i left01 = _mm512_unpacklo_epi8(r0, r1), right01 = _mm512_unpackhi_epi8(r0, r1);
            __m512i left23 = _mm512_unpacklo_epi8(r2, r3), right23 = _mm512_unpackhi_epi8(r2, r3);
            a = accumulate(a, _mm512_unpacklo_epi16(left01, left23), weights[quad]);
            b = accumulate(b, _mm512_unpackhi_epi16(left01, left23), weights[quad]);
            c = accumulate(c, _mm512_unpacklo_epi16(right01, right23), weights[quad]);
            d = accumulate(d, _mm512_unpackhi_epi16(right01, right23), weights[quad]);
        }
        _mm512_storeu_si512(out + at, _mm512_packus_epi16(_mm512_packs_epi32(join(a), join(b)),
                                                          _mm512_packs_epi32(join(c), join(d))));
    }
}

static AVX512 void vertical(const Weights *weights, int index, const uint8_t *const *rows, int length,
                            uint8_t *out)
{
    int taps = weights->taps[index], quads = (taps + QUAD - 1) / QUAD;
    if (length < VECTOR || quads > MOST_QUADS) {
        avx2_vertical(weights, index, rows, length, out);
        return;
    }
    const uint8_t *padded[QUAD * MOST_QUADS];
    Digits digits[MOST_QUADS];
    for (int quad = 0, tap = 0; quad < quads; quad++) {
        size_t pitch = weights->digit_pitch;
        const uint32_t *own = weights->digits + quad * DIGITS * pitch + index;
        digits[quad] = (Digits){_mm512_set1_epi32(own[0]), _mm512_set1_epi32(own[pitch]),
                                _mm512_set1_epi32(own[2 * pitch])};
        for (int i = 0; i < QUAD; i++, tap++)
            padded[tap] = rows[tap < taps ? tap : 0];
    }
    switch (quads) {
    case 1: blend_rows(padded, digits, 1, length, out); break;
    case 2: blend_rows(padded, digits, 2, length, out); break;
    default: blend_rows(padded, digits, quads, length, out);
    }
}

static bool supported(void)
{
    return avx2_path.supported() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vnni");
}

const Path avx512_path = {
    "avx512", ISA_AVX512, supported, horizontal, vertical, avx2_mirror, avx512_write, avx2_finish, prepare,
    avx512_prepare_write,
};
#endif
