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
    int overflow; /* which gives -1 */
    long value = PyLong_AsLongAndOverflow(object, &overflow);
    if (value == -1 && PyErr_Occurred())
        return false;
    if (value < 0 || value > MAX_SIDE)
        return REFUSE("The kernel takes sizes, offsets and filter numbers from 0 to %d, not %R.", MAX_SIDE,
                      object);
    *(int *)result = (int)value;
    return true;
}

bool has_arguments(Py_ssize_t count, Py_ssize_t expected)
{
    if (count != expected)
        PyErr_Format(PyExc_TypeError, "The kernel takes %zd arguments, not %zd.", expected, count);
    return count == expected;
}

static PyObject *tuple_of(PyObject *sequence, int count)
{
    PyObject *tuple = PyTuple_CheckExact(sequence) ? Py_NewRef(sequence) : PySequence_Tuple(sequence);
    if (tuple && PyTuple_GET_SIZE(tuple) != count) {
        PyErr_Format(PyExc_ValueError, "The kernel takes %d numbers here, not %R.", count, sequence);
        Py_CLEAR(tuple);
    }
    return tuple;
}

bool read_sizes(PyObject *sequence, int count, int *sizes)
{
    PyObject *tuple = tuple_of(sequence, count);
    bool read = tuple != NULL;
    for (int i = 0; read && i < count; i++)
        read = bounded(PyTuple_GET_ITEM(tuple, i), sizes + i);
    Py_XDECREF(tuple);
    return read;
}

bool read_doubles(PyObject *sequence, int count, double *values)
{
    PyObject *tuple = tuple_of(sequence, count);
    bool read = tuple != NULL;
    for (int i = 0; read && i < count; i++)
        read = (values[i] = PyFloat_AsDouble(PyTuple_GET_ITEM(tuple, i))) != -1.0 || !PyErr_Occurred();
    Py_XDECREF(tuple);
    return read;
}

static bool read_box(PyObject *sequence, Box *box)
{
    int numbers[4];
    if (!read_sizes(sequence, 4, numbers))
        return false;
    *box = (Box){numbers[0], numbers[1], numbers[2], numbers[3]};
    return true;
}

static bool read_flag(PyObject *object, bool *flag)
{
    int truth = PyObject_IsTrue(object);
    *flag = truth > 0;
    return truth >= 0;
}

PyObject *false_if_refused(void)
{
    if (!PyErr_ExceptionMatches(PyExc_ValueError) && !PyErr_ExceptionMatches(PyExc_OverflowError))
        return NULL;
    PyErr_Clear();
    Py_RETURN_FALSE;
}

bool check_box(const char *name, const Box *box, const char *image, int height, int width)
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
    return filter < FILTERS || filter == BILINEAR + LIKE_TORCH || filter == BICUBIC + LIKE_TORCH ||
           REFUSE("The kernel has no filter with the number %d.", filter);
}

static bool check_axis(const Axis *axis)
{
    return (axis->new_size && axis->from >= 0 && axis->from < axis->to && axis->to <= axis->size) ||
           REFUSE("The size or the part is empty, or the part leaves the box.");
}

/* Completes two axes that have their sizes. */
static bool read_part(PyObject *part, int filter, Axis *x, Axis *y)
{
    double corners[4] = {0, 0, x->size, y->size};
    if (part != Py_None && filter & LIKE_TORCH)
        return REFUSE("torch's filters resize the whole box, not a part.");
    if (part != Py_None && !read_doubles(part, 4, corners))
        return false;
    x->from = (float)corners[0], y->from = (float)corners[1], x->to = (float)corners[2], y->to = (float)corners[3];
    return check_filter(filter) && check_axis(x) && check_axis(y);
}

/* Reads a shape, a box, a size, a filter and a window. */
static bool read_geometry(PyObject *const *args, PyObject *part, Request *request)
{
    int shape[3], size[2];
    if (!read_sizes(args[0], 3, shape) || !read_box(args[1], &request->box) || !read_sizes(args[2], 2, size) ||
        !bounded(args[3], &request->filter) || !read_box(args[4], &request->window))
        return false;
    request->source_height = shape[0], request->source_width = shape[1], request->channels = shape[2];
    request->x = (Axis){.size = request->box.width, .new_size = size[1]};
    request->y = (Axis){.size = request->box.height, .new_size = size[0]};
    if (request->channels != 1 && request->channels != 3)
        return REFUSE("The kernel takes 1 or 3 channels, not %d.", request->channels);
    return check_box("box", &request->box, "source", shape[0], shape[1]) &&
           check_box("window", &request->window, "resized image", size[0], size[1]) &&
           read_part(part, request->filter, &request->x, &request->y);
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

bool read_path(PyObject *name, const Path **path)
{
    const char *text = PyUnicode_AsUTF8(name);
    return text && (*path = find_path(text));
}

static Isa fastest_isa(void)
{
    const Path *const *path = PATHS;
    while (!(*path)->supported())
        path++;
    return (*path)->isa;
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
        PyThreadState *thread = release_gil((size_t)(source_samples + out_samples));
        done = render(request, path);
        take_gil(thread);
        if (!done)
            PyErr_NoMemory();
    }
    PyBuffer_Release(&source_view);
    PyBuffer_Release(&out_view);
    PyBuffer_Release(&table_view);
    return done;
}

/* When Pillow 13 runs the vertical pass first. A width that grows counts as shrinking by a negative amount. */
static bool height_shrinks_most(Axis x, Axis y)
{
    return y.size - y.new_size > max(0, 2 * (x.size - x.new_size));
}

static PyObject *py_render(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Request request;
    const Path *path;
    bool reorders;
    if (!has_arguments(count, 14) || !read_geometry(args + 1, args[11], &request) ||
        !read_flag(args[6], &request.flip_x) || !read_flag(args[7], &request.flip_y) ||
        !read_flag(args[9], &request.planar) || !read_flag(args[12], &reorders) || !read_path(args[13], &path))
        return NULL;
    request.vertical_first = reorders && request.filter < LIKE_TORCH && height_shrinks_most(request.x, request.y);
    return render_buffers(&request, path, args[0], args[8], args[10]) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_can_resize(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    Axis x, y;
    int filter;
    if (!has_arguments(count, 6))
        return NULL;
    bool fits = bounded(args[0], &y.size) && bounded(args[1], &x.size) && bounded(args[2], &y.new_size) &&
                bounded(args[3], &x.new_size) && bounded(args[4], &filter) && read_part(args[5], filter, &x, &y);
    return fits ? Py_NewRef(Py_True) : false_if_refused();
}

static PyObject *py_rounds_clearly(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    int size, new_size, filter;
    if (!has_arguments(count, 3) || !bounded(args[0], &size) || !bounded(args[1], &new_size) ||
        !bounded(args[2], &filter) || !check_filter(filter | LIKE_TORCH))
        return NULL;
    return PyBool_FromLong(size && new_size && rounds_clearly(fastest_isa(), filter, size, new_size));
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
    {"render", FAST(py_render), "kernels.render, then whether Pillow reorders its passes, and a path's name."},
    {"can_resize", FAST(py_can_resize), "Whether render takes these arguments of kernels.can_resize."},
    {"rounds_clearly", FAST(py_rounds_clearly), "For one axis, see kernels.can_resize_like_torch."},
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
                   PyModule_AddFunctions(module, tensor_methods) < 0 ||
                   PyModule_AddFunctions(module, geometry_methods) < 0 ||
                   PyModule_AddFunctions(module, edit_methods) < 0 ||
                   PyModule_AddFunctions(module, colour_methods) < 0))
        Py_CLEAR(module);
    return module;
}
