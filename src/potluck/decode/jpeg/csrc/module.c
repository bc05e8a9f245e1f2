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

static bool open_file(const Py_buffer *file, int width, int height, int channels, Frame *frame)
{
    return supported() && read_headers(file->buf, file->len, frame) && frame->width == width &&
           frame->height == height && frame->channels == channels;
}

#ifdef HAVE_DECODER

/* Returns None if the file is declined, and otherwise its index: the given one, a new one, or no bytes. */
static PyObject *decode(const Frame *frame, Part part, Layout layout, uint8_t *out, const Py_buffer *index)
{
    bool fits = index->obj && index_fits(frame, index->buf, index->len);
    size_t size = index->obj && !fits ? index_size(frame) : 0;
    PyObject *made = PyBytes_FromStringAndSize(NULL, size);
    if (!made)
        return NULL;
    uint8_t *room = size ? (uint8_t *)PyBytes_AS_STRING(made) : NULL;
    Outcome outcome;
    Py_BEGIN_ALLOW_THREADS
    if (fits)
        outcome = decode_segments(frame, part, layout, out, index->buf) ? DECODED : DECLINED;
    else
        outcome = decode_frame(frame, part, layout, out, room);
    Py_END_ALLOW_THREADS
    if (outcome == INDEXED)
        return made;
    Py_DECREF(made);
    if (outcome == DECLINED)
        Py_RETURN_NONE;
    return fits ? Py_NewRef(index->obj) : PyBytes_FromString("");
}

#else
#define decode(...) NULL
#define is_sound(frame) false
#endif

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

/* With no name, the layout is the file's own. */
static bool find_layout(const char *name, int channels, Layout *layout)
{
    static const char *const NAMES[] = {[GREY] = "L", [RGB] = "RGB", [BGR] = "BGR"};
    if (!name)
        name = NAMES[channels == 1 ? GREY : RGB];
    for (*layout = GREY; *layout <= BGR; ++*layout)
        if (strcmp(name, NAMES[*layout]) == 0)
            return true;
    PyErr_Format(PyExc_ValueError, "The layout is \"L\", \"RGB\" or \"BGR\", not \"%s\".", name);
    return false;
}

static PyObject *py_decode(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer file, out, index = {0};
    int width, height, channels;
    Part part;
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "y*iiiw*(iiii)|zy*:decode", &file, &width, &height, &channels, &out,
                          &part.top, &part.left, &part.bottom, &part.right, &name, &index))
        return NULL;
    Layout layout;
    Frame frame;
    PyObject *result = NULL;
    if (find_layout(name, channels, &layout) &&
        check_size(&out, width, height, name ? channels_of(layout) : channels) &&
        check_part(part, width, height)) {
        bool opened = open_file(&file, width, height, channels, &frame);
        result = opened ? decode(&frame, part, layout, out.buf, &index) : Py_NewRef(Py_None);
    }
    PyBuffer_Release(&file);
    PyBuffer_Release(&out);
    PyBuffer_Release(&index);
    return result;
}

static PyObject *py_is_sound(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer file;
    int width, height, channels;
    if (!PyArg_ParseTuple(args, "y*iii:is_sound", &file, &width, &height, &channels))
        return NULL;
    Frame frame;
    bool sound = open_file(&file, width, height, channels, &frame) && is_sound(&frame);
    PyBuffer_Release(&file);
    return PyBool_FromLong(sound);
}

/* A block of 64 samples takes two bits at least, so a file that claims more pixels than this is damaged. */
enum { MOST_PIXELS_PER_BYTE = 256 };

static PyObject *py_read_header(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *content; /* Bytes, since the segments must not change between the readings. */
    if (!PyArg_ParseTuple(args, "S:read_header", &content))
        return NULL;
    const uint8_t *file = (const uint8_t *)PyBytes_AS_STRING(content);
    Frame frame;
    if (!supported() || !read_headers(file, PyBytes_GET_SIZE(content), &frame) ||
        (int64_t)frame.width * frame.height / MOST_PIXELS_PER_BYTE > frame.end - frame.scan)
        Py_RETURN_NONE;
    PyObject *app1 = PyBytes_FromStringAndSize(NULL, copy_app1_segments(file, &frame, NULL));
    if (!app1)
        return NULL;
    copy_app1_segments(file, &frame, (uint8_t *)PyBytes_AS_STRING(app1));
    return Py_BuildValue("iiiN", frame.width, frame.height, frame.channels, app1);
}

static PyObject *py_supported(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyBool_FromLong(supported());
}

static PyMethodDef methods[] = {
    {"decode", py_decode, METH_VARARGS, "See jpeg.decode."},
    {"is_sound", py_is_sound, METH_VARARGS, "See jpeg.is_sound."},
    {"read_header", py_read_header, METH_VARARGS, "See jpeg.read_header."},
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
