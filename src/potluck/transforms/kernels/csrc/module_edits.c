/* The Python entry points of the kernels that work in place. Each checks all that its kernel relies on. */
#include "module_call.h"

static bool check_factor(double factor)
{
    return (factor >= 0 && factor <= MAX_BLEND_FACTOR) ||
           REFUSE("A blend takes a factor from 0 to %d.", MAX_BLEND_FACTOR);
}

static PyObject *py_spread(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    int equalize;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "p:spread", CALL_FIELDS(call), &equalize))
        return NULL;
    FINISH(call, begin(&call), spread(call.isa, call.image, equalize));
}

static bool begin_rgb(Call *call)
{
    return begin(call) && (call->image.channels == 3 || REFUSE("The kernel takes pixels of 3 channels."));
}

static PyObject *py_tensor_greys(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    PyObject *object;
    Py_buffer greys = {0};
    if (!PyArg_ParseTuple(args, CALL_FORMAT "O:tensor_greys", CALL_FIELDS(call), &object))
        return NULL;
    bool checked = begin_rgb(&call) && get_buffer("greys", object, true, call.view.len / 3, sizeof(float), &greys);
    if (checked) {
        Py_BEGIN_ALLOW_THREADS
        tensor_greys(call.isa, call.image, greys.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&call.view);
    PyBuffer_Release(&greys);
    return checked ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_tensor_fade(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    double factor, dull;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "dd:tensor_fade", CALL_FIELDS(call), &factor, &dull))
        return NULL;
    FINISH(call,
           begin_rgb(&call) && check_factor(factor) &&
               ((dull >= 0 && dull <= 255) || REFUSE("The dull level must be from 0 to 255.")),
           tensor_fade(call.isa, call.image, factor, (float)dull));
}

static PyObject *py_tensor_saturate(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    double factor;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "d:tensor_saturate", CALL_FIELDS(call), &factor))
        return NULL;
    FINISH(call, begin_rgb(&call) && check_factor(factor), tensor_saturate(call.isa, call.image, factor));
}

static PyObject *py_tensor_turn_hue(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    double turn;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "d:tensor_turn_hue", CALL_FIELDS(call), &turn))
        return NULL;
    FINISH(call, begin_rgb(&call) && ((turn >= -0.5 && turn <= 0.5) || REFUSE("A turn is from -0.5 to 0.5.")),
           tensor_turn_hue(call.isa, call.image, (float)turn));
}

/* An "O&" converter. It copies the weights, so no other thread can change them once they are checked. */
static int blur_taps(PyObject *object, void *result)
{
    Taps *taps = result;
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE) < 0)
        return false;
    Py_ssize_t bytes = view.len;
    bool fits = bytes % (2 * sizeof(float)) == sizeof(float) && (size_t)bytes <= sizeof taps->weights;
    if (fits)
        memcpy(taps->weights, view.buf, (size_t)bytes);
    PyBuffer_Release(&view);
    if (!fits)
        return REFUSE("A blur takes an odd number of float32 weights up to %d, not %zd bytes.", MAX_BLUR_TAPS,
                      bytes);
    taps->count = (int)(bytes / sizeof(float));
    double total = 0;
    for (int i = 0; i < taps->count; i++)
        total += taps->weights[i] >= 0 ? taps->weights[i] : INFINITY;
    return total <= 1.0005 || REFUSE("A blur's weights must not be negative, nor add up to more than 1.");
}

static bool check_reflection(Pixels image, const Blur *how)
{
    return (how->across.count / 2 < image.width && how->down.count / 2 < image.height) ||
           REFUSE("An image of height %d and width %d is too small to reflect for %d by %d weights.",
                  image.height, image.width, how->down.count, how->across.count);
}

static PyObject *py_blur(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    Blur how;
    if (!PyArg_ParseTuple(args, CALL_FORMAT "O&O&:blur", CALL_FIELDS(call), blur_taps, &how.across, blur_taps,
                          &how.down))
        return NULL;
    FINISH(call, begin(&call) && check_reflection(call.image, &how), blur(call.isa, call.image, &how));
}

static PyObject *py_sums_match(PyObject *Py_UNUSED(module), PyObject *args)
{
    Call call = {0};
    Blur how;
    PyObject *object;
    Py_buffer sums = {0};
    if (!PyArg_ParseTuple(args, CALL_FORMAT "O&O&O:sums_match", CALL_FIELDS(call), blur_taps, &how.across,
                          blur_taps, &how.down, &object))
        return NULL;
    bool done = false, match = false;
    bool checked = begin(&call) && check_reflection(call.image, &how) &&
                   get_buffer("sums", object, false, call.view.len, sizeof(float), &sums);
    if (checked) {
        Py_BEGIN_ALLOW_THREADS
        done = sums_match(call.isa, call.image, &how, sums.buf, &match);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&call.view);
    PyBuffer_Release(&sums);
    return done ? PyBool_FromLong(match) : checked ? PyErr_NoMemory() : NULL;
}

PyMethodDef edit_methods[] = {
    {"spread", py_spread, METH_VARARGS, "The name of a path, and the arguments of edits.spread."},
    {"tensor_greys", py_tensor_greys, METH_VARARGS, "The name of a path, and see edits.tensor_greys."},
    {"tensor_fade", py_tensor_fade, METH_VARARGS, "The name of a path, and see edits.tensor_fade."},
    {"tensor_saturate", py_tensor_saturate, METH_VARARGS, "The name of a path, and see edits.tensor_saturate."},
    {"tensor_turn_hue", py_tensor_turn_hue, METH_VARARGS, "The name of a path, and see edits.tensor_turn_hue."},
    {"blur", py_blur, METH_VARARGS, "The name of a path, and the arguments of edits.blur."},
    {"sums_match", py_sums_match, METH_VARARGS, "The name of a path, and the arguments of edits.sums_match."},
    {NULL, NULL, 0, NULL},
};
