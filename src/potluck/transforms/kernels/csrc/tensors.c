/* Conversion to float, normalisation and copying into a batch. Each operation rounds where torch's does. */
#include <string.h>

#include "tensors.h"

#ifdef HAVE_AVX2_PATH
#include <immintrin.h>
#endif

enum {
    CHUNK = 1024, /* Bytes of one plane. */
    PERIOD = 48,  /* Values. A whole number of vectors, and of pixels with any number of channels. */
};

LOOP size_t at_most(size_t count, size_t most)
{
    return count < most ? count : most;
}

LOOP void split_as(const uint8_t *restrict in, size_t count, int channels, int size, uint8_t (*restrict out)[CHUNK])
{
    for (size_t i = 0; i < count; i++)
        for (int c = 0; c < channels; c++)
            memcpy(out[c] + i * size, in + (i * channels + c) * size, size);
}

/* Takes 2 to MAX_CHANNELS channels apart. The compiler vectorises only with a constant number and size. */
LOOP void split(const uint8_t *in, size_t count, int channels, int size, uint8_t (*out)[CHUNK])
{
    if (channels == 2)
        split_as(in, count, 2, size, out);
    else if (channels == 3)
        split_as(in, count, 3, size, out);
    else
        split_as(in, count, 4, size, out);
}

LOOP void scale(const uint8_t *restrict in, size_t count, bool divide, float *restrict out)
{
    if (divide)
        for (size_t i = 0; i < count; i++)
            out[i] = (float)in[i] / 255.0f;
    else
        for (size_t i = 0; i < count; i++)
            out[i] = (float)in[i] * (float)(1.0 / 255.0);
}

LOOP bool unit_floats_loop(const uint8_t *source, Extent extent, bool divide, float *out)
{
    _Alignas(CACHE_LINE) uint8_t planes[MAX_CHANNELS][CHUNK];
    if (extent.channels == 1) {
        scale(source, extent.pixels, divide, out);
        return true;
    }
    for (size_t start = 0; start < extent.pixels; start += CHUNK) {
        size_t count = at_most(extent.pixels - start, CHUNK);
        split(source + start * extent.channels, count, extent.channels, 1, planes);
        for (int c = 0; c < extent.channels; c++)
            scale(planes[c], count, divide, out + c * extent.pixels + start);
    }
    return true;
}

BUILD_FOR_EACH_ISA(unit_floats, (const uint8_t *source, Extent extent, bool divide, float *out),
                   (source, extent, divide, out))

/* Normalises values whose means and deviations repeat after `channels`. */
LOOP void normalize_run(const float *in, size_t count, int channels, const float *mean, const float *std,
                        float *out)
{
    float means[PERIOD], stds[PERIOD];
    for (int i = 0; i < PERIOD; i++)
        means[i] = mean[i % channels], stds[i] = std[i % channels];
    size_t start = 0;
    for (; start + PERIOD <= count; start += PERIOD)
#pragma GCC ivdep
        for (size_t i = 0; i < PERIOD; i++)
            out[start + i] = (in[start + i] - means[i]) / stds[i];
    for (size_t i = 0; start + i < count; i++)
        out[start + i] = (in[start + i] - means[i]) / stds[i];
}

LOOP bool normalize_loop(const float *source, Extent extent, bool interleaved, const float *mean, const float *std,
                         float *out)
{
    int runs = interleaved ? 1 : extent.channels, channels = extent.channels / runs;
    size_t count = extent.pixels * channels;
    for (int run = 0; run < runs; run++)
        normalize_run(source + run * count, count, channels, mean + run, std + run, out + run * count);
    return true;
}

BUILD_FOR_EACH_ISA(normalize,
                   (const float *source, Extent extent, bool interleaved, const float *mean, const float *std,
                    float *out),
                   (source, extent, interleaved, mean, std, out))

#ifdef HAVE_AVX2_PATH
/* Writes the whole cache lines without reading them first. */
__attribute__((target("avx2"))) static void stream_bytes(uint8_t *out, const uint8_t *in, size_t size)
{
    size_t head = at_most(-(uintptr_t)out % CACHE_LINE, size), end = size - (size - head) % CACHE_LINE;
    memcpy(out, in, head);
    for (size_t at = head; at < end; at += sizeof(__m256i))
        _mm256_stream_si256((__m256i *)(out + at), _mm256_loadu_si256((const __m256i *)(in + at)));
    memcpy(out + end, in + end, size - end);
}
#else
#define stream_bytes memcpy
#define _mm_sfence() ((void)0)
#endif

LOOP void put(uint8_t *out, const uint8_t *in, size_t size, bool stream)
{
    if (stream)
        stream_bytes(out, in, size);
    else
        memcpy(out, in, size);
}

LOOP void put_planes(const uint8_t *source, Extent extent, int size, bool stream, uint8_t *out)
{
    _Alignas(CACHE_LINE) uint8_t planes[MAX_CHANNELS][CHUNK];
    for (size_t start = 0, plane = extent.pixels * size; start < plane; start += CHUNK) {
        size_t length = at_most(plane - start, CHUNK);
        split(source + start * extent.channels, length / size, extent.channels, size, planes);
        for (int c = 0; c < extent.channels; c++)
            put(out + c * plane + start, planes[c], length, stream);
    }
}

LOOP bool copy_items_loop(const uint8_t *source, Extent extent, int item_size, bool stream, uint8_t *out)
{
    if (extent.channels == 1)
        put(out, source, extent.pixels * item_size, stream);
    else if (item_size == 1)
        put_planes(source, extent, 1, stream, out);
    else if (item_size == 2)
        put_planes(source, extent, 2, stream, out);
    else if (item_size == 4)
        put_planes(source, extent, 4, stream, out);
    else
        put_planes(source, extent, 8, stream, out);
    return true;
}

BUILD_FOR_EACH_ISA(copy_items, (const uint8_t *source, Extent extent, int item_size, bool stream, uint8_t *out),
                   (source, extent, item_size, stream, out))

bool copy_planes(Isa isa, const uint8_t *source, Extent extent, int item_size, bool stream, uint8_t *out)
{
    stream = stream && isa != ISA_PORTABLE;
    copy_items(isa, source, extent, item_size, stream, out);
    if (stream)
        _mm_sfence();
    return true;
}
