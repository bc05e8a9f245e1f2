/* The colour kernels for any CPU, on the compiler's vectors. colour_kernels.h describes these operations. */
#define VECTOR 16
#define TARGET
#define KERNELS portable_colour
#define FAST_LOOK_UP true
#include "vectors.h"

#define EACH_LANE(Type, lane)                                                                               \
    Type result = {0};                                                                                      \
    _Pragma("GCC unroll 1") for (size_t i = 0; i < VECTOR / sizeof result[0]; i++)                          \
        result[i] = (lane);                                                                                 \
    return result

typedef Bytes Mask;

typedef struct {
    uint8_t levels[LEVELS];
} Table;

OPERATION Bytes larger(Bytes a, Bytes b)
{
    EACH_LANE(Bytes, a[i] > b[i] ? a[i] : b[i]);
}

OPERATION Bytes smaller(Bytes a, Bytes b)
{
    EACH_LANE(Bytes, a[i] < b[i] ? a[i] : b[i]);
}

OPERATION Mask equal(Bytes a, Bytes b)
{
    return (Mask)(a == b);
}

OPERATION Mask at_least(Bytes a, Bytes b)
{
    return (Mask)(a >= b);
}

OPERATION Bytes choose(Mask mask, Bytes yes, Bytes no)
{
    return (yes & mask) | (no & ~mask);
}

OPERATION Words high_product(Words a, Words b)
{
    EACH_LANE(Words, (uint16_t)((uint32_t)a[i] * b[i] >> 16));
}

OPERATION Words word_reciprocals(Words n)
{
    EACH_LANE(Words, (uint16_t)(int32_t)(65535.0f / n[i]));
}

OPERATION Wide reciprocals(Bytes n)
{
    return (Wide){word_reciprocals(widen(n).even), word_reciprocals(widen(n).odd)};
}

OPERATION Bytes bit_at(const uint8_t *bits, Bytes places)
{
    Bytes result = {0};
    for (int i = 0; i < VECTOR; i++)
        result[i] = bits[places[i] / 8] >> places[i] % 8 & 1;
    return result;
}

OPERATION void make_table(Table *table, const uint8_t *levels)
{
    memcpy(table->levels, levels, LEVELS);
}

OPERATION Bytes look_up(const Table *table, Bytes levels)
{
    Bytes result = {0};
    for (int i = 0; i < VECTOR; i++)
        result[i] = table->levels[levels[i]];
    return result;
}

typedef int32_t Ints __attribute__((vector_size(VECTOR)));
typedef uint32_t Unsigned __attribute__((vector_size(VECTOR)));

OPERATION Floats to_floats(Bytes bytes, int quarter)
{
    return __builtin_convertvector((Ints)bytes >> 8 * quarter & 255, Floats);
}

OPERATION Bytes to_bytes(const Floats quarters[4])
{
    Unsigned bytes = {0};
    for (int quarter = 0; quarter < 4; quarter++) {
        Ints levels = __builtin_convertvector(quarters[quarter], Ints);
        bytes |= (Unsigned)((levels | (levels > 255)) & (levels > 0) & 255) << 8 * quarter;
    }
    return (Bytes)bytes;
}

OPERATION Rgb load_rgb(const uint8_t *from)
{
    uint8_t red[VECTOR], green[VECTOR], blue[VECTOR];
    for (int i = 0; i < VECTOR; i++)
        red[i] = from[3 * i], green[i] = from[3 * i + 1], blue[i] = from[3 * i + 2];
    return (Rgb){load(red), load(green), load(blue)};
}

OPERATION void store_rgb(uint8_t *to, Rgb rgb)
{
    for (int i = 0; i < VECTOR; i++)
        to[3 * i] = rgb.red[i], to[3 * i + 1] = rgb.green[i], to[3 * i + 2] = rgb.blue[i];
}

#include "colour_kernels.h"
