/* The index of a scan: the places at which decoding can start.
 *
 * Each row of MCUs is cut into segments of equal width. An index has 8 bytes for the start of each segment,
 * in the order of the file, then a checksum of the file, then one of all the bytes before it. An index is
 * made only for a scan that was read to its end without damage. */
#ifndef POTLUCK_INDEX_H
#define POTLUCK_INDEX_H

#include "baseline.h"

#ifdef HAVE_DECODER

/* At most. Shorter segments waste less beside a box, and make the index larger. */
enum { SEGMENT_BLOCKS = 36 };

typedef struct {
    size_t position; /* in bits, in the scan without its byte stuffing and restart markers */
    int predictors[3];
} Point;

/* An even number. */
static inline int mcus_in_segment(const Frame *frame)
{
    return SEGMENT_BLOCKS / frame->mcu_blocks & ~1;
}

static inline int segments_across(const Frame *frame)
{
    return divide_up(frame->mcus_across, mcus_in_segment(frame));
}

/* Fails if a number is too large for its field. */
bool write_point(uint8_t *index, size_t segment, Point point);
Point read_point(const uint8_t *index, size_t segment);
/* Completes an index whose points have all been written. */
AVX2 void write_checksums(const Frame *frame, uint8_t *index);

#endif
#endif
