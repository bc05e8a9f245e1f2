/* Building the tables of huffman.h from a file's definitions. */
#include "huffman.h"

#ifdef HAVE_DECODER

static int definition_size(const uint8_t *definition)
{
    int size = MAX_CODE_LENGTH;
    for (int i = 0; i < MAX_CODE_LENGTH; i++)
        size += definition[i];
    return size;
}

bool has_codes(const uint8_t *definition, const Codes *codes)
{
    return codes->size == definition_size(definition) && !memcmp(codes->definition, definition, codes->size);
}

bool assign_codes(const uint8_t *definition, bool ac, Codes *codes)
{
    int code = 0, place = MAX_CODE_LENGTH;
    codes->size = 0;
    for (int length = 1; length <= MAX_CODE_LENGTH; length++, code *= 2) {
        codes->offsets[length - 1] = place - code;
        code += definition[length - 1];
        place += definition[length - 1];
        if (code >= 1 << length)
            return false;
        codes->ends[length - 1] = code << (MAX_CODE_LENGTH - length);
    }
    for (int i = MAX_CODE_LENGTH; i < place && !ac; i++)
        if (definition[i] > 15)
            return false;
    memcpy(codes->definition, definition, place);
    codes->size = place;
    return true;
}

/* For each index, the symbol that it starts with, and how many of its bits are needed to know that. */
INLINE void index_symbols(const Codes *codes, bool ac, int index_bits, Symbol *symbols, uint8_t *needs)
{
    memset(symbols, 0, sizeof(Symbol) << index_bits);
    memset(needs, UINT8_MAX, 1 << index_bits);
    const uint8_t *meaning = codes->definition + MAX_CODE_LENGTH;
    for (int length = 1, code = 0; length <= index_bits; length++, code *= 2) {
        int span = 1 << (index_bits - length);
        for (int left = codes->definition[length - 1]; left > 0; left--, code++, meaning++) {
            int need = length + (*meaning % 16 != 0);
            Symbol negative = make_symbol(ac, code, length, *meaning, false);
            Symbol positive = make_symbol(ac, code, length, *meaning, true);
            if (need > index_bits || negative.length == 0 || negative.length > MAX_LOOKUP_LENGTH)
                continue;
            for (int i = 0; i < span / 2; i++)
                symbols[code * span + i] = negative;
            for (int i = span / 2; i < span; i++)
                symbols[code * span + i] = positive;
            memset(needs + code * span, need, span);
        }
    }
}

AVX2 bool build_dc_table(const uint8_t *definition, DcTable *table)
{
    uint8_t needs[1 << DC_BITS];
    if (has_codes(definition, &table->codes))
        return true;
    if (!assign_codes(definition, false, &table->codes))
        return false;
    index_symbols(&table->codes, false, DC_BITS, table->symbols, needs);
    return true;
}

INLINE Lookup alone(Symbol symbol)
{
    int step = symbol.length ? symbol.step : NOT_IN_TABLE;
    return (Lookup){step, step, symbol.length, 64 - symbol.length, 0, symbol.bias};
}

INLINE Lookup together(Symbol first, unsigned first_bits, Symbol second)
{
    return (Lookup){
        .first_step = first.step,
        .step = first.step + second.step,
        .first_length = first.length,
        .shift = 64 - first.length - second.length,
        .first_value = first_bits + first.bias,
        .bias = second.bias - (first_bits << second.length),
    };
}

AVX2 bool build_ac_table(const uint8_t *definition, AcTable *table)
{
    Symbol symbols[1 << AC_BITS];
    uint8_t needs[1 << AC_BITS];
    if (has_codes(definition, &table->codes))
        return true;
    if (!assign_codes(definition, true, &table->codes))
        return false;
    index_symbols(&table->codes, true, AC_BITS, symbols, needs);
    for (unsigned index = 0; index < 1 << AC_BITS; index++) {
        Symbol first = symbols[index];
        unsigned rest = (index << first.length) % (1 << AC_BITS);
        Symbol second = symbols[rest];
        int spare = AC_BITS - first.length;
        if (first.step != END_OF_BLOCK && needs[rest] <= spare &&
            first.length + second.length <= MAX_LOOKUP_LENGTH) {
            table->lookups[index] = together(first, index >> spare, second);
            table->lengths[index] = first.length + second.length;
        } else {
            table->lookups[index] = alone(first);
            table->lengths[index] = first.length;
        }
    }
    return true;
}

#endif
