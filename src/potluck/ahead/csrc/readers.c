/* See readers.h. One lock guards a fixed table of reads, and is never held while the storage is used. */

#define _GNU_SOURCE
#include "readers.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <time.h>
#include <unistd.h>

#define MOST_THREADS 64
#define CHUNK (1 << 20)
#define STACK (256 << 10)
#define REMOTE_LOCKS 4 /* So many slow queries show that a server keeps the locks, as on NFS. */
#define IDLE_S 1.0 /* A thread with no work for this long ends. */

typedef enum { FREE, QUEUED, RUNNING, DONE, DROPPED } State; /* A DROPPED read is still running. */

typedef struct {
    _Atomic State state;
    int64_t ticket; /* Grows with each read. Its remainder is the read's place in the table. */
    int64_t charged;
    Outcome outcome;
    struct statx status; /* From before the file was opened. */
} Read;

static Read reads[MOST_READS];
static char paths[MOST_READS][PATH_MAX];
static char discarded[CHUNK]; /* Every thread reads into it, and nothing looks at it. */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work, has_ended;
static pthread_once_t once = PTHREAD_ONCE_INIT;
static int depth = 1, running, threads, idle, starting;
static int64_t budget, charged, submitted;
static _Atomic bool has_met_lock;
static _Atomic unsigned slow_queries; /* In a row: those about a lock that had to wait. */
static _Atomic uint64_t cached_device = -1;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

/* Returns false once the deadline has passed. */
static bool wait_until(pthread_cond_t *condition, double deadline) {
    struct timespec time = {(time_t)deadline, (long)((deadline - (time_t)deadline) * 1e9)};
    return pthread_cond_timedwait(condition, &lock, &time) == 0;
}

static long sleeps(void) {
    struct rusage usage;
    return getrusage(RUSAGE_THREAD, &usage) ? 0 : usage.ru_nvcsw;
}

/* Opening a pipe or a device has effects. O_PATH has none, and holds on to the file that was examined. */
static int open_regular(const char *path, struct statx *status) {
    int fd = -1, handle = open(path, O_PATH | O_CLOEXEC);
    if (handle < 0) return -1;
    bool is_known = !statx(handle, "", AT_EMPTY_PATH, STATX_BASIC_STATS, status);
    if (is_known && S_ISREG(status->stx_mode) && status->stx_size > 0) {
        char link[40];
        snprintf(link, sizeof link, "/proc/self/fd/%d", handle);
        fd = open(link, O_RDONLY | O_CLOEXEC);
    }
    close(handle);
    return fd;
}

static uint64_t device_of(const struct statx *status) {
    return makedev(status->stx_dev_major, status->stx_dev_minor);
}

static bool is_same_time(struct statx_timestamp one, struct statx_timestamp other) {
    return one.tv_sec == other.tv_sec && one.tv_nsec == other.tv_nsec;
}

static double age_of(struct statx_timestamp then, struct timespec at) {
    return (double)at.tv_sec - then.tv_sec + ((double)at.tv_nsec - then.tv_nsec) / 1e9;
}

/* Any close of a file drops the process's POSIX locks on it. So a locked file stays open for good, and since
   it may be a database, nothing more is read. Called without the lock. */
static void close_unless_locked(int fd) {
    struct flock held = {.l_type = F_WRLCK};
    long slept = sleeps();
    bool is_locked = !fcntl(fd, F_OFD_GETLK, &held) && held.l_type != F_UNLCK;
    slow_queries = sleeps() != slept ? slow_queries + 1 : 0;
    if (is_locked) has_met_lock = true;
    else close(fd);
}

/* FUSE's direct_io files bypass the page cache, so they would be read twice. They refuse shared mappings. */
static bool uses_page_cache(int fd, uint64_t device) {
    if (device == cached_device) return true;
    void *page = mmap(NULL, 1, PROT_READ, MAP_SHARED, fd, 0);
    if (page == MAP_FAILED) return errno != ENODEV;
    munmap(page, 1);
    cached_device = device;
    return true;
}

