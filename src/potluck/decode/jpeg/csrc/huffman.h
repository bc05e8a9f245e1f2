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
/* The symbol in the highest of `bits`, of any length. */
AVX2 Symbol find_symbol(const Codes *codes, bool ac, uint64_t bits);

/* Reads one restart interval, from a copy without byte stuffing. */
typedef struct {
    uint64_t bits;       /* the next ones, highest first */
    uint64_t count;      /* how many of them come from before `next` */
    const uint8_t *next; /* in the copy */
    const uint8_t *end;  /* of the copy */
} Reader;

/* A block has at most 64 symbols of 27 bits, and the reader stops after the first that passes its end. */
enum { READER_MARGIN = 512 };

/* Copies from `from` to the next marker, which must be `marker`. Returns what follows that, or NULL. `copy`
 * has room for all up to `end`, and READER_MARGIN bytes more. */
AVX2 const uint8_t *open_interval(Reader *reader, const uint8_t *from, const uint8_t *end, int marker,
                                  uint8_t *copy);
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
