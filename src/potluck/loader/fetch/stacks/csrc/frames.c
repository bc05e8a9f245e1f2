/* Reading the interpreter's frames and objects while they change or are freed.
 *
 * No pointer is ever followed. The kernel copies the memory, and refuses an address that is not mapped. So a
 * race can give a wrong name, but no crash. */
#include "stacks.h"

#include <stddef.h>
#include <sys/uio.h>

#if PY_VERSION_HEX >= 0x030f0000 || defined(Py_GIL_DISABLED)
#error "The layout of this Python's frames is not known."
#elif PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe_structs.h>
#elif PY_VERSION_HEX >= 0x030b0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif

#if PY_VERSION_HEX >= 0x030b0000
typedef _PyInterpreterFrame Frame;
#define PREVIOUS previous
#define LOCALS localsplus
#define NAME co_qualname
#else
typedef PyFrameObject Frame;
#define PREVIOUS f_back
#define LOCALS f_localsplus
#define NAME co_name
#endif

#define LONGEST_TEXT 1024
#define LONGEST_TABLE (1 << 20)
#define TABLE_PADDING 16

static _Thread_local pid_t sampling_pid; /* Set in a sampling thread, which no forked child has. */

static ssize_t copy_some(void *to, const void *from, size_t size)
{
    struct iovec local = {to, size}, remote = {(void *)from, size};
    return process_vm_readv(sampling_pid ? sampling_pid : getpid(), &local, 1, &remote, 1, 0);
}

static bool copy(void *to, const void *from, size_t size)
{
    return from && copy_some(to, from, size) == (ssize_t)size;
}

static const Frame *innermost(const PyThreadState *state)
{
    const void *pointer = NULL;
#if PY_VERSION_HEX >= 0x030d0000
    copy(&pointer, &state->current_frame, sizeof pointer);
#elif PY_VERSION_HEX >= 0x030b0000
    if (copy(&pointer, &state->cframe, sizeof pointer) &&
        !copy(&pointer, &((const _PyCFrame *)pointer)->current_frame, sizeof pointer))
        return NULL;
#else
    copy(&pointer, &state->frame, sizeof pointer);
#endif
    return pointer;
}

/* From Python 3.14, a reference on the stack has flags in its lowest bits. */
static uintptr_t address_in(const void *reference)
{
    uintptr_t bits;
    memcpy(&bits, reference, sizeof bits);
    return bits & ~(uintptr_t)3;
}

/* An argument that an inner function uses is kept in a cell. */
static uintptr_t type_of(uintptr_t address)
{
    PyCellObject object;
    if (!copy(&object, (const void *)address, sizeof object))
        return 0;
    if (object.ob_base.ob_type == &PyCell_Type && !copy(&object, object.ob_ref, sizeof(PyObject)))
        return 0;
    return (uintptr_t)object.ob_base.ob_type;
}

static Call call_of(const Frame *frame)
{
#if PY_VERSION_HEX >= 0x030d0000
    uintptr_t code = address_in(&frame->f_executable), instruction = (uintptr_t)frame->instr_ptr;
    return (Call){code, instruction - code - offsetof(PyCodeObject, co_code_adaptive), 0};
#elif PY_VERSION_HEX >= 0x030b0000
    uintptr_t code = (uintptr_t)frame->f_code, instruction = (uintptr_t)frame->prev_instr;
    return (Call){code, instruction - code - offsetof(PyCodeObject, co_code_adaptive), 0};
#else
    return (Call){(uintptr_t)frame->f_code, 2 * frame->f_lasti, 0};
#endif
}

/* Fills `calls`, innermost first, up to the frame that runs `root`. Returns their number, or -1. */
int read_stack(const PyThreadState *state, const void *root, Call *calls)
{
    Frame frame;
    sampling_pid = getpid();
    const Frame *next = innermost(state);
    for (int count = 0; count < MOST_FRAMES; count++, next = frame.PREVIOUS) {
        if (!copy(&frame, next, sizeof frame))
            return -1;
        calls[count] = call_of(&frame);
        if (calls[count].code == (uintptr_t)root)
            return count;
        calls[count].type = type_of(address_in(frame.LOCALS));
    }
    return MOST_FRAMES;
}

static PyObject *text_at(const void *address)
{
    PyASCIIObject head;
    Py_UCS2 letters[LONGEST_TEXT];
    if (!copy(&head, address, sizeof head) || head.ob_base.ob_type != &PyUnicode_Type || !head.state.compact)
        return PyUnicode_FromString("");
    size_t width = head.state.kind, length = head.length;
    size_t start = head.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
    bool fits = (width == 1 || width == 2) && length <= LONGEST_TEXT;
    if (!fits || !copy(letters, (const char *)address + start, width * length))
        return PyUnicode_FromString("");
    return PyUnicode_FromKindAndData(width, letters, length);
}

/* The padding stops each version's parser within the table, whatever else is in it. */
static PyObject *line_table_at(const void *address)
{
    PyVarObject head;
    bool is_bytes = copy(&head, address, sizeof head) && head.ob_base.ob_type == &PyBytes_Type;
    size_t size = is_bytes && (size_t)head.ob_size <= LONGEST_TABLE ? head.ob_size : 0;
    PyObject *table = PyBytes_FromStringAndSize(NULL, size + TABLE_PADDING);
    if (table) {
        memset(PyBytes_AS_STRING(table), 2, size + TABLE_PADDING);
        copy(PyBytes_AS_STRING(table), (const char *)address + offsetof(PyBytesObject, ob_sval), size);
    }
    return table;
}

PyObject *describe_code(PyObject *module, PyObject *address)
{
    PyCodeObject code;
    if (!copy(&code, PyLong_AsVoidPtr(address), sizeof code) || ((PyObject *)&code)->ob_type != &PyCode_Type)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    return Py_BuildValue("NNiN", text_at(code.co_filename), text_at(code.NAME), code.co_firstlineno,
                         line_table_at(code.co_linetable));
}

PyObject *describe_type(PyObject *module, PyObject *address)
{
    PyTypeObject type;
    char name[128] = "";
    if (copy(&type, PyLong_AsVoidPtr(address), sizeof type) && type.tp_flags & Py_TPFLAGS_HEAPTYPE)
        copy_some(name, type.tp_name, sizeof name - 1);
    return PyErr_Occurred() ? NULL : PyUnicode_DecodeUTF8(name, strlen(name), "replace");
}
