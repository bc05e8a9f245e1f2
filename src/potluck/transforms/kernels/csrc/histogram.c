/* Counts each channel's levels. */
#include "colour.h"

enum {
    /* Neighbouring pixels often have the same level. With a tally each, they don't wait for one another. */
    TALLIES = 12,
    CHUNK = TALLIES << 24, /* Samples, few enough for 32-bit tallies. */
};

void histogram(Pixels image, size_t *counts)
{
    size_t size = sample_count(image), channels = (size_t)image.channels, done = 0;
    while (size - done >= TALLIES) {
        uint32_t tallies[TALLIES][LEVELS + CACHE_LINE / sizeof(uint32_t)] = {{0}};
        for (size_t end = size - done < CHUNK ? size : done + CHUNK; done + TALLIES <= end; done += TALLIES)
            for (size_t i = 0; i < TALLIES; i++)
                tallies[i][image.data[done + i]]++;
        for (size_t i = 0; i < TALLIES; i++)
            for (size_t level = 0; level < LEVELS; level++)
                counts[i % channels * LEVELS + level] += tallies[i][level];
    }
    for (; done < size; done++)
        counts[done % channels * LEVELS + image.data[done]]++;
}
