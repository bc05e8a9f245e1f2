/* Counts FFmpeg's complaints. Its codecs log from threads of their own, where Python could deadlock. */
#include <Python.h>
#include <link.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <string.h>

#define AV_LOG_ERROR 16

typedef void (*Callback)(void *context, int level, const char *format, va_list arguments);

static void (*set_callback)(Callback);
static Callback volatile *slot; /* The variable in which FFmpeg keeps its callback. */
static _Atomic Callback previous;
static atomic_ulong complaints;

static void count_and_pass_on(void *context, int level, const char *format, va_list arguments)
{
    /* The upper bits of a level are a colour. Concealment is logged as mere information. */
    if (level < 0 || (level & 0xff) <= AV_LOG_ERROR || (format && strstr(format, "concealing")))
        complaints++;
    Callback next = previous;
    if (next)
        next(context, level, format, arguments);
}

static int holds(const struct dl_phdr_info *library, uintptr_t address)
{
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD && address - library->dlpi_addr - part->p_vaddr < part->p_memsz)
            return 1;
    return 0;
}

/* FFmpeg can't be asked for its callback. So set ours, and see which word of the library's data changes. */
static int find_slot(struct dl_phdr_info *library, size_t size, void *unused)
{
    if (!holds(library, (uintptr_t)set_callback))
        return 0;
    struct Word { Callback volatile *address, before; } *words = NULL, *more;
    size_t count = 0;
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++) {
        uintptr_t start = library->dlpi_addr + part->p_vaddr, end = start + part->p_filesz;
        if (part->p_type != PT_LOAD || !(part->p_flags & PF_W))
            continue;
        if (!(more = realloc(words, (count + part->p_filesz / sizeof(Callback) + 1) * sizeof *words)))
            goto done;
        words = more;
        for (uintptr_t at = start + -start % sizeof(Callback); at + sizeof(Callback) <= end; at += sizeof(Callback))
            words[count++] = (struct Word){(Callback *)at, *(Callback *)at};
    }
    set_callback(count_and_pass_on);
    while (count--)
        if (*words[count].address == count_and_pass_on)
            slot = words[count].address, previous = words[count].before;
done:
    free(words);
    return 1;
}

static PyObject *attach(PyObject *module, PyObject *address)
{
    if ((set_callback = (void (*)(Callback))PyLong_AsVoidPtr(address)) && !slot)
        dl_iterate_phdr(find_slot, NULL);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(slot != NULL);
}

static PyObject *count(PyObject *module, PyObject *unused)
{
    if (slot && *slot != count_and_pass_on) { /* Somebody has set another, so complaints may have been missed. */
        previous = *slot;
        set_callback(count_and_pass_on);
        complaints++;
    }
    return PyLong_FromUnsignedLong(complaints);
}

static PyMethodDef methods[] = {
    {"attach", attach, METH_O, "Start counting, given the address of av_log_set_callback. Return the success."},
    {"count", count, METH_NOARGS, "Return the number of complaints so far."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "potluck.decode.ffmpeg_log._native",
    .m_doc = "Counts FFmpeg's complaints.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void)
{
    return PyModule_Create(&definition);
}
