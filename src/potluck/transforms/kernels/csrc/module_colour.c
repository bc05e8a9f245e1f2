/* The Python entry points of the colour kernels and filters. Each checks all that its kernel relies on. */
#include "module_call.h"

#include "colour.h"

/* For FINISH, runs one of the ColourKernels that cannot fail. */
#define RUN(call, name, ...) (colour_kernels(call.isa)->name(__VA_ARGS__), true)

static bool check_range(const char *name, double value, int least, int most)
{
    return (value >= least && value <= most) || REFUSE("The kernel takes %s from %d to %d.", name, least, most);
}

static bool check_factor(float factor)
{
    return check_range("a factor", factor, -MAX_BLEND_FACTOR, MAX_BLEND_FACTOR);
}

static bool check_radius(float radius)
{
    return check_range("a radius", radius, 0, MAX_RADIUS);
}

/* Copies a small buffer of exactly `size` bytes. */
static bool copy_buffer(const char *name, PyObject *object, int size, uint8_t *copy)
{
    Py_buffer view = {0};
    bool fits = get_buffer(name, object, false, size, 1, &view);
    if (fits)
        memcpy(copy, view.buf, (size_t)size);
    PyBuffer_Release(&view);
    return fits;
}

static PyObject *py_gaussian_blur(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    float x, y;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "ff:gaussian_blur", CALL_FIELDS(call), &x, &y))
        return NULL;
    FINISH(call, begin(&call) && check_radius(x) && check_radius(y), gaussian_blur(call.isa, call.image, x, y));
}

static PyObject *py_box_blur(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    float x, y;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "ff:box_blur", CALL_FIELDS(call), &x, &y))
        return NULL;
    FINISH(call, begin(&call) && check_radius(x) && check_radius(y), box_blur(call.isa, call.image, x, y));
}

static PyObject *py_unsharp_mask(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    float radius;
    int percent, threshold;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "fii:unsharp_mask", CALL_FIELDS(call), &radius, &percent, &threshold))
        return NULL;
    FINISH(call,
           begin(&call) && check_radius(radius) && check_range("a percent", percent, -MAX_PERCENT, MAX_PERCENT),
           unsharp_mask(call.isa, call.image, radius, percent, threshold));
}

static bool scale_filter(Filter3x3 *filter, float scale)
{
    for (int i = 0; i < 9; i++)
        if (!check_range("scaled weights", filter->weights[i] /= scale, -MAX_WEIGHT, MAX_WEIGHT))
            return false;
    return check_range("an offset", filter->offset, -MAX_WEIGHT, MAX_WEIGHT);
}

static PyObject *py_filter_3x3(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    Filter3x3 filter;
    float scale, *w = filter.weights;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "ff(fffffffff):filter_3x3", CALL_FIELDS(call), &scale, &filter.offset,
                          w, w + 1, w + 2, w + 3, w + 4, w + 5, w + 6, w + 7, w + 8))
        return NULL;
    FINISH(call, begin(&call) && scale_filter(&filter, scale), colour_kernels(call.isa)->filter_3x3(call.image, &filter));
}

static PyObject *py_sharpen(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    float factor;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "f:sharpen", CALL_FIELDS(call), &factor))
        return NULL;
    FINISH(call, begin(&call) && check_factor(factor), colour_kernels(call.isa)->sharpen(call.image, factor));
}

static PyObject *py_enhance(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    int towards;
    float factor;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "if:enhance", CALL_FIELDS(call), &towards, &factor))
        return NULL;
    FINISH(call,
           begin(&call) && check_range("`towards`", towards, TOWARDS_BLACK, TOWARDS_OWN_GREY) &&
               check_factor(factor),
           RUN(call, enhance, call.image, towards, factor));
}

static PyObject *py_fade(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    PyObject *object;
    uint8_t colour[3];
    float factor;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "Of:fade", CALL_FIELDS(call), &object, &factor))
        return NULL;
    FINISH(call, begin(&call) && copy_buffer("colour", object, call.image.channels, colour) && check_factor(factor),
           RUN(call, fade, call.image, colour, factor));
}

