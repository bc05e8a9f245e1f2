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

static bool decode(const Py_buffer *file, int width, int height, int channels, uint8_t *out)
{
    Frame frame;
    if (!supported() || !read_headers(file->buf, file->len, &frame))
        return false;
    if (frame.width != width || frame.height != height || frame.channels != channels)
        return false;
#ifdef HAVE_DECODER
    return decode_frame(&frame, out);
#else
    (void)out;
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

static PyObject *py_decode(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer file, out;
    int width, height, channels;
    if (!PyArg_ParseTuple(args, "y*iiiw*:decode", &file, &width, &height, &channels, &out))
        return NULL;
    bool valid = check_size(&out, width, height, channels), accepted = false;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        accepted = decode(&file, width, height, channels, out.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&file);
    PyBuffer_Release(&out);
    return valid ? PyBool_FromLong(accepted) : NULL;
}

static PyObject *py_supported(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(supported());
}

static PyMethodDef methods[] = {
    {"decode", py_decode, METH_VARARGS, "See baseline.decode."},
    {"supported", py_supported, METH_NOARGS, "Whether this CPU can run the decoder."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "potluck.seams.baseline._native",
    .m_doc = "A decoder of baseline JPEG files.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void)
{
    return PyModule_Create(&definition);
}
