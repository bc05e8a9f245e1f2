/* What a thread is waiting for, going by the system call that the kernel says it is in. */
#include "stacks.h"

#include <sys/resource.h>
#include <sys/syscall.h>

#define PAGE_FAULT -1

double seconds(clockid_t clock)
{
    struct timespec time = {0};
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static long major_faults(void)
{
    struct rusage usage;
    return getrusage(RUSAGE_SELF, &usage) ? 0 : usage.ru_majflt;
}

void start_history(WaitHistory *history, clockid_t thread_clock)
{
    double others_cpu_s = seconds(CLOCK_PROCESS_CPUTIME_ID) - seconds(thread_clock);
    *history = (WaitHistory){seconds(CLOCK_MONOTONIC), others_cpu_s, major_faults()};
}

/* A thread that waits while others of its process compute has probably handed its work to them. */
static Wait on_futex(clockid_t thread_clock, WaitHistory *history)
{
    WaitHistory before = *history;
    start_history(history, thread_clock);
    return 2 * (history->others_cpu_s - before.others_cpu_s) > history->at - before.at ? RUNNING : LOCK;
}

static Wait on_fault(WaitHistory *history)
{
    long before = history->major_faults;
    history->major_faults = major_faults();
    return history->major_faults > before ? STORAGE : SYSTEM;
}

/* Unlike `fstat`, reading the link can't hang on a mount that has stopped answering. */
static Wait on_descriptor(int descriptor)
{
    char link[40], first = '/';
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, &first, 1) == 1 && first != '/' ? PEER : STORAGE;
}

Wait read_wait(int syscall_file, clockid_t thread_clock, WaitHistory *history)
{
    char line[64] = "", *rest;
    if (pread(syscall_file, line, sizeof line - 1, 0) <= 0 || line[0] == 'r')
        return RUNNING;
    long call = strtol(line, &rest, 10);
    unsigned long first = strtoul(rest, NULL, 16);
    switch (call) {
    case PAGE_FAULT:
        return on_fault(history);
    case SYS_futex:
        return on_futex(thread_clock, history);
    case SYS_flock: case SYS_fcntl:
        return LOCK;
    case SYS_nanosleep: case SYS_clock_nanosleep:
        return SLEEP;
    case SYS_read: case SYS_readv: case SYS_write: case SYS_writev:
        return on_descriptor(first);
#ifdef __x86_64__
    case SYS_open: case SYS_stat: case SYS_lstat: case SYS_access: case SYS_readlink:
#endif
    case SYS_openat: case SYS_close: case SYS_newfstatat: case SYS_fstat: case SYS_statx: case SYS_fstatfs:
    case SYS_faccessat: case SYS_readlinkat: case SYS_getdents64: case SYS_lseek: case SYS_pread64:
    case SYS_preadv: case SYS_preadv2: case SYS_pwrite64: case SYS_sendfile: case SYS_fsync: case SYS_fdatasync:
        return STORAGE;
#ifdef __x86_64__
    case SYS_select:
#endif
    case SYS_pselect6: /* With no descriptors, it is how Python 3.10 sleeps. */
        return first ? PEER : SLEEP;
#ifdef __x86_64__
    case SYS_poll: case SYS_epoll_wait: case SYS_vfork:
#endif
    case SYS_ppoll: case SYS_epoll_pwait: case SYS_connect: case SYS_recvfrom: case SYS_recvmsg:
    case SYS_sendto: case SYS_sendmsg: case SYS_wait4: case SYS_waitid:
        return PEER;
    default:
        return SYSTEM;
    }
}
