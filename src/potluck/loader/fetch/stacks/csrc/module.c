/* The sampling thread, and the Python type that owns it.
 *
 * The thread gets no signal, allocates nothing and calls no Python. Its only lock is the sampler's own. */
#include "stacks.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>

#define LEAST_INTERVAL_S 0.01
#define MOST_INTERVAL_S 0.5
#define RARITY 400    /* The thread sleeps this many times as long as it runs. */
#define HEAD_START 12 /* Stacks that count as free, so that a short run has enough. */
#define MOST_IDLE 100 /* Intervals, after which the thread ends. */
#define MOST_KEPT 256

typedef struct {
    Wait wait;
    int depth;
    Call calls[MOST_FRAMES];
} Stack;

typedef struct {
    PyObject_HEAD
    PyObject *root; /* The code at whose frame a stack ends. */
    atomic_int is_active, must_end, has_ended;

    /* These belong to the running thread, if `pid` is set. */
    pid_t pid;
    pthread_t thread;
    PyThreadState *state;
    uint64_t state_id; /* A later thread's state may have the same address. */
    clockid_t clock;
    int syscall_file;

    pthread_mutex_t lock; /* For the rest. */
    uint64_t seen;
    Stack *kept; /* All that were seen, or else a random choice of them. */
} Sampler;

/* Asks for a short time slice, so that a busy CPU takes this thread when it wakes and not when the target
 * next blocks. Linux before 6.12 ignores it. */
static void wake_promptly(void)
{
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t runtime, deadline, period;
    } settings;
    if (!syscall(SYS_sched_getattr, 0, &settings, sizeof settings, 0) && settings.policy == SCHED_OTHER) {
        settings.runtime = 100000;
        syscall(SYS_sched_setattr, 0, &settings, 0);
    }
}

static void sample(Sampler *self, WaitHistory *history, unsigned *seed)
{
    Stack stack;
    stack.wait = read_wait(self->syscall_file, self->clock, history);
    stack.depth = read_stack(self->state, self->root, stack.calls);
    if (stack.depth < 0 || pthread_mutex_trylock(&self->lock))
        return;
    uint64_t slot = self->seen < MOST_KEPT ? self->seen : rand_r(seed) % (self->seen + 1);
    if (slot < MOST_KEPT)
        self->kept[slot] = stack;
    self->seen++;
    pthread_mutex_unlock(&self->lock);
}

static void *run(void *argument)
{
    Sampler *self = argument;
    WaitHistory history;
    pthread_setname_np(pthread_self(), "potluck-sampler");
    wake_promptly();
    start_history(&history, self->clock);
    unsigned seed = (uint64_t)(history.at * 1e9);
    double spent_s = 0, stacks = HEAD_START;
    for (int idle = 0; idle < MOST_IDLE && !self->must_end; idle++) {
        /* The interval follows the mean cost and not the last, which would hide what follows a deep stack.
         * It is uneven, so that it can't fall into step with the dataset. */
        double began_s = seconds(CLOCK_THREAD_CPUTIME_ID);
        double mean_s = Py_MIN(Py_MAX(RARITY * spent_s / stacks, LEAST_INTERVAL_S), MOST_INTERVAL_S);
        struct timespec interval = {0, 1e9 * mean_s * (0.5 + (double)rand_r(&seed) / RAND_MAX)};
        syscall(SYS_futex, &self->must_end, FUTEX_WAIT_PRIVATE, 0, &interval, NULL, 0);
        if (self->is_active && !self->must_end) {
            sample(self, &history, &seed);
            spent_s += seconds(CLOCK_THREAD_CPUTIME_ID) - began_s;
            stacks++;
            idle = 0;
        }
    }
    close(self->syscall_file);
    self->has_ended = 1;
    return NULL;
}

/* A forked child has the sampler without its thread, which may have held the lock. */
static void end_thread(Sampler *self)
{
    if (!self->pid)
        return;
    if (self->pid == getpid()) {
        self->must_end = 1;
        syscall(SYS_futex, &self->must_end, FUTEX_WAKE_PRIVATE, 1, NULL, NULL, 0);
        pthread_join(self->thread, NULL);
    }
    pthread_mutex_init(&self->lock, NULL);
    self->pid = 0;
}

