/* The Python entry points. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "baseline.h"

static bool supported(void)
{
#ifdef HAVE_DECODER
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
           __builtin_cpu_supports("bmi2") && __builtin_cpu_supports("popcnt");
#else
    return false;
#endif
}

/* With no `out`, only says whether the file is sound. */
static bool decode(const Py_buffer *file, int width, int height, int channels, Part part, uint8_t *out)
{
    Frame frame;
    if (!supported() || !read_headers(file->buf, file->len, &frame))
        return false;
    if (frame.width != width || frame.height != height || frame.channels != channels)
        return false;
#ifdef HAVE_DECODER
    return out ? decode_frame(&frame, part, out) : is_sound(&frame);
#else
    (void)part, (void)out;
    return false;
#endif
}

static bool check_size(const Py_buffer *out, int width, int height, int channels)
{
    if (width >= 0 && height >= 0 && (channels == 1 || channels == 3) &&
        (unsigned long long)width * height * channels == (unsigned long long)out->len)
        return true;
    PyErr_Format(PyExc_ValueError,
                 "`out` has %zd bytes, which is not an image of width %d and height %d with 1 or 3 channels "
                 "(%d given).",
                 out->len, width, height, channels);
    return false;
}

static bool check_part(Part part, int width, int height)
{
    if (0 <= part.top && part.top <= part.bottom && part.bottom <= height && 0 <= part.left &&
        part.left <= part.right && part.right <= width)
        return true;
    PyErr_Format(PyExc_ValueError, "Rows %d to %d and columns %d to %d leave an image of width %d and height %d.",
                 part.top, part.bottom, part.left, part.right, width, height);
    return false;
}

static PyObject *py_decode(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer file, out;
    int width, height, channels;
    Part part;
    if (!PyArg_ParseTuple(args, "y*iiiw*(iiii):decode", &file, &width, &height, &channels, &out, &part.top,
                          &part.left, &part.bottom, &part.right))
        return NULL;
    bool valid = check_size(&out, width, height, channels) && check_part(part, width, height), accepted = false;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        accepted = decode(&file, width, height, channels, part, out.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&file);
    PyBuffer_Release(&out);
    return valid ? PyBool_FromLong(accepted) : NULL;
}

static PyObject *py_is_sound(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer file;
    int width, height, channels;
    if (!PyArg_ParseTuple(args, "y*iii:is_sound", &file, &width, &height, &channels))
        return NULL;
    bool sound = decode(&file, width, height, channels, (Part){0}, NULL);
    PyBuffer_Release(&file);
    return PyBool_FromLong(sound);
}

static PyObject *py_supported(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(supported());
}

static PyMethodDef methods[] = {
    {"decode", py_decode, METH_VARARGS, "See baseline.decode."},
    {"is_sound", py_is_sound, METH_VARARGS, "See baseline.is_sound."},
    {"supported", py_supported, METH_NOARGS, "Whether this CPU can run the decoder."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "potluck.decode.jpeg._native",
    .m_doc = "A decoder of baseline JPEG files.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void)
{
    return PyModule_Create(&definition);
}
