/* Building the tables of streams.h from a file's definitions. */
#include "streams.h"

#ifdef HAVE_DECODER

/* Where a component's tables start among its entries. */
enum {
    PAIRS = 64 - PAIR_BITS,
    SINGLES = (1 << PAIR_BITS) + 2 * 64 - SINGLE_BITS,
    DC = SINGLES + (1 << SINGLE_BITS) + 64,
};

INLINE void put_single(Streams *streams, size_t index, Symbol symbol)
{
    bool ends = symbol.step == END_OF_BLOCK; /* It counts as a coefficient of 0. */
    int length = symbol.length <= MAX_TURN_LENGTH ? symbol.length : 0;
    streams->entries[index] = (Entry){{0}, symbol.bias, length, ends ? 1 : symbol.step};
    streams->block_ends[index] = ends ? 63 : 0;
}

INLINE void build_singles(Streams *streams, size_t table, const Codes *codes, bool ac)
{
    Symbol symbols[1 << SINGLE_BITS];
    uint8_t needs[1 << SINGLE_BITS];
    index_symbols(codes, ac, SINGLE_BITS, symbols, needs);
    for (size_t index = 0; index < 1 << SINGLE_BITS; index++)
        put_single(streams, table + index, symbols[index]);
}

INLINE void build_pairs(Streams *streams, size_t table, const Codes *codes)
{
    Symbol symbols[1 << PAIR_BITS];
    uint8_t needs[1 << PAIR_BITS];
    index_symbols(codes, true, PAIR_BITS, symbols, needs);
    for (size_t index = 0; index < 1 << PAIR_BITS;) {
        Symbol first = symbols[index];
        int spare = PAIR_BITS - first.length;
        unsigned first_bits = spare > 0 ? index >> spare : 0;
        int16_t value = (int16_t)(first_bits + first.bias);
        if (first.length == 0 || spare <= 0 || first.step > LEADING || value != (int8_t)value) {
            put_single(streams, table + index++, first);
            continue;
        }
        uint32_t leading = (uint32_t)(uint8_t)value << 8 * (first.step - 1);
        for (size_t rest = 0; rest < 1 << PAIR_BITS; rest += 1 << first.length, index++) {
            Symbol second = symbols[rest];
            if (needs[rest] > spare || first.length + second.length > MAX_TURN_LENGTH) {
                put_single(streams, table + index, first);
                continue;
            }
            bool ends = second.step == END_OF_BLOCK;
            Entry entry = {{0}, second.bias - (first_bits << second.length), first.length + second.length,
                           first.step + (ends ? 1 : second.step)};
            memcpy(entry.leading, &leading, LEADING);
            streams->entries[table + index] = entry;
            streams->block_ends[table + index] = ends ? 63 : 0;
        }
    }
}

INLINE bool build_component(Streams *streams, int c, const Component *component)
{
    Codes *dc = &streams->codes[2 * c], *ac = dc + 1;
    if (!has_codes(component->dc, dc)) {
        if (!assign_codes(component->dc, false, dc))
            return false;
        build_singles(streams, c * COMPONENT_ENTRIES + DC, dc, false);
    }
    if (!has_codes(component->ac, ac)) {
        if (!assign_codes(component->ac, true, ac))
            return false;
        build_singles(streams, c * COMPONENT_ENTRIES + SINGLES, ac, true);
        build_pairs(streams, c * COMPONENT_ENTRIES + PAIRS, ac);
    }
    return true;
}

/* Near the end of a block, what looks like a second symbol may belong to the next block. */
INLINE void assign_tables(Streams *streams, int block, int c)
{
    uint16_t *tables = streams->tables + 64 * block - 1;
    for (int k = 0; k < 64; k++)
        tables[k] = c * COMPONENT_ENTRIES + (k == 0 ? DC : k < 64 - LEADING ? PAIRS : SINGLES);
    streams->codes_of_block[block] = 2 * c;
}

AVX2 bool prepare_streams(Streams *streams, const Frame *frame)
{
    const Component *components = frame->components;
    int owners[3] = {0}; /* Components with the same definitions share tables, which spares the cache. */
    for (int c = 0; c < frame->channels; c++) {
        while (components[owners[c]].dc != components[c].dc || components[owners[c]].ac != components[c].ac)
            owners[c]++;
        if (!build_component(streams, owners[c], &components[c]))
            return false;
    }
    for (int block = SEGMENT_BLOCKS, from_last = 0; block > 0; block--) {
        int c = frame->channels - 1 - from_last;
        assign_tables(streams, block, owners[c > 0 ? c : 0]);
        from_last = from_last + 1 < frame->mcu_blocks ? from_last + 1 : 0;
    }
    for (int place = SEGMENT_END - 1; place < PLACES_IN_STREAM; place++)
        streams->tables[place] = END_TABLE;
    memset(streams->coefficients, 0, sizeof streams->coefficients);
    return true;
}

#endif
