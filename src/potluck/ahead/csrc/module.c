/* The readers as Python calls them, and two hooks in the interpreter. _native.pyi describes each function. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <fcntl.h>
#include <sys/resource.h>

#include "readers.h"

static PyObject *opener_for;
static initproc file_init;
static long changes;
static bool has_locked; /* Whether Python may have taken a POSIX lock. */

/* Stands in for FileIO's constructor, which every open() ends in. It only adds an opener, so the result,
   the audit event and any error are Python's own, and no function or class is replaced. */
static int init_file(PyObject *self, PyObject *args, PyObject *kwargs) {
    PyObject *path, *mode, *closes;
    bool is_plain = !kwargs && PyTuple_GET_SIZE(args) == 4 && PyTuple_GET_ITEM(args, 3) == Py_None &&
                    PyUnicode_CheckExact(path = PyTuple_GET_ITEM(args, 0)) &&
                    PyUnicode_CheckExact(mode = PyTuple_GET_ITEM(args, 1)) &&
                    !PyUnicode_CompareWithASCIIString(mode, "r");
    if (!is_plain || !Py_IsInitialized()) return file_init(self, args, kwargs);
    closes = PyTuple_GET_ITEM(args, 2);
    PyObject *opener = PyObject_CallOneArg(opener_for, path);
    PyObject *with_opener = opener ? PyTuple_Pack(4, path, mode, closes, opener) : NULL;
    int result = with_opener ? file_init(self, with_opener, NULL) : -1;
    Py_XDECREF(with_opener);
    Py_XDECREF(opener);
    return result;
}

static bool opens_to_write(PyObject *details) {
    PyObject *path = PyTuple_GET_ITEM(details, 0), *flags = PyTuple_GET_ITEM(details, 2);
    if (PyLong_Check(path) || !PyLong_Check(flags)) return false;
    if (!(PyLong_AsUnsignedLongMask(flags) & (O_WRONLY | O_RDWR))) return false;
    bool is_text = PyUnicode_Check(path) && PyUnicode_IS_ASCII(path);
    return !is_text || strncmp(PyUnicode_DATA(path), "/proc/", 6); /* As the pool is opened. */
}

static bool takes_lock(const char *event, PyObject *details) {
    if (strcmp(event, "fcntl.fcntl")) return strstr(event, ".lockf");
    if (PyTuple_GET_SIZE(details) != 3 || !PyLong_Check(PyTuple_GET_ITEM(details, 1))) return false;
    unsigned long command = PyLong_AsUnsignedLongMask(PyTuple_GET_ITEM(details, 1));
    return command == F_SETLK || command == F_SETLKW;
}

/* An audit hook. In C it costs next to nothing, although every id() and sys._getframe() calls it. */
static int count_change(const char *event, PyObject *details, void *unused) {
    static const char *const changing[] = {
        "os.rename", "os.remove", "os.link",        "os.symlink",       "os.chmod",
        "os.chown",  "os.system", "os.posix_spawn", "subprocess.Popen", NULL,
    };
    has_locked |= (event[0] == 'f' || event[0] == 'o') && takes_lock(event, details);
    if (event[0] != 'o' && (event[0] != 's' || event[1] == 'y')) return 0;
    Py_ssize_t count = PyTuple_GET_SIZE(details);
    if (!strcmp(event, "open")) changes += count == 3 && opens_to_write(details);
    if (count == 2) { /* Potluck's own files in memory go by descriptors, and its server by a path. */
        changes += !strcmp(event, "os.truncate") && !PyLong_Check(PyTuple_GET_ITEM(details, 0));
        changes += !strcmp(event, "socket.connect") && PyTuple_Check(PyTuple_GET_ITEM(details, 1));
    }
    for (const char *const *name = changing; *name; name++) changes += !strcmp(event, *name);
    return 0;
}

static PyObject *install(PyObject *module, PyObject *args) {
    PyTypeObject *file_class;
    PyObject *function;
    if (!PyArg_ParseTuple(args, "O!O", &PyType_Type, &file_class, &function)) return NULL;
    if (opener_for) Py_RETURN_NONE;
    if (PySys_AddAuditHook(count_change, NULL)) return NULL;
    opener_for = Py_NewRef(function);
    file_init = file_class->tp_init;
    file_class->tp_init = init_file;
    Py_RETURN_NONE;
}

static PyObject *writes(PyObject *module, PyObject *unused) {
    struct rusage usage;
    return PyLong_FromLong(changes + (getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_oublock));
}

static PyObject *submit(PyObject *module, PyObject *args) {
    const char *path;
    Py_ssize_t length;
    int depth;
    long long budget;
    if (!PyArg_ParseTuple(args, "y#iL", &path, &length, &depth, &budget)) return NULL;
    bool is_valid = path[0] == '/' && strlen(path) == (size_t)length;
    return PyLong_FromLongLong(is_valid ? readers_submit(path, depth, budget) : -1);
}

static PyObject *wait_for(PyObject *module, PyObject *args) {
    long long ticket;
    double timeout_s;
    Outcome it;
    if (!PyArg_ParseTuple(args, "Ld", &ticket, &timeout_s)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool is_over = readers_wait(ticket, timeout_s, &it);
    PyEval_RestoreThread(thread);
    if (!is_over) Py_RETURN_NONE;
    return Py_BuildValue("iLddiNN", it.fd, (long long)it.size, it.age_s, it.seconds, it.depth,
                         PyBool_FromLong(it.blocked), PyBool_FromLong(it.late));
}

static PyObject *is_unchanged(PyObject *module, PyObject *args) {
    long long ticket;
    if (!PyArg_ParseTuple(args, "L", &ticket)) return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    bool result = readers_is_unchanged(ticket);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(result);
}

static PyObject *release(PyObject *module, PyObject *args) {
    long long ticket;
    int was_used, keep_open;
    if (!PyArg_ParseTuple(args, "Lpp", &ticket, &was_used, &keep_open)) return NULL;
    bool seems_unlocked = was_used && !has_locked; /* The sample's own close would have dropped an earlier lock. */
    PyThreadState *thread = PyEval_SaveThread();
    readers_release(ticket, seems_unlocked, keep_open);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"install", install, METH_VARARGS},
    {"writes", writes, METH_NOARGS},
    {"submit", submit, METH_VARARGS},
    {"wait", wait_for, METH_VARARGS},
    {"is_unchanged", is_unchanged, METH_VARARGS},
    {"release", release, METH_VARARGS},
    {NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, functions};

PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&definition); }
