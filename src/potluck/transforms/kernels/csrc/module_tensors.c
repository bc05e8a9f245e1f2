/* The Python entry points of the kernels for tensors. Each checks all that its kernel relies on. */
#include "module.h"

#include "tensors.h"

/* The arguments that come first: the name of a path, the source, the result and the number of channels. */
typedef struct {
    const char *path_name;
    Py_buffer source, out;
    PyObject *out_object;
    Extent extent;
    Isa isa;
} Pass;

#define PASS_FORMAT "sy*OO&"
#define PASS_FIELDS(pass) &pass.path_name, &pass.source, &pass.out_object, bounded, &pass.extent.channels

/* The source has items of `item_size` bytes, and the result is `growth` times as large. */
static bool begin(Pass *pass, int item_size, int growth, size_t out_alignment)
{
    const Path *path = find_path(pass->path_name);
    int channels = pass->extent.channels;
    if (!path)
        return false;
    if (channels < 1 || channels > MAX_CHANNELS || !pass->source.len || pass->source.len % (channels * item_size))
        return REFUSE("The kernel takes whole pixels of 1 to %d channels, not %zd bytes with %d.", MAX_CHANNELS,
                      pass->source.len, channels);
    pass->isa = path->isa;
    pass->extent.pixels = (size_t)(pass->source.len / (channels * item_size));
    long long items = (long long)pass->source.len * growth / (long long)out_alignment;
    return get_buffer("out", pass->out_object, true, items, out_alignment, &pass->out);
}

/* Runs `kernel` without the GIL if the pass is `valid`, and returns from the entry point. */
#define FINISH(pass, valid, kernel)                                                                         \
    do {                                                                                                    \
        bool checked = (valid);                                                                             \
        if (checked) {                                                                                      \
            Py_BEGIN_ALLOW_THREADS                                                                          \
            kernel;                                                                                         \
            Py_END_ALLOW_THREADS                                                                            \
        }                                                                                                   \
        PyBuffer_Release(&pass.source);                                                                     \
        PyBuffer_Release(&pass.out);                                                                        \
        return checked ? Py_NewRef(Py_None) : NULL;                                                         \
    } while (0)

static PyObject *py_unit_floats(PyObject *Py_UNUSED(module), PyObject *args)
{
    Pass pass = {0};
    int divide;
    if (!PyArg_ParseTuple(args, PASS_FORMAT "p:unit_floats", PASS_FIELDS(pass), &divide))
        return NULL;
    FINISH(pass, begin(&pass, 1, sizeof(float), sizeof(float)),
           unit_floats(pass.isa, pass.source.buf, pass.extent, divide, pass.out.buf));
}

static bool read_floats(const char *name, PyObject *object, int count, float *values)
{
    Py_buffer view = {0};
    bool done = get_buffer(name, object, false, count, sizeof(float), &view);
    if (done)
        memcpy(values, view.buf, count * sizeof(float));
    PyBuffer_Release(&view);
    return done;
}

static bool check_floats(const Py_buffer *source)
{
    return (uintptr_t)source->buf % sizeof(float) == 0 || REFUSE("`source` must start at a multiple of 4 bytes.");
}

static PyObject *py_normalize(PyObject *Py_UNUSED(module), PyObject *args)
{
    Pass pass = {0};
    int interleaved;
    PyObject *means, *stds;
    float mean[MAX_CHANNELS], std[MAX_CHANNELS];
    if (!PyArg_ParseTuple(args, PASS_FORMAT "pOO:normalize", PASS_FIELDS(pass), &interleaved, &means, &stds))
        return NULL;
    FINISH(pass,
           begin(&pass, sizeof(float), 1, sizeof(float)) && check_floats(&pass.source) &&
               read_floats("mean", means, pass.extent.channels, mean) &&
               read_floats("std", stds, pass.extent.channels, std),
           normalize(pass.isa, pass.source.buf, pass.extent, interleaved, mean, std, pass.out.buf));
}

static bool check_item_size(int size)
{
    return size == 1 || size == 2 || size == 4 || size == 8 ||
           REFUSE("The kernel copies items of 1, 2, 4 or 8 bytes, not %d.", size);
}

static PyObject *py_copy_planes(PyObject *Py_UNUSED(module), PyObject *args)
{
    Pass pass = {0};
    int item_size, stream;
    if (!PyArg_ParseTuple(args, PASS_FORMAT "O&p:copy_planes", PASS_FIELDS(pass), bounded, &item_size, &stream))
        return NULL;
    FINISH(pass, check_item_size(item_size) && begin(&pass, item_size, 1, 1),
           copy_planes(pass.isa, pass.source.buf, pass.extent, item_size, stream, pass.out.buf));
}

PyMethodDef tensor_methods[] = {
    {"unit_floats", py_unit_floats, METH_VARARGS, "The name of a path, and see tensors.unit_floats."},
    {"normalize", py_normalize, METH_VARARGS, "The name of a path, and see tensors.normalize."},
    {"copy_planes", py_copy_planes, METH_VARARGS, "The name of a path, and see tensors.copy_planes."},
    {NULL, NULL, 0, NULL},
};
