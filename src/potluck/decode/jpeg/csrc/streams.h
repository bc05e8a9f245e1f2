/* Huffman decoding of several segments at once.
 *
 * In one stream of bits, each lookup waits for the one before it, and the end of each block is a mispredicted
 * branch. Here the streams take turns, and no branch depends on where a block ends: a stream's place among
 * its segment's coefficients chooses the next table.
 *
 * Damage is not looked for, since an indexed scan has none. Whatever the bits, every lookup moves on by 1 to
 * 64 + MAX_STEP places, so a stream stays inside its coefficients and within SEGMENT_MARGIN of its start. */
#ifndef POTLUCK_STREAMS_H
#define POTLUCK_STREAMS_H

#include "huffman.h"
#include "index.h"

#ifdef HAVE_DECODER

enum {
    STREAMS = 4, /* Three are 5% slower on photos, and five no faster. */
    TURNS = 4,   /* for each refill */
    MAX_TURN_LENGTH = 56 / TURNS,
    GROUP_BITS = 10, /* What 11 save, they cost to build. */
    SINGLE_BITS = 8,
    /* A component's tables: groups of AC symbols, single ones, and DC symbols. Each has 64 to spare. */
    COMPONENT_ENTRIES = (1 << GROUP_BITS) + 2 * (1 << SINGLE_BITS) + 3 * 64,
    ENTRIES = 3 * COMPONENT_ENTRIES + 2 * 64,
    LEADING = 4, /* the coefficients that all but the last symbol of a group may cover */
    MAX_STEP = LEADING + 16,
    /* The first block is empty, so that a stream has a place before its first coefficient. An empty MCU
     * follows the last block. */
    SEGMENT_END = 64 * (1 + SEGMENT_BLOCKS),
    PLACES_IN_STREAM = SEGMENT_END + 64 * MAX_MCU_BLOCKS,
    SEGMENT_MARGIN = 4 * SEGMENT_END, /* in bytes; a symbol has at most 27 bits */
};

/* A group of symbols. All but the last lie wholly within the index of the table. */
typedef struct {
    uint32_t leading; /* the next coefficients as signed bytes, with the values of all but the last symbol */
    uint16_t bias;    /* of the last symbol, as in `Symbol` */
    uint8_t length;   /* of all; 0 if the first symbol is not in the table */
    uint8_t step;     /* to the last symbol's coefficient */
} Entry;

typedef struct {
    const uint8_t *next; /* the bytes that `bits` came from */
    uint64_t bits;       /* the next ones, highest first; then a 1, and a 0 for each that was consumed */
    size_t place;        /* of the latest coefficient */
} Stream;

typedef struct {
    /* Blocks in the order of the file, each in zigzag order, with a difference for its DC coefficient. */
    _Alignas(64) int16_t coefficients[STREAMS][PLACES_IN_STREAM];
    Entry entries[ENTRIES];
    uint8_t block_ends[ENTRIES]; /* for each entry, 63 if it ends the block, or else 0 */
    /* For each place, the first entry of the table for what follows. Modulo 64, that is also the shift which
     * turns a stream's bits into an index. */
    uint16_t tables[PLACES_IN_STREAM];
    uint16_t codes_of_block[PLACES_IN_STREAM / 64]; /* which of `codes` has its DC; the next has its AC */
    Codes codes[2 * 3];
    Stream streams[STREAMS];
} Streams;

enum { END_TABLE = 3 * COMPONENT_ENTRIES + 63 }; /* has no symbols */

/* `streams` is zeroed or from an earlier call, whose tables are kept if their definitions are the same. */
AVX2 bool prepare_streams(Streams *streams, const Frame *frame);

/* All segments end at the same place, so a shorter one starts later. */
static inline int16_t *first_block(Streams *streams, int stream, int blocks)
{
    return streams->coefficients[stream] + SEGMENT_END - 64 * blocks;
}

/* The stream's coefficients are zeros, and `blocks` make whole MCUs. */
AVX2 void start_stream(Streams *streams, int stream, const uint8_t *scan, size_t position, int blocks);
/* Advances all streams until one has finished, and returns its number; or -1 at a code with no meaning. */
AVX2 int finish_any_stream(Streams *streams);
AVX2 bool finish_stream(Streams *streams, int stream);

#endif
#endif