static PyObject *py_blend(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    PyObject *object;
    Py_buffer other = {0};
    float factor;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "Of:blend", CALL_FIELDS(call), &object, &factor))
        return NULL;
    bool checked = begin(&call) && get_buffer("other", object, false, call.view.len, 1, &other) &&
                   check_factor(factor);
    if (checked) {
        Py_BEGIN_ALLOW_THREADS
        colour_kernels(call.isa)->blend(call.image, other.buf, factor);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&call.view);
    PyBuffer_Release(&other);
    return checked ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_turn_hue(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    uint8_t turn;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "b:turn_hue", CALL_FIELDS(call), &turn))
        return NULL;
    FINISH(call, begin(&call), RUN(call, turn_hue, call.image, turn));
}

static PyObject *py_make_grey(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    if (!PyArg_ParseTuple(args, CALL_FORMAT ":make_grey", CALL_FIELDS(call)))
        return NULL;
    FINISH(call, begin(&call), RUN(call, make_grey, call.image));
}

static PyObject *py_point(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    PyObject *object;
    uint8_t tables[3 * LEVELS];
    if (!PyArg_ParseTuple(args, CALL_FORMAT "O:point", CALL_FIELDS(call), &object))
        return NULL;
    FINISH(call, begin(&call) && copy_buffer("table", object, call.image.channels * LEVELS, tables),
           RUN(call, point, call.image, tables));
}

static const struct {
    const char *name;
    int channels;
} MODE_TABLE[MODES] = {
    [MODE_L] = {"L", 1}, [MODE_RGB] = {"RGB", 3}, [MODE_RGBA] = {"RGBA", 4}, [MODE_HSV] = {"HSV", 3}};

/* An "O&" converter. */
static int mode_named(PyObject *object, void *result)
{
    for (Mode mode = 0; PyUnicode_Check(object) && mode < MODES; mode++) {
        if (PyUnicode_CompareWithASCIIString(object, MODE_TABLE[mode].name) == 0) {
            *(Mode *)result = mode;
            return true;
        }
    }
    return REFUSE("The kernel converts between the modes L, RGB, RGBA and HSV, not %R.", object);
}

static PyObject *converted(const Call *call, Mode from, Mode to)
{
    Conversion *convert = colour_kernels(call->isa)->convert[from][to];
    if (!convert || call->image.channels != MODE_TABLE[from].channels)
        return PyErr_Format(PyExc_ValueError, "The kernel does not convert %d channels from %s to %s.",
                            call->image.channels, MODE_TABLE[from].name, MODE_TABLE[to].name);
    size_t count = pixel_count(call->image);
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)count * MODE_TABLE[to].channels);
    if (!bytes)
        return NULL;
    uint8_t *out = (uint8_t *)PyByteArray_AS_STRING(bytes);
    Py_BEGIN_ALLOW_THREADS
    convert(call->image.data, count, out);
    Py_END_ALLOW_THREADS
    PyObject *view = PyMemoryView_FromObject(bytes);
    Py_DECREF(bytes);
    return view;
}

static PyObject *py_convert(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    Mode from, to;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "O&O&:convert", CALL_FIELDS(call), mode_named, &from, mode_named, &to))
        return NULL;
    PyObject *result = get_pixels(&call, false) ? converted(&call, from, to) : NULL;
    PyBuffer_Release(&call.view);
    return result;
}

static PyObject *counted(Pixels image)
{
    size_t counts[3 * LEVELS] = {0};
    Py_BEGIN_ALLOW_THREADS
    histogram(image, counts);
    Py_END_ALLOW_THREADS
    PyObject *list = PyList_New(image.channels * LEVELS);
    for (int i = 0; list && i < image.channels * LEVELS; i++) {
        PyObject *count = PyLong_FromSize_t(counts[i]);
        if (count)
            PyList_SET_ITEM(list, i, count);
        else
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *py_histogram(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    if (!PyArg_ParseTuple(args, CALL_FORMAT ":histogram", CALL_FIELDS(call)))
        return NULL;
    PyObject *result = check_channels(call.image.channels) && get_pixels(&call, false) ? counted(call.image) : NULL;
    PyBuffer_Release(&call.view);
    return result;
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, "The name of a path, and the arguments of colour." #name "."}

PyMethodDef colour_methods[] = {
    METHOD(gaussian_blur), METHOD(box_blur), METHOD(unsharp_mask), METHOD(filter_3x3), METHOD(sharpen),
    METHOD(enhance),       METHOD(fade),     METHOD(blend),        METHOD(turn_hue),   METHOD(make_grey),
    METHOD(point),         METHOD(convert),  METHOD(histogram),    {NULL, NULL, 0, NULL},
};
