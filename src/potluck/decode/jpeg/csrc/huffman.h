/* Huffman tables, and the reader of the bits that they decode.
 *
 * A symbol is a code followed by the bits of a value, the first of which gives the sign. Once the code and
 * that bit are known, the value is all of the bits taken as one number, plus a constant: the `bias`. So an
 * index needs to cover only that much of a symbol. Values are computed modulo 2^16. */
#ifndef POTLUCK_HUFFMAN_H
#define POTLUCK_HUFFMAN_H

#include "baseline.h"

#ifdef HAVE_DECODER

enum {
    /* 11 bits are 2% faster on photos, but take longer to build than libjpeg takes over a thumbnail. */
    AC_BITS = 10,
    DC_BITS = 9,
    /* Three lookups and the index of a fourth fit in 64 bits. */
    MAX_LOOKUP_LENGTH = 18,
    /* Steps that leave the block, and can be told from each other and from a run that is too long. */
    END_OF_BLOCK = 96,
    NOT_IN_TABLE = 192,
};

typedef struct {
    uint8_t length; /* of the code and the value; 0 for no symbol */
    uint8_t step;   /* from the previous coefficient to this one, in zigzag order */
    uint16_t bias;
} Symbol;

/* One or two AC symbols. A lone symbol is also its own first, with a value that is then overwritten. */
typedef struct {
    uint8_t first_step, step; /* both from the coefficient before the lookup */
    uint8_t first_length;
    uint8_t shift; /* 64 less the length of both */
    uint16_t first_value, bias;
} Lookup;

/* Canonical codes, for symbols that are too long for an index. */
typedef struct {
    _Alignas(32) uint16_t ends[MAX_CODE_LENGTH]; /* of each length's codes, padded to 16 bits */
    int offsets[MAX_CODE_LENGTH];                /* from a code to its place in `definition` */
    uint8_t definition[MAX_CODE_LENGTH + 256];
    int size; /* of the definition; 0 while the table is not usable */
} Codes;

typedef struct {
    Codes codes;
    Symbol symbols[1 << DC_BITS];
} DcTable;

typedef struct {
    /* Apart from the rest, since the next index waits for the length alone. */
    uint8_t lengths[1 << AC_BITS];
    Lookup lookups[1 << AC_BITS];
    Codes codes;
} AcTable;

/* `table` is zeroed or from an earlier call, whose work is kept if the definition is the same. */
AVX2 bool build_dc_table(const uint8_t *definition, DcTable *table);
AVX2 bool build_ac_table(const uint8_t *definition, AcTable *table);

/* Fails where libjpeg does: on too many codes, on a code of all ones, and on a DC symbol above 15. */
bool assign_codes(const uint8_t *definition, bool ac, Codes *codes);
/* Whether `codes` were assigned from an equal definition. */
bool has_codes(const uint8_t *definition, const Codes *codes);

enum { SIXTEEN_ZEROS = 0xF0 };

/* `meaning` is the byte that the code stands for. Those that 8-bit JPEG doesn't define give no symbol. */
INLINE Symbol make_symbol(bool ac, unsigned code, int length, int meaning, bool positive)
{
    int size = meaning & 15, step = (meaning >> 4) + 1;
    if (size > (ac ? MAX_AC_SIZE : MAX_DC_SIZE))
        return (Symbol){0};
    if (ac && size == 0 && meaning != SIXTEEN_ZEROS) {
        if (meaning != 0)
            return (Symbol){0};
        step = END_OF_BLOCK;
    }
    unsigned below_zero = ((1u << size) - 1) & (positive - 1u);
    return (Symbol){length + size, step, -(code << size) - below_zero};
}

/* The symbol in the highest of `bits`, of any length. */
INLINE Symbol find_symbol(const Codes *codes, bool ac, uint64_t bits)
{
    __m256i head = _mm256_set1_epi16((short)(bits >> 48));
    __m256i ends = _mm256_load_si256((const __m256i *)codes->ends);
    __m256i passed = _mm256_cmpeq_epi16(_mm256_max_epu16(head, ends), head);
    int length = __builtin_popcount(_mm256_movemask_epi8(passed)) / 2 + 1;
    if (length > MAX_CODE_LENGTH)
        return (Symbol){0};
    int code = bits >> (64 - length);
    int meaning = codes->definition[code + codes->offsets[length - 1]];
    return make_symbol(ac, code, length, meaning, bits >> (63 - length) & 1);
}

/* Reads one restart interval, from a copy without byte stuffing. */
typedef struct {
    uint64_t bits;       /* the next ones, highest first */
    uint64_t count;      /* how many of them come from before `next` */
    const uint8_t *next; /* in the copy */
    const uint8_t *end;  /* of the copy */
} Reader;

/* A block has at most 64 symbols of 27 bits, and the reader stops after the first that passes its end. */
enum { READER_MARGIN = 512 };

/* The restart intervals of a scan, which are copied one behind the other. A scan without any is one. */
typedef struct {
    const Frame *frame;
    const uint8_t *unread; /* in the file */
    uint8_t *copy;
    size_t copied;
    int count, mcus_left;
} Intervals;

/* `copy` has room for the rest of the file, and READER_MARGIN bytes more. */
Intervals intervals_of(const Frame *frame, uint8_t *copy);
/* Copies the next interval, and returns its number of MCUs; or 0 unless it ends with the right marker. */
AVX2 int open_interval(Intervals *intervals, Reader *reader);
/* Copies all intervals, and returns the end of the copy; or NULL unless all markers are right. */
AVX2 const uint8_t *copy_scan(const Frame *frame, uint8_t *copy);
/* Whether all that is left is the padding of the last byte. */
bool interval_is_spent(const Reader *reader);

/* Where a block of an MCU comes from, and where it goes. */
typedef struct {
    const DcTable *dc;
    const AcTable *ac;
    int *predictor;
    int16_t *coefficients; /* the start of one block of a zeroed `Twins` */
} Block;

AVX2 bool read_blocks(Reader *reader, const Block *blocks, int count);
/* The same, but no coefficient is written. */
AVX2 bool skip_blocks(Reader *reader, const Block *blocks, int count);

#endif
#endif
