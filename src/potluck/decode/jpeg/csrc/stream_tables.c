/* Building the tables of streams.h from a file's definitions. */
#include "streams.h"

#ifdef HAVE_DECODER

/* Where a component's tables start among its entries. */
enum {
    GROUPS = 64 - GROUP_BITS,
    SINGLES = (1 << GROUP_BITS) + 2 * 64 - SINGLE_BITS,
    DC = SINGLES + (1 << SINGLE_BITS) + 64,
};

/* A code and the first bit of its value, if it has one. */
typedef struct {
    Symbol symbol;
    uint16_t bits;
    uint8_t length;
} Start;

typedef struct {
    Entry *entries;
    uint8_t *block_ends;
    int index_bits;
    int room;                  /* for leading coefficients */
    Start starts[2 * 256 + 1]; /* the shortest first, and last one that is too long for an index */
} Table;

/* Returns the place for the next. */
INLINE Start *add_start(Start *start, Symbol symbol, int bits, int length)
{
    *start = (Start){symbol, bits, length};
    return start + (symbol.length != 0);
}

INLINE void list_starts(Table *table, const Codes *codes, bool ac)
{
    Start *start = table->starts;
    const uint8_t *meaning = codes->definition + MAX_CODE_LENGTH;
    for (int length = 1, code = 0; length <= table->index_bits; length++, code *= 2) {
        int count = codes->definition[length - 1];
        for (int i = 0; i < count; i++)
            if (meaning[i] % 16 == 0)
                start = add_start(start, make_symbol(ac, code + i, length, meaning[i], 0), code + i, length);
        for (int i = 0; i < count; i++)
            for (int sign = 0; sign < 2 && meaning[i] % 16 != 0; sign++) {
                Symbol symbol = make_symbol(ac, code + i, length, meaning[i], sign);
                start = add_start(start, symbol, 2 * (code + i) + sign, length + 1);
            }
        code += count;
        meaning += count;
    }
    start->length = UINT8_MAX;
}

/* Adds a symbol to the entries whose indexes begin with `bits`, which are the symbols of `before`. */
AVX2 static void extend(const Table *table, Entry before, unsigned bits)
{
    int spare = table->index_bits - before.length;
    for (const Start *start = table->starts; start->length <= spare; start++) {
        Symbol symbol = start->symbol;
        bool ends = symbol.step == END_OF_BLOCK; /* It counts as a coefficient of 0. */
        Entry entry = before;
        entry.bias = symbol.bias - (bits << symbol.length);
        entry.length += symbol.length;
        entry.step += ends ? 1 : symbol.step;
        if (entry.length > MAX_TURN_LENGTH)
            continue;
        unsigned head = bits << start->length | start->bits, span = 1 << (spare - start->length);
        for (size_t index = head * span; index < (head + 1) * span; index++) {
            table->entries[index] = entry;
            table->block_ends[index] = ends ? 63 : 0;
        }
        int unknown = symbol.length - start->length; /* the bits of the value after its sign */
        bool can_lead = !ends && entry.step <= table->room && unknown < 7;
        if (!can_lead || symbol.length + table->starts[0].length > spare)
            continue;
        for (unsigned all = head << unknown; all < (head + 1) << unknown; all++) {
            entry.leading = before.leading | (uint32_t)(uint8_t)(all + entry.bias) << 8 * (entry.step - 1);
            extend(table, entry, all);
        }
    }
}

AVX2 static void build_table(Streams *streams, size_t first, int index_bits, int room, const Codes *codes,
                             bool ac)
{
    Table table;
    table.entries = streams->entries + first;
    table.block_ends = streams->block_ends + first;
    table.index_bits = index_bits;
    table.room = room;
    list_starts(&table, codes, ac);
    memset(table.entries, 0, sizeof(Entry) << index_bits);
    extend(&table, (Entry){0}, 0);
}

INLINE bool build_component(Streams *streams, int c, const Component *component)
{
    Codes *dc = &streams->codes[2 * c], *ac = dc + 1;
    if (!has_codes(component->dc, dc)) {
        if (!assign_codes(component->dc, false, dc))
            return false;
        build_table(streams, c * COMPONENT_ENTRIES + DC, SINGLE_BITS, 0, dc, false);
    }
    if (!has_codes(component->ac, ac)) {
        if (!assign_codes(component->ac, true, ac))
            return false;
        build_table(streams, c * COMPONENT_ENTRIES + SINGLES, SINGLE_BITS, 0, ac, true);
        build_table(streams, c * COMPONENT_ENTRIES + GROUPS, GROUP_BITS, LEADING, ac, true);
    }
    return true;
}

/* Near the end of a block, what looks like a further symbol may belong to the next block. */
INLINE void assign_tables(Streams *streams, int block, int c)
{
    uint16_t *tables = streams->tables + 64 * block - 1;
    for (int k = 0; k < 64; k++)
        tables[k] = c * COMPONENT_ENTRIES + (k == 0 ? DC : k < 64 - LEADING ? GROUPS : SINGLES);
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