static void start_thread(Sampler *self)
{
    sigset_t all, before;
    self->must_end = self->has_ended = 0;
    self->state = PyThreadState_Get();
    self->state_id = PyThreadState_GetID(self->state);
    pthread_getcpuclockid(pthread_self(), &self->clock);
    if ((self->syscall_file = open("/proc/thread-self/syscall", O_RDONLY | O_CLOEXEC)) < 0)
        return;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&self->thread, NULL, run, self))
        close(self->syscall_file);
    else
        self->pid = getpid();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static PyObject *resume(Sampler *self, PyObject *unused)
{
    if (self->has_ended || self->state_id != PyThreadState_GetID(PyThreadState_Get())) {
        end_thread(self);
        start_thread(self);
    }
    atomic_store_explicit(&self->is_active, 1, memory_order_relaxed);
    Py_RETURN_NONE;
}

static PyObject *pause_sampling(Sampler *self, PyObject *unused)
{
    atomic_store_explicit(&self->is_active, 0, memory_order_relaxed);
    Py_RETURN_NONE;
}

static PyObject *end(Sampler *self, PyObject *unused)
{
    end_thread(self);
    self->has_ended = 1;
    Py_RETURN_NONE;
}

static PyObject *take(Sampler *self, PyObject *unused)
{
    if (self->pid && self->pid != getpid())
        Py_DECREF(end(self, NULL));
    PyObject *stacks = PyList_New(0);
    pthread_mutex_lock(&self->lock);
    uint64_t seen = self->seen;
    /* Bytes are not tracked by the collector, so making them can't run a finalizer under the lock. */
    for (uint64_t slot = 0; stacks && slot < seen && slot < MOST_KEPT; slot++) {
        const Stack *stack = &self->kept[slot];
        size_t size = stack->depth * sizeof(Call);
        PyObject *packed = PyBytes_FromStringAndSize(NULL, 1 + size);
        if (packed) {
            PyBytes_AS_STRING(packed)[0] = stack->wait;
            memcpy(PyBytes_AS_STRING(packed) + 1, stack->calls, size);
        }
        if (!packed || PyList_Append(stacks, packed))
            Py_CLEAR(stacks);
        Py_XDECREF(packed);
    }
    self->seen = 0;
    pthread_mutex_unlock(&self->lock);
    return Py_BuildValue("KN", (unsigned long long)seen, stacks);
}

static void free_sampler(Sampler *self)
{
    end_thread(self);
    Py_XDECREF(self->root);
    PyMem_RawFree(self->kept);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *new_sampler(PyTypeObject *type, PyObject *arguments, PyObject *keywords)
{
    PyObject *root;
    Sampler *self;
    if (!PyArg_ParseTuple(arguments, "O!", &PyCode_Type, &root) || !(self = (Sampler *)type->tp_alloc(type, 0)))
        return NULL;
    self->root = Py_NewRef(root);
    pthread_mutex_init(&self->lock, NULL);
    if (!(self->kept = PyMem_RawMalloc(MOST_KEPT * sizeof(Stack)))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static PyMethodDef methods[] = {
    {"resume", (PyCFunction)resume, METH_NOARGS},
    {"pause", (PyCFunction)pause_sampling, METH_NOARGS},
    {"end", (PyCFunction)end, METH_NOARGS},
    {"take", (PyCFunction)take, METH_NOARGS},
    {NULL},
};

static PyTypeObject sampler_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "potluck.loader.fetch.stacks._native.Sampler",
    .tp_basicsize = sizeof(Sampler),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = new_sampler,
    .tp_dealloc = (destructor)free_sampler,
    .tp_methods = methods,
};

static PyMethodDef functions[] = {
    {"describe_code", describe_code, METH_O},
    {"describe_type", describe_type, METH_O},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, functions};

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &sampler_type))
        Py_CLEAR(module);
    return module;
}
