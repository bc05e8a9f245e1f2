/* The inner loop of streams.h. */
#include "streams.h"

#ifdef HAVE_DECODER

/* Afterwards 56 bits may be consumed. */
INLINE uint64_t refill(Stream *stream, uint64_t bits)
{
    uint64_t word, consumed = _tzcnt_u64(bits);
    stream->next += consumed / 8;
    memcpy(&word, stream->next, sizeof word);
    return (__builtin_bswap64(word) | 1) << consumed % 8;
}

AVX2 void start_stream(Streams *streams, int stream, const uint8_t *scan, size_t position, int blocks)
{
    size_t place = SEGMENT_END - 64 * blocks - 1;
    streams->streams[stream] = (Stream){scan + position / 8, 1 << position % 8, place};
}

INLINE bool has_finished(size_t place)
{
    return place >= SEGMENT_END - 1;
}

/* Reads a symbol that is not in its table. Returns false if there is none. */
INLINE bool read_long_symbol(Streams *streams, int stream, uint64_t *bits, size_t *place)
{
    if (has_finished(*place))
        return false;
    size_t next = *place + 1;
    bool ac = next % 64 != 0;
    *bits = refill(&streams->streams[stream], *bits);
    Symbol symbol = find_symbol(&streams->codes[streams->codes_of_block[next / 64] + ac], ac, *bits);
    if (symbol.length == 0)
        return false;
    if (symbol.step == END_OF_BLOCK) {
        *place |= 63;
    } else {
        *place += symbol.step;
        streams->coefficients[stream][*place] = (int16_t)((*bits >> (64 - symbol.length)) + symbol.bias);
    }
    *bits = refill(&streams->streams[stream], *bits << symbol.length);
    return true;
}

/* Returns false if the stream can't go on. */
INLINE bool take_turn(Streams *streams, int stream, uint64_t *bits, size_t *place)
{
    size_t table = streams->tables[*place], index = table + (*bits >> table % 64);
    uint64_t length = streams->entries[index].length;
    if (UNLIKELY(length == 0))
        return read_long_symbol(streams, stream, bits, place);
    __m128i leading = _mm_cvtepi8_epi16(_mm_loadl_epi64((const __m128i *)&streams->entries[index]));
    _mm_storel_epi64((__m128i *)&streams->coefficients[stream][*place + 1], leading);
    *place += streams->entries[index].step;
    streams->coefficients[stream][*place] = (int16_t)((*bits >> -length % 64) + streams->entries[index].bias);
    *place |= streams->block_ends[index];
    *bits <<= length;
    return true;
}

/* Advances `count` streams until one can't go on, and returns its number if it has finished, or else -1. */
INLINE int advance(Streams *streams, int first, int count)
{
    uint64_t bits[STREAMS];
    size_t places[STREAMS];
    int stopped;
    for (int i = 0; i < count; i++) {
        bits[i] = streams->streams[first + i].bits;
        places[i] = streams->streams[first + i].place;
    }
    for (;;) {
        UNROLL for (int i = 0; i < count; i++)
            bits[i] = refill(&streams->streams[first + i], bits[i]);
        UNROLL for (int turn = 0; turn < TURNS; turn++)
            UNROLL for (int i = 0; i < count; i++)
                if (UNLIKELY(!take_turn(streams, first + i, &bits[i], &places[i]))) {
                    stopped = first + i;
                    goto stop;
                }
    }
stop:
    for (int i = 0; i < count; i++) {
        streams->streams[first + i].bits = bits[i];
        streams->streams[first + i].place = places[i];
    }
    return has_finished(streams->streams[stopped].place) ? stopped : -1;
}

AVX2 int finish_any_stream(Streams *streams)
{
    return advance(streams, 0, STREAMS);
}

AVX2 bool finish_stream(Streams *streams, int stream)
{
    return advance(streams, stream, 1) == stream;
}

#endif
