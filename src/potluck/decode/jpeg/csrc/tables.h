/* What starts the scratch memory, so that the next file finds the tables of the last. */
#ifndef POTLUCK_TABLES_H
#define POTLUCK_TABLES_H

#include "streams.h"

#ifdef HAVE_DECODER

typedef struct {
    AcTable ac[3];
    DcTable dc[3];
    Streams streams;
} Tables;

#endif
#endif
