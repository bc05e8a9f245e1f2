/* Working memory that outlives a call, because fresh pages cost a good part of a decode.
 *
 * There is no lock, so a fork at any moment leaves the child a usable state. */
#include <stdatomic.h>
#include <stdlib.h>

#include "baseline.h"

enum { ALIGNMENT = 64, SLOTS = 8, LARGEST_KEPT = 16 << 20 };

/* Lies just before the bytes that are handed out. */
typedef struct {
    void *allocation;
    size_t size;
} Label;

static _Atomic(Label *) idle[SLOTS];

static Label *allocate(size_t size)
{
    char *allocation = calloc(1, sizeof(Label) + ALIGNMENT + size);
    if (!allocation)
        return NULL;
    char *start = allocation + sizeof(Label);
    Label *label = (Label *)(start + -(uintptr_t)start % ALIGNMENT) - 1;
    *label = (Label){allocation, size};
    return label;
}

void *take_scratch(size_t size)
{
    Label *label = NULL;
    for (int slot = 0; slot < SLOTS && !label; slot++)
        label = atomic_exchange(&idle[slot], NULL);
    if (label && label->size >= size)
        return label + 1;
    if (label)
        free(label->allocation);
    /* Room to spare, so that a run of ever larger files allocates only a few times. */
    label = allocate(size <= LARGEST_KEPT / 2 ? 2 * size : size);
    return label ? label + 1 : NULL;
}

void return_scratch(void *scratch)
{
    Label *label = (Label *)scratch - 1;
    for (int slot = 0; slot < SLOTS && label->size <= LARGEST_KEPT; slot++) {
        Label *empty = NULL;
        if (atomic_compare_exchange_strong(&idle[slot], &empty, label))
            return;
    }
    free(label->allocation);
}
