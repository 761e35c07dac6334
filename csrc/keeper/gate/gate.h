/* The trace gate: a job keeper traces its whole tree, and holds each exec for a verdict. */
#pragma once

#include "../tracee/call.h"

/* events.c */

/* Start tracking the job's first process, once it is seized. */
void trace_begin(pid_t pid, bool judged);
/* Deal with a wait status. Returns the signal if it reports that the process stopped, else 0. */
int trace_event(pid_t pid, int status);
void trace_verdict(pid_t pid, int64_t ticket, bool run);
/* Hand a diverted wrapper's line to the broker. */
void trace_answer_call(void);
/* Does what is due, and returns the milliseconds until more may be, or -1. */
int trace_tick(void);

/* call_table.c */

extern const struct call_kind call_table[];
extern const size_t call_table_size;
#define I386_SOCKETCALL 102
enum { KEEPS_READABLE = -1, NOTIFIES = -2 }; /* the `detail` of prctl's row, and of umask's */

/* dispatch.c */

/* The groups that this job stops at. */
extern unsigned call_groups;
/* At a seccomp stop. False if it is none of these calls, and the thread is still stopped. */
bool calls_begin(struct tracee *tracee);
/* At the start or the end of a system call. */
void calls_returned(struct tracee *tracee);
/* The listener has a call. */
void calls_notified(void);
/* The thread is stopped for a signal. */
void calls_signalled(struct tracee *tracee);

/* divert.c */

/* The socket that diverted wrappers call, or -1 until one is needed. */
extern int divert_listener;
extern char divert_wrapper[];
/* Make a process that is stopped at its exec event exec the wrapper once it is resumed. */
int divert(pid_t pid);

/* filter.c */

enum trap { TRAP_EXEC, TRAP_UNTRACED_CLONE, TRAP_CALL };
/* Returns -1 on failure. Otherwise it returns the listener, if the job has CALLS_MADE. */
int filter_install(void);