static bool is_dropped(Read *read) {
    return read->state == DROPPED;
}

/* Reads as much of the file as the budget has room for. Called, and returns, with the lock. */
static void run(Read *read) {
    int limit = depth;
    pthread_mutex_unlock(&lock);
    struct statx status = {0};
    struct timespec date;
    clock_gettime(CLOCK_REALTIME, &date);
    long slept = sleeps();
    double began = now();
    int fd = open_regular(paths[read - reads], &status);
    pthread_mutex_lock(&lock);
    read->outcome.fd = fd; /* At once, so that a forked child closes it. */
    pthread_mutex_unlock(&lock);
    int64_t wanted = fd >= 0 && uses_page_cache(fd, device_of(&status)) ? status.stx_size : 0;
    bool blocked = sleeps() != slept;

    pthread_mutex_lock(&lock);
    int64_t room = read->state == RUNNING && budget > charged ? budget - charged : 0;
    charged += read->charged = wanted = wanted < room ? wanted : room;
    pthread_mutex_unlock(&lock);

    ssize_t count = 1;
    slept = sleeps();
    for (int64_t at = 0; at < wanted && count > 0 && !is_dropped(read); at += count) {
        count = pread(fd, discarded, wanted - at < CHUNK ? wanted - at : CHUNK, at);
    }
    blocked |= sleeps() != slept;
    int64_t size = fd < 0 || count < 0 ? -1 : (int64_t)status.stx_size;
    double written_s = age_of(status.stx_mtime, date), changed_s = age_of(status.stx_ctime, date);
    double age_s = written_s < changed_s ? written_s : changed_s;

    pthread_mutex_lock(&lock);
    if (read->state == RUNNING) {
        read->outcome = (Outcome){fd, size, age_s, now() - began, limit, blocked, false};
        read->status = status;
        read->state = DONE;
        running--;
        pthread_cond_broadcast(&has_ended);
    } else {
        read->state = FREE;
        pthread_mutex_unlock(&lock);
        if (fd >= 0) close_unless_locked(fd);
        pthread_mutex_lock(&lock);
    }
}

/* Returns the oldest queued read, if another may run. */
static Read *next_work(void) {
    Read *oldest = NULL;
    for (Read *read = reads; running < depth && read < reads + MOST_READS; read++) {
        if (read->state == QUEUED && (!oldest || read->ticket < oldest->ticket)) oldest = read;
    }
    return oldest;
}

static void *serve(void *);

/* Sees that a thread is on its way if there is work. That thread calls this in turn. */
static void wake(void) {
    if (starting || !next_work()) return;
    if (idle) {
        pthread_cond_signal(&has_work);
    } else if (threads < MOST_THREADS) {
        pthread_t thread;
        pthread_attr_t options;
        sigset_t all, before; /* The new thread inherits the mask, so signals go where they went before. */
        sigfillset(&all);
        pthread_attr_init(&options);
        pthread_attr_setstacksize(&options, STACK);
        pthread_attr_setdetachstate(&options, PTHREAD_CREATE_DETACHED);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        threads += starting = !pthread_create(&thread, &options, serve, NULL);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        pthread_attr_destroy(&options);
    }
}

static void *serve(void *unused) {
    pthread_setname_np(pthread_self(), "potluck-reader");
    pthread_mutex_lock(&lock);
    starting = 0;
    for (bool was_woken = true;;) {
        Read *read = next_work();
        if (read) {
            read->state = RUNNING;
            running++;
            wake();
            run(read);
            was_woken = true;
        } else if (was_woken) {
            idle++;
            was_woken = wait_until(&has_work, now() + IDLE_S);
            idle--;
        } else {
            break;
        }
    }
    threads--;
    pthread_mutex_unlock(&lock);
    return unused;
}

static void reset(void) {
    pthread_condattr_t options;
    pthread_condattr_init(&options);
    pthread_condattr_setclock(&options, CLOCK_MONOTONIC);
    pthread_cond_init(&has_work, &options);
    pthread_cond_init(&has_ended, &options);
    charged = running = threads = idle = starting = 0;
    has_met_lock = false; /* A child inherits no POSIX lock. */
}

