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

extern PyMethodDef colour_methods[];
extern PyMethodDef edit_methods[];

#endif
