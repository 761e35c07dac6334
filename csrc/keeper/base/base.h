/* What every other part of the keeper builds on. */
#pragma once

#include <dirent.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <sys/types.h>
#include <time.h>

#include "frame.h"

#define MS 1000000 /* a millisecond, as the clocks count */

static inline int64_t clock_read(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}
/* Nanoseconds of the clock that reports go by. */
#define report_clock() clock_read(CLOCK_MONOTONIC)

/* report.c. A report that cannot be sent ends the job. */

/* What a TROUBLE frame reports. After the middle two, the process is killed. */
enum trouble { TROUBLE_DEBUGGER, TROUBLE_UNREADABLE, TROUBLE_NO_WRAPPER, TROUBLE_STRANGER };

struct child {
    pid_t pid;
    int outcome; /* has the failed step and its errno, if the launch failed */
};
extern struct child job_leader; /* the command; its pid is 0 once it is reaped */
extern int job_line;
/* Kill the tree, and exit. */
_Noreturn void job_finish(void);
extern void (*job_before_finish)(void);
/* Like realloc, but ends the job if memory runs out. */
void *job_allocate(void *old, size_t size);
void report(const struct frame *frame);
/* Queue a report that is not urgent. It goes with the next one, which saves the broker a
 * wake-up. */
void report_later(const struct frame *frame);
/* As report_later, but frames in a row whose first `head` numbers are the same become one, which
 * has the other numbers and the strings of each in turn. */
void report_joined(const struct frame *frame, size_t head);
void report_flush(void);
/* Sends what is overdue, and returns the milliseconds until more may be, or -1. */
int report_tick(void);

/* usage.c. Without a LIMITS frame, none of these does anything. */

/* Take a LIMITS frame, and free it. */
void usage_set(struct frame *frame);
/* Move this process into the job's cgroups, and close them. Returns 0 or an errno. */
int usage_join_cgroups(void);
void usage_close_cgroups(void);
/* The tracer has this many threads now. */
void usage_traced(size_t threads);
/* Measure the tree if that is due. Returns `timeout`, or less if the next time is sooner. */
int usage_tick(int timeout);

/* wait_statuses.c */

/* Like a waitpid for any child that does not block, but it may put a status off until it is due.
 * `threads` is how many are traced. */
pid_t statuses_next(int *status, size_t threads);
/* While `statuses_measure` is set, this is what the thread of the latest status has used. */
extern struct rusage statuses_usage;
extern bool statuses_measure;
/* This thread is likely to have a status soon. */
void statuses_expect(pid_t pid);
bool statuses_due(void);
/* Shortens a timeout for poll, so that no status is put off for long. */
int statuses_tick(int timeout);

/* reap.c */

/* Block every signal, adopt orphans, and return a descriptor that is readable on SIGCHLD. */
int reap_prepare(void);
/* Returns the process that the pending SIGCHLD names, or 0. */
pid_t reap_acknowledge(int events);
/* A child or a tracee, living or not yet reaped. */
bool reap_is_child(pid_t pid);
/* SIGKILL each child that `spare` does not claim, and return how many were signalled. */
size_t reap_kill_children(bool (*spare)(pid_t), size_t *refused);
/* Kill and reap every descendant. Return how many children cannot be signalled. */
size_t reap_everything(void);

/* proc.c */

/* Write `prefix` and then `number`, and return the place of the NUL. */
char *proc_spell(char *into, const char *prefix, int number);
/* The thread's folder in /proc, or -1. It stays open at least until the next call. */
int proc_folder(pid_t pid);
/* The id may now be given to another thread. */
void proc_forget(pid_t pid);
/* Walk over the threads of a process. The walk must go on until it gives 0, which closes it. */
DIR *proc_threads(pid_t pid);
pid_t proc_next_thread(DIR *threads);
