/* The start and the end of an entry point whose kernel takes packed pixels. */
#ifndef POTLUCK_MODULE_CALL_H
#define POTLUCK_MODULE_CALL_H

#include "module.h"

#include "edits.h"

/* The arguments that come first: the name of a path, the pixels and their shape. */
typedef struct {
    const char *path_name;
    PyObject *object;
    Pixels image;
    Isa isa;
    Py_buffer view;
} Call;

#define CALL_FORMAT "sO(O&O&O&)"
#define CALL_FIELDS(call)                                                                                   \
    &call.path_name, &call.object, bounded, &call.image.height, bounded, &call.image.width, bounded,        \
        &call.image.channels

/* Finds the path and the buffer, for any number of channels. */
static inline bool get_pixels(Call *call, bool writable)
{
    Pixels *image = &call->image;
    const Path *path = find_path(call->path_name);
    if (!path)
        return false;
    long long samples = (long long)image->height * image->width * image->channels;
    if (!samples)
        return REFUSE("The kernel takes at least one pixel, not the shape (%d, %d, %d).", image->height,
                      image->width, image->channels);
    if (!get_buffer("pixels", call->object, writable, samples, 1, &call->view))
        return false;
    call->isa = path->isa;
    image->data = call->view.buf;
    return true;
}

static inline bool check_channels(int channels)
{
    return channels == 1 || channels == 3 || REFUSE("The kernel takes 1 or 3 channels, not %d.", channels);
}

/* For a kernel that works in place. */
static inline bool begin(Call *call)
{
    return check_channels(call->image.channels) && get_pixels(call, true);
}

/* Runs `kernel` without the GIL if the call is `valid`, and returns from the entry point. */
#define FINISH(call, valid, kernel)                                                                         \
    do {                                                                                                    \
        bool checked = (valid), done = false;                                                               \
        if (checked) {                                                                                      \
            Py_BEGIN_ALLOW_THREADS                                                                          \
            done = (kernel);                                                                                \
            Py_END_ALLOW_THREADS                                                                            \
        }                                                                                                   \
        PyBuffer_Release(&call.view);                                                                       \
        return done ? Py_NewRef(Py_None) : checked ? PyErr_NoMemory() : NULL;                               \
    } while (0)

#endif
