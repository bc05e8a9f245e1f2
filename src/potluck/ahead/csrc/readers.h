/* Threads that open files and read them into the page cache. They never enter Python. */

#ifndef POTLUCK_READERS_H
#define POTLUCK_READERS_H

#include <stdbool.h>
#include <stdint.h>

#define MOST_READS 256 /* In one process, including those that were dropped and are stuck. */

typedef struct {
    int fd;       /* -1 unless the file is open. */
    int64_t size; /* -1 if the read has failed. */
    double age_s; /* How long the file had been unchanged before the read. */
    double seconds;
    int depth;    /* The limit when it began. */
    bool blocked; /* Whether the reader had to wait for the storage. */
    bool late;    /* Whether the caller had to wait for the reader. */
} Outcome;

/* Queues a read. Returns its ticket, or -1 if it is refused. From now on `depth` reads may run at once, and
   `budget` bytes may have been read and not yet released. */
int64_t readers_submit(const char *path, int depth, int64_t budget);

/* Waits for a read. Returns false if it is still under way. The descriptor stays the read's. */
bool readers_wait(int64_t ticket, double timeout_s, Outcome *outcome);

/* Asks the storage whether a finished read's path leads to the same file, with the same status. */
bool readers_is_unchanged(int64_t ticket);

/* Ends a read, finished or not. Its descriptor is closed, or with `keep_open` becomes the caller's.
   `seems_unlocked` saves asking whether the file is locked, where that means waiting for the storage. */
void readers_release(int64_t ticket, bool seems_unlocked, bool keep_open);

#endif
