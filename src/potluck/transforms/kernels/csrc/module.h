/* What the files of Python entry points share. Each function that fails has set an exception. */
#ifndef POTLUCK_MODULE_H
#define POTLUCK_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernel.h"

#define REFUSE(...) (PyErr_Format(PyExc_ValueError, __VA_ARGS__), false)

/* An "O&" converter to int. Bounding every number here means that no later sum or product can overflow. */
int bounded(PyObject *object, void *result);
/* The caller releases `view` whatever the result. */
bool get_buffer(const char *name, PyObject *object, bool writable, long long items, size_t item_size,
                Py_buffer *view);
const Path *find_path(const char *name);

/* For entry points that take their arguments as an array, which is several times quicker than a format. */
#define FAST(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL
bool has_arguments(Py_ssize_t count, Py_ssize_t expected);
/* These take a sequence of exactly `count` numbers. Sizes are bounded. */
bool read_sizes(PyObject *sequence, int count, int *sizes);
bool read_doubles(PyObject *sequence, int count, double *values);
bool read_path(PyObject *name, const Path **path);
bool check_box(const char *name, const Box *box, const char *image, int height, int width);
/* Turns a ValueError or an OverflowError into the answer False. */
PyObject *false_if_refused(void);

/* Lets other threads run, unless the work on so few bytes takes less time than a switch of threads. */
static inline PyThreadState *release_gil(size_t bytes)
{
    return bytes < 16 * 1024 ? NULL : PyEval_SaveThread();
}

static inline void take_gil(PyThreadState *thread)
{
    if (thread)
        PyEval_RestoreThread(thread);
}

extern PyMethodDef colour_methods[];
extern PyMethodDef geometry_methods[];
extern PyMethodDef edit_methods[];
extern PyMethodDef tensor_methods[];

#endif
