/* The keeper: the parent of every process tree that the broker starts.
 *
 * Each sandbox has one root keeper, and another runs outside the sandbox. For each command, a root
 * keeper forks a job keeper, which has its own line (a socket) to the broker. When a keeper's line
 * closes, every process below that keeper is killed. */
#ifndef EXECBROKER_KEEPER_H
#define EXECBROKER_KEEPER_H

#include <stdbool.h>
#include <sys/types.h>

#include "attributes.h"
#include "frame.h"

/* The numbers of a SPAWN frame. */
enum {
    SPAWN_FLAGS,
    SPAWN_ARGC,
    SPAWN_DEVICE, /* and inode: what the working directory must be, unless both are 0 */
    SPAWN_INODE,
    SPAWN_ATTRIBUTES,
    SPAWN_TARGETS = SPAWN_ATTRIBUTES + ATTRIBUTE_COUNT
};
enum {
    SPAWN_PINNED = 1, /* the last descriptor is the working directory */
    SPAWN_TRACED = 2,
    SPAWN_JUDGED = 4 /* the command itself has its verdict already */
};
#define SPAWN_CALLS_SHIFT 8 /* the flags from this bit up are those of enum call_group */

/* The step of a launch that a FAILED frame names. */
enum step { STEP_SETUP, STEP_DIRECTORY, STEP_EXEC, STEP_TRACE };

/* What a TROUBLE frame reports. After all but the first, the process is killed. */
enum trouble { TROUBLE_DEBUGGER, TROUBLE_UNREADABLE, TROUBLE_NO_WRAPPER };

/* job.c */
extern int job_line;
_Noreturn void job_serve(int line, pid_t root);
/* Kill the tree, and exit. */
_Noreturn void job_finish(void);
/* Like realloc, but ends the job if memory runs out. */
void *job_allocate(void *old, size_t size);

/* report.c. A report that cannot be sent ends the job. */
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
/* Nanoseconds of CLOCK_MONOTONIC. */
int64_t report_clock(void);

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

/* terminal.c */

/* Open a pty, master then slave, as this session's controlling terminal. */
int terminal_open(int ends[2]);
void terminal_give(pid_t group);

/* spawn.c */
struct child {
    pid_t pid;
    int outcome; /* has the failed step and its errno, if the launch failed */
};
bool spawn_is_valid(const struct frame *spawn);
/* Start the command in a process group of its own. -1 and errno on failure. */
int spawn_start(struct frame *spawn, bool foreground, struct child *child);
/* Try out what the trace gate needs. Returns 0, or the errno of what was refused. */
int spawn_probe(void);

/* statuses.c */

/* Like a waitpid for any child that does not block, but it may put a status off until it is due. */
pid_t statuses_next(int *status);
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

#endif
