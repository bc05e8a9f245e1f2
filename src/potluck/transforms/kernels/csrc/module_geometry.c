/* The Python entry points of the kernels that make a new image. Each checks all that its kernel relies on. */
#include "module.h"

#include "geometry.h"

/* A source, and the bytearray that becomes the result. */
typedef struct {
    Pixels source, out;
    Py_buffer view;
    PyObject *result;
} Call;

static bool read_shape(PyObject *shape, Pixels *image)
{
    int numbers[3];
    if (!read_sizes(shape, 3, numbers))
        return false;
    *image = (Pixels){NULL, numbers[0], numbers[1], numbers[2]};
    return true;
}

static bool read_size(PyObject *size, Call *call)
{
    int numbers[2];
    if (!read_sizes(size, 2, numbers))
        return false;
    call->out = (Pixels){NULL, numbers[0], numbers[1], call->source.channels};
    return true;
}

static bool is_usual(Pixels image)
{
    return image.height && image.width && (image.channels == 1 || image.channels == 3);
}

static bool check_usual(Pixels image)
{
    return is_usual(image) ||
           REFUSE("The kernel takes at least one pixel of 1 or 3 channels, not the shape (%d, %d, %d).",
                  image.height, image.width, image.channels);
}

static bool read_fill(PyObject *colour, int channels, Fill *fill)
{
    if (channels < 1 || channels > 4 || !PyBytes_Check(colour) || PyBytes_GET_SIZE(colour) != channels)
        return REFUSE("A fill is bytes, one for each of 1 to 4 channels, not %R for %d.", colour, channels);
    fill_init(fill, (const uint8_t *)PyBytes_AS_STRING(colour), channels);
    return true;
}

/* Any offset is allowed. One beyond every image is cut short. */
static bool read_offset(PyObject *object, int *offset)
{
    Py_ssize_t value = PyNumber_AsSsize_t(object, NULL);
    *offset = value < -MAX_SIDE ? -MAX_SIDE : value > MAX_SIDE ? MAX_SIDE : (int)value;
    return value != -1 || !PyErr_Occurred();
}

static size_t bytes_of(Pixels image)
{
    return pixel_count(image) * image.channels;
}

/* Takes the source's buffer and makes room for the result, given both shapes. */
static bool begin(Call *call, PyObject *pixels)
{
    if (!get_buffer("pixels", pixels, false, (long long)bytes_of(call->source), 1, &call->view) ||
        !(call->result = PyByteArray_FromStringAndSize(NULL, 0)) ||
        PyByteArray_Resize(call->result, (Py_ssize_t)bytes_of(call->out)) < 0)
        return false;
    call->source.data = call->view.buf;
    call->out.data = (uint8_t *)PyByteArray_AS_STRING(call->result);
    return true;
}

/* Runs `kernel` if the call is `valid`, and returns from the entry point. */
#define FINISH(call, valid, kernel)                                                                         \
    do {                                                                                                    \
        PyObject *view = NULL;                                                                              \
        if (valid) {                                                                                        \
            PyThreadState *thread = release_gil(bytes_of(call.source) + bytes_of(call.out));                \
            bool done = (kernel);                                                                           \
            take_gil(thread);                                                                               \
            view = done ? PyMemoryView_FromObject(call.result) : PyErr_NoMemory();                          \
        }                                                                                                   \
        PyBuffer_Release(&call.view);                                                                       \
        Py_XDECREF(call.result);                                                                            \
        return view;                                                                                        \
    } while (0)

static PyObject *py_place(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Call call = {0};
    int left, top;
    Fill fill;
    FINISH(call,
           has_arguments(count, 6) && read_shape(args[1], &call.source) && read_size(args[2], &call) &&
               read_offset(args[3], &left) && read_offset(args[4], &top) &&
               read_fill(args[5], call.source.channels, &fill) && begin(&call, args[0]),
           (place(call.source, call.out, left, top, &fill), true));
}

/* Reads a shape, a size, coefficients and a filter. */
static bool read_warp(PyObject *const *args, Call *call, Warp *how)
{
    Py_ssize_t count = PyObject_Length(args[2]);
    *how = (Warp){.perspective = count == 8};
    return count >= 0 && read_shape(args[0], &call->source) && read_size(args[1], call) &&
           read_doubles(args[2], how->perspective ? 8 : 6, how->matrix) && bounded(args[3], &how->filter);
}

static bool has_warp(const Call *call, const Warp *how)
{
    return is_usual(call->source) && is_usual(call->out) && can_warp(call->source, call->out, how);
}

static PyObject *py_can_warp(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Call call;
    Warp how;
    if (!has_arguments(count, 4))
        return NULL;
    return read_warp(args, &call, &how) ? PyBool_FromLong(has_warp(&call, &how)) : false_if_refused();
}

static PyObject *py_warp(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Call call = {0};
    const Path *path;
    Warp how;
    FINISH(call,
           has_arguments(count, 7) && read_path(args[0], &path) && read_warp(args + 2, &call, &how) &&
               (has_warp(&call, &how) || REFUSE("The kernel has no warp with these arguments; ask can_warp().")) &&
               read_fill(args[6], call.source.channels, &how.fill) && begin(&call, args[1]),
           warp(path->isa, call.source, call.out, &how));
}

static bool plan_transpose(Call *call, int method)
{
    Pixels in = call->source;
    call->out = method == ROTATE_180 ? in : (Pixels){NULL, in.width, in.height, in.channels};
    return (method >= ROTATE_90 && method <= TRANSVERSE) ||
           REFUSE("The kernel transposes with Pillow's methods 2 to 6, not %d.", method);
}

static PyObject *py_transpose(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Call call = {0};
    const Path *path;
    int method;
    FINISH(call,
           has_arguments(count, 4) && read_path(args[0], &path) && read_shape(args[2], &call.source) &&
               check_usual(call.source) && bounded(args[3], &method) && plan_transpose(&call, method) &&
               begin(&call, args[1]),
           (transpose(path, call.source, call.out, method), true));
}

static bool plan_reduce(Call *call, const int factor[2], const int corners[4], Box *box)
{
    *box = (Box){corners[1], corners[0], corners[3] - corners[1], corners[2] - corners[0]};
    if (!factor[0] || !factor[1])
        return REFUSE("The kernel reduces by factors of at least 1, not (%d, %d).", factor[0], factor[1]);
    call->out = (Pixels){NULL, (box->height - 1) / factor[1] + 1, (box->width - 1) / factor[0] + 1,
                         call->source.channels};
    return check_box("box", box, "source", call->source.height, call->source.width);
}

static PyObject *py_reduce(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Call call = {0};
    const Path *path;
    int factor[2], corners[4];
    Box box;
    FINISH(call,
           has_arguments(count, 5) && read_path(args[0], &path) && read_shape(args[2], &call.source) &&
               check_usual(call.source) && read_sizes(args[3], 2, factor) && read_sizes(args[4], 4, corners) &&
               plan_reduce(&call, factor, corners, &box) && begin(&call, args[1]),
           reduce(path->isa, call.source, box, factor[0], factor[1], call.out));
}

PyMethodDef geometry_methods[] = {
    {"place", FAST(py_place), "See geometry.place."},
    {"can_warp", FAST(py_can_warp), "See geometry.can_warp."},
    {"warp", FAST(py_warp), "The name of a path, and the arguments of geometry.warp."},
    {"transpose", FAST(py_transpose), "The name of a path, and the arguments of geometry.transpose."},
    {"reduce", FAST(py_reduce), "The name of a path, and the arguments of geometry.reduce."},
    {NULL, NULL, 0, NULL},
};
