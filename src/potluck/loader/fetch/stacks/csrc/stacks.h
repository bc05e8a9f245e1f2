/* Sampling one thread's Python stack from a thread that never takes the interpreter's lock. */
#pragma once

#define PY_SSIZE_T_CLEAN
#define Py_BUILD_CORE_MODULE /* The layout of a frame is in an internal header. */
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>

#define MOST_FRAMES 64

/* Plain numbers, since the objects may have gone by the time that they are looked at. */
typedef struct {
    uintptr_t code;
    uintptr_t offset; /* Of the instruction, in bytes. */
    uintptr_t type;   /* Of the first argument, or 0. */
} Call;

/* In the order of `_WAITS` in `naming.py`. */
typedef enum { RUNNING, STORAGE, SLEEP, LOCK, PEER, SYSTEM } Wait;

/* What the previous look at a waiting thread found. */
typedef struct {
    double at, others_cpu_s;
    long major_faults;
} WaitHistory;

/* frames.c */
int read_stack(const PyThreadState *state, const void *root, Call *calls);
PyObject *describe_code(PyObject *module, PyObject *address);
PyObject *describe_type(PyObject *module, PyObject *address);

/* waits.c */
double seconds(clockid_t clock);
void start_history(WaitHistory *history, clockid_t thread_clock);
Wait read_wait(int syscall_file, clockid_t thread_clock, WaitHistory *history);