static void before_fork(void) { pthread_mutex_lock(&lock); }

static void after_fork_in_parent(void) { pthread_mutex_unlock(&lock); }

/* The child has no readers, and its tickets are void. */
static void after_fork_in_child(void) {
    for (Read *read = reads; read < reads + MOST_READS; read++) {
        if (read->state != FREE && read->outcome.fd >= 0) close(read->outcome.fd);
        read->state = FREE;
    }
    reset();
    pthread_mutex_unlock(&lock);
}

static void set_up(void) {
    reset();
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static void enter(void) {
    pthread_once(&once, set_up);
    pthread_mutex_lock(&lock);
}

static void leave(void) {
    wake();
    pthread_mutex_unlock(&lock);
}

/* Returns a ticket's read, unless it has been released. */
static Read *read_of(int64_t ticket) {
    Read *read = &reads[(uint64_t)ticket % MOST_READS];
    return read->ticket == ticket && read->state >= QUEUED && read->state <= DONE ? read : NULL;
}

int64_t readers_submit(const char *path, int new_depth, int64_t new_budget) {
    int64_t ticket = -1;
    if (strlen(path) >= PATH_MAX || has_met_lock) return ticket;
    enter();
    depth = new_depth;
    budget = new_budget;
    for (int place = 0; place < MOST_READS && ticket < 0; place++) {
        if (reads[place].state != FREE) continue;
        ticket = ++submitted * MOST_READS + place;
        reads[place] = (Read){QUEUED, ticket, 0, {.fd = -1, .size = -1}};
        strcpy(paths[place], path);
    }
    leave();
    return ticket;
}

bool readers_wait(int64_t ticket, double timeout_s, Outcome *outcome) {
    double deadline = now() + timeout_s;
    bool late = false, is_over = false;
    *outcome = (Outcome){.fd = -1, .size = -1};
    enter();
    do {
        Read *read = read_of(ticket);
        if (read && read->state == DONE) *outcome = read->outcome;
        bool has_no_thread = read && read->state == QUEUED && !running && !idle && !starting &&
                             (!threads || threads == MOST_THREADS);
        is_over = !read || read->state == DONE || has_no_thread;
        late |= !is_over;
    } while (!is_over && wait_until(&has_ended, deadline));
    leave();
    outcome->late = late;
    return is_over;
}

bool readers_is_unchanged(int64_t ticket) {
    enter();
    Read *read = read_of(ticket);
    bool is_done = read && read->state == DONE && read->outcome.fd >= 0;
    leave();
    struct statx is; /* Nothing else touches a finished read until its caller releases it. */
    if (!is_done || statx(AT_FDCWD, paths[read - reads], AT_STATX_FORCE_SYNC, STATX_BASIC_STATS, &is)) return false;
    const struct statx *was = &read->status;
    if (!is.stx_ctime.tv_sec) return false; /* The mount keeps no times, so it would show no change. */
    return device_of(&is) == device_of(was) && is.stx_ino == was->stx_ino && is.stx_size == was->stx_size &&
           is_same_time(is.stx_mtime, was->stx_mtime) && is_same_time(is.stx_ctime, was->stx_ctime);
}

/* The caller closes a finished read itself. In another thread that might happen after it had taken a lock. */
void readers_release(int64_t ticket, bool seems_unlocked, bool keep_open) {
    int fd = -1;
    enter();
    Read *read = read_of(ticket);
    if (read) {
        charged -= read->charged;
        running -= read->state == RUNNING; /* So a stuck read holds up no other. */
        if (read->state == DONE && !keep_open) fd = read->outcome.fd;
        read->state = read->state == RUNNING ? DROPPED : FREE;
    }
    leave();
    if (fd >= 0) seems_unlocked && slow_queries >= REMOTE_LOCKS ? (void)close(fd) : close_unless_locked(fd);
}
