/* From the bytes of the scan to quantised coefficients. */
#include "huffman.h"

#ifdef HAVE_DECODER

/* Copies up to the first 0xFF, and returns its distance; or the distance to `end`. */
INLINE size_t copy_plain_bytes(const uint8_t *from, const uint8_t *end, uint8_t *to)
{
    size_t done = 0, size = end - from;
    for (; done + 32 <= size; done += 32) {
        __m256i bytes = _mm256_loadu_si256((const __m256i *)(from + done));
        _mm256_storeu_si256((__m256i *)(to + done), bytes);
        unsigned found = _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(-1)));
        if (found)
            return done + __builtin_ctz(found);
    }
    for (; done < size && from[done] != 0xFF; done++)
        to[done] = from[done];
    return done;
}

/* Copies from `from` to the next marker, which must be `marker`. Returns what follows that, or NULL. */
INLINE const uint8_t *copy_interval(Reader *reader, const uint8_t *from, const uint8_t *end, int marker,
                                    uint8_t *copy)
{
    for (uint8_t *to = copy;; from += 2) {
        size_t plain = copy_plain_bytes(from, end, to);
        from += plain;
        to += plain;
        if (end - from < 2)
            return NULL;
        if (from[1] != 0) {
            *reader = (Reader){.next = copy, .end = to};
            return from[1] == marker ? from + 2 : NULL;
        }
        *to++ = 0xFF;
    }
}

Intervals intervals_of(const Frame *frame, uint8_t *copy)
{
    return (Intervals){frame, frame->scan, copy, .mcus_left = frame->mcus_across * frame->mcus_down};
}

AVX2 int open_interval(Intervals *intervals, Reader *reader)
{
    const Frame *frame = intervals->frame;
    bool last = frame->restart_interval == 0 || intervals->mcus_left <= frame->restart_interval;
    int marker = last ? EOI : RST0 + intervals->count++ % 8;
    int mcus = last ? intervals->mcus_left : frame->restart_interval;
    uint8_t *to = intervals->copy + intervals->copied;
    intervals->unread = copy_interval(reader, intervals->unread, frame->end, marker, to);
    if (!intervals->unread)
        return 0;
    intervals->copied = reader->end - intervals->copy;
    intervals->mcus_left -= mcus;
    return mcus;
}

AVX2 const uint8_t *copy_scan(const Frame *frame, uint8_t *copy)
{
    Intervals intervals = intervals_of(frame, copy);
    Reader reader;
    while (intervals.mcus_left > 0)
        if (!open_interval(&intervals, &reader))
            return NULL;
    return copy + intervals.copied;
}

static inline ptrdiff_t bits_left(const Reader *reader)
{
    return 8 * (reader->end - reader->next) + (ptrdiff_t)reader->count;
}

bool interval_is_spent(const Reader *reader)
{
    return bits_left(reader) >= 0 && bits_left(reader) < 8;
}

/* Afterwards all 64 bits are right, and 56 may be consumed. */
INLINE void refill(Reader *reader)
{
    uint64_t word;
    memcpy(&word, reader->next, sizeof word);
    reader->bits |= __builtin_bswap64(word) >> reader->count;
    reader->next += 7 - (reader->count >> 3);
    reader->count |= 56;
}

INLINE void consume(Reader *reader, uint64_t length)
{
    reader->bits <<= length;
    reader->count -= length;
}

INLINE int16_t take_value(Reader *reader, Symbol symbol)
{
    int16_t value = (int16_t)((reader->bits >> (64 - symbol.length)) + symbol.bias);
    consume(reader, symbol.length);
    return value;
}

/* Steps beyond the block land on the DC coefficient, which is written last. */
#define IN_TWINS(position) ((position) / 8 * 16 + SWAPPED((position) % 8))
static const uint8_t PLACES[64 + NOT_IN_TABLE] = {ZIGZAG(IN_TWINS)};

/* Whether a block may end with a step to `k`. libjpeg would put a run that is too long at 63. */
INLINE bool ends_block(size_t k)
{
    return k - 64 >= END_OF_BLOCK - 64;
}

/* Needs AC_BITS good bits in the reader. */
INLINE bool read_ac(Reader *reader, const AcTable *table, int16_t *coefficients, bool keep)
{
    size_t k = 0, first_k, index;
    for (;;) {
        /* Taking the index first keeps the refill out of the chain from one lookup to the next. */
        index = reader->bits >> (64 - AC_BITS);
        refill(reader);
#pragma GCC unroll 3
        for (int turn = 0; turn < 3; turn++) {
            const Lookup *lookup = &table->lookups[index];
            uint64_t length = table->lengths[index];
            first_k = k + lookup->first_step;
            k += lookup->step;
            if (keep) {
                coefficients[PLACES[first_k]] = (int16_t)lookup->first_value;
                coefficients[PLACES[k]] = (int16_t)((reader->bits >> (lookup->shift & 63)) + lookup->bias);
            }
            if (UNLIKELY(k >= 63))
                goto stopped;
            consume(reader, length);
            index = reader->bits >> (64 - AC_BITS);
        }
        continue;
    stopped:
        if (k < NOT_IN_TABLE) {
            /* After the last coefficient, what looked like a second symbol belongs to the next block. */
            size_t first_only = -(size_t)(first_k >= 63), both = table->lengths[index];
            consume(reader, both ^ ((both ^ table->lookups[index].first_length) & first_only));
            return ends_block(k ^ ((k ^ first_k) & first_only));
        }
        refill(reader);
        Symbol symbol = find_symbol(&table->codes, true, reader->bits);
        if (symbol.length == 0)
            return false;
        k = k - NOT_IN_TABLE + symbol.step;
        int16_t value = take_value(reader, symbol);
        if (keep)
            coefficients[PLACES[k]] = value;
        if (k >= 63)
            return ends_block(k);
    }
}

INLINE bool read_block(Reader *reader, const Block *block, bool keep)
{
    refill(reader);
    Symbol symbol = block->dc->symbols[reader->bits >> (64 - DC_BITS)];
    if (UNLIKELY(symbol.length == 0)) {
        symbol = find_symbol(&block->dc->codes, false, reader->bits);
        if (symbol.length == 0)
            return false;
    }
    int dc = *block->predictor += take_value(reader, symbol);
    if (UNLIKELY(dc != (int16_t)dc || !read_ac(reader, block->ac, block->coefficients, keep)))
        return false;
    if (keep)
        block->coefficients[0] = (int16_t)*block->predictor;
    return bits_left(reader) >= 0;
}

INLINE bool pass_blocks(Reader *reader, const Block *blocks, int count, bool keep)
{
    Reader in_registers = *reader;
    for (const Block *block = blocks; block < blocks + count; block++)
        if (UNLIKELY(!read_block(&in_registers, block, keep)))
            return false;
    *reader = in_registers;
    return true;
}

AVX2 bool read_blocks(Reader *reader, const Block *blocks, int count)
{
    return pass_blocks(reader, blocks, count, true);
}

AVX2 bool skip_blocks(Reader *reader, const Block *blocks, int count)
{
    return pass_blocks(reader, blocks, count, false);
}

#endif
