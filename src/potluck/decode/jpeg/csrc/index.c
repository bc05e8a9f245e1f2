/* The bytes of an index. */
#include "index.h"

#ifdef HAVE_DECODER

enum {
    VERSION = 1, /* Starts the index's checksum. Raise it when the bytes change their meaning. */
    POINT_SIZE = 8,
    POSITION_BITS = 28,
    PREDICTOR_BITS = 12,
    PREDICTOR_BIAS = 1 << (PREDICTOR_BITS - 1),
    FILE_SUMS = 3, /* The CPU works on as many at once. */
};

typedef struct {
    uint32_t file[FILE_SUMS], index;
} Checksums;

size_t index_size(const Frame *frame)
{
    bool restarts_inside_rows = frame->restart_interval % frame->mcus_across != 0;
    if (restarts_inside_rows || frame->end - frame->scan >= 1 << (POSITION_BITS - 3))
        return 0;
    return (size_t)segments_across(frame) * frame->mcus_down * POINT_SIZE + sizeof(Checksums);
}

bool write_point(uint8_t *index, size_t segment, Point point)
{
    uint64_t fields = point.position;
    for (int c = 0; c < 3; c++) {
        uint64_t field = point.predictors[c] + PREDICTOR_BIAS;
        if (field >> PREDICTOR_BITS)
            return false;
        fields |= field << (POSITION_BITS + c * PREDICTOR_BITS);
    }
    memcpy(index + segment * POINT_SIZE, &fields, POINT_SIZE);
    return true;
}

static uint64_t word_at(const uint8_t *bytes)
{
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

Point read_point(const uint8_t *index, size_t segment)
{
    uint64_t fields = word_at(index + segment * POINT_SIZE);
    Point point = {.position = fields % (1 << POSITION_BITS)};
    fields >>= POSITION_BITS;
    for (int c = 0; c < 3; c++, fields >>= PREDICTOR_BITS)
        point.predictors[c] = (int)(fields % (1 << PREDICTOR_BITS)) - PREDICTOR_BIAS;
    return point;
}

INLINE uint32_t crc32c(uint64_t sum, const uint8_t *from, const uint8_t *end)
{
    for (; end - from >= 8; from += 8)
        sum = _mm_crc32_u64(sum, word_at(from));
    for (; from < end; from++)
        sum = _mm_crc32_u8(sum, *from);
    return sum;
}

INLINE Checksums checksums_of(const Frame *frame, const uint8_t *points, size_t size)
{
    const uint8_t *at = frame->start;
    uint64_t sums[FILE_SUMS] = {frame->end - at};
    for (; frame->end - at >= 8 * FILE_SUMS; at += 8 * FILE_SUMS)
        for (int i = 0; i < FILE_SUMS; i++)
            sums[i] = _mm_crc32_u64(sums[i], word_at(at + 8 * i));
    Checksums all = {{crc32c(sums[0], at, frame->end), sums[1], sums[2]}, 0};
    const uint8_t *of_file = (const uint8_t *)all.file;
    all.index = crc32c(crc32c(VERSION, points, points + size), of_file, of_file + sizeof all.file);
    return all;
}

AVX2 void write_checksums(const Frame *frame, uint8_t *index)
{
    size_t points_size = index_size(frame) - sizeof(Checksums);
    Checksums checksums = checksums_of(frame, index, points_size);
    memcpy(index + points_size, &checksums, sizeof checksums);
}

AVX2 bool index_fits(const Frame *frame, const uint8_t *index, size_t size)
{
    if (size == 0 || size != index_size(frame))
        return false;
    size_t points_size = size - sizeof(Checksums);
    Checksums checksums = checksums_of(frame, index, points_size);
    return memcmp(index + points_size, &checksums, sizeof checksums) == 0;
}

#endif
