/* The Python entry points. Everything that could make the kernel leave its buffers is refused here. */
#include "module.h"

/* Fastest first. */
static const Path *const PATHS[] = {
#ifdef HAVE_AVX2_PATH
    &avx512_path,
    &avx2_path,
#endif
    &portable_path,
    NULL,
};

int bounded(PyObject *object, void *result)
{
    Py_ssize_t value = PyNumber_AsSsize_t(object, NULL);
    if (value == -1 && PyErr_Occurred())
        return false;
    if (value < 0 || value > MAX_SIDE)
        return REFUSE("The kernel takes sizes, offsets and filter numbers from 0 to %d, not %R.", MAX_SIDE,
                      object);
    *(int *)result = (int)value;
    return true;
}

static bool check_box(const char *name, const Box *box, const char *image, int height, int width)
{
    if (box->height > 0 && box->width > 0 && box->top + box->height <= height &&
        box->left + box->width <= width)
        return true;
    return REFUSE(
        "The %s (top %d, left %d, height %d, width %d) is empty or leaves the %s (height %d, width %d).",
        name, box->top, box->left, box->height, box->width, image, height, width);
}

static bool check_filter(int filter)
{
    int shape = filter & ~LIKE_TORCH;
    return shape == BILINEAR || shape == BICUBIC ||
           REFUSE("The kernel resamples with BILINEAR (2) or BICUBIC (3), not %d.", filter);
}

static bool check_geometry(const Request *request)
{
    if (request->channels != 1 && request->channels != 3)
        return REFUSE("The kernel takes 1 or 3 channels, not %d.", request->channels);
    return check_filter(request->filter) &&
           check_box("box", &request->box, "source", request->source_height, request->source_width) &&
           check_box("window", &request->window, "resized image", request->height, request->width);
}

bool get_buffer(const char *name, PyObject *object, bool writable, long long items, size_t item_size,
                Py_buffer *view)
{
    long long bytes = items * (long long)item_size;
    if (PyObject_GetBuffer(object, view, PyBUF_STRIDES) < 0)
        return false;
    if (!PyBuffer_IsContiguous(view, 'C'))
        return REFUSE("`%s` is not C-contiguous.", name);
    if (writable && view->readonly)
        return REFUSE("`%s` is read-only.", name);
    if (view->len != bytes)
        return REFUSE("`%s` has %zd bytes, where the other arguments call for %lld.", name, view->len, bytes);
    if ((uintptr_t)view->buf % item_size)
        return REFUSE("`%s` holds float32, so it must start at a multiple of %zu bytes.", name, item_size);
    return true;
}

const Path *find_path(const char *name)
{
    for (const Path *const *path = PATHS; *path; path++)
        if (strcmp((*path)->name, name) == 0 && (*path)->supported())
            return *path;
    PyErr_Format(PyExc_ValueError, "This CPU has no kernel path named '%s'; paths() lists those it has.",
                 name);
    return NULL;
}

static bool render_without_gil(const Request *request, const Path *path)
{
    bool done;
    Py_BEGIN_ALLOW_THREADS
    done = render(request, path);
    Py_END_ALLOW_THREADS
    if (!done)
        PyErr_NoMemory();
    return done;
}

static bool render_buffers(Request *request, const Path *path, PyObject *source, PyObject *out,
                           PyObject *table)
{
    long long channels = request->channels;
    long long source_samples = channels * request->source_height * request->source_width;
    long long out_samples = channels * request->window.height * request->window.width;
    bool floats = table != Py_None;
    Py_buffer source_view = {0}, out_view = {0}, table_view = {0};
    bool done = get_buffer("source", source, false, source_samples, 1, &source_view) &&
                get_buffer("out", out, true, out_samples, floats ? sizeof(float) : 1, &out_view) &&
                (!floats || get_buffer("table", table, false, channels * LEVELS, sizeof(float), &table_view));
    if (done) {
        request->source = source_view.buf;
        request->out = out_view.buf;
        request->table = table_view.buf;
        done = render_without_gil(request, path);
    }
    PyBuffer_Release(&source_view);
    PyBuffer_Release(&out_view);
    PyBuffer_Release(&table_view);
    return done;
}

#define BOX_FIELDS(box) bounded, &box.top, bounded, &box.left, bounded, &box.height, bounded, &box.width

static PyObject *py_render(PyObject *Py_UNUSED(module), PyObject *args)
{
    Request request = {0};
    PyObject *source, *out, *table;
    int flip_x, flip_y, planar, vertical_first;
    const char *path_name;
    if (!PyArg_ParseTuple(args, "O(O&O&O&)(O&O&O&O&)(O&O&)O&(O&O&O&O&)ppOpOps:render", &source,
                          bounded, &request.source_height, bounded, &request.source_width,
                          bounded, &request.channels, BOX_FIELDS(request.box),
                          bounded, &request.height, bounded, &request.width, bounded, &request.filter,
                          BOX_FIELDS(request.window), &flip_x, &flip_y, &out, &planar, &table,
                          &vertical_first, &path_name))
        return NULL;
    request.flip_x = flip_x;
    request.flip_y = flip_y;
    request.planar = planar;
    request.vertical_first = vertical_first;
    const Path *path = find_path(path_name);
    if (!path || !check_geometry(&request) || !render_buffers(&request, path, source, out, table))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *py_rounds_clearly(PyObject *Py_UNUSED(module), PyObject *args)
{
    int size, new_size, filter;
    if (!PyArg_ParseTuple(args, "O&O&O&:rounds_clearly", bounded, &size, bounded, &new_size, bounded, &filter) ||
        !check_filter(filter))
        return NULL;
    return PyBool_FromLong(size && new_size && rounds_clearly(filter, size, new_size));
}

static PyObject *py_paths(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    PyObject *names = PyList_New(0);
    for (const Path *const *path = PATHS; names && *path; path++) {
        if (!(*path)->supported())
            continue;
        PyObject *name = PyUnicode_FromString((*path)->name);
        if (!name || PyList_Append(names, name) < 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"render", py_render, METH_VARARGS, "kernels.render, followed by the pass order and the name of a path."},
    {"rounds_clearly", py_rounds_clearly, METH_VARARGS, "For one axis, see kernels.can_resize_like_torch."},
    {"paths", py_paths, METH_NOARGS, "The paths that this CPU can run, fastest first."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "potluck.transforms.kernels._native",
    .m_doc = "Fused crop, resize, flip and conversion.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "MAX_SIDE", MAX_SIDE) < 0 ||
                   PyModule_AddFunctions(module, edit_methods) < 0 ||
                   PyModule_AddFunctions(module, colour_methods) < 0))
        Py_CLEAR(module);
    return module;
}
