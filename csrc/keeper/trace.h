/* The trace gate: a job keeper traces its whole tree, and holds each exec for a verdict. */
#ifndef EXECBROKER_TRACE_H
#define EXECBROKER_TRACE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "calls.h"

/* trace.c */

int trace_seize(pid_t pid);
/* Start tracking the job's first process, once it is seized. */
void trace_begin(pid_t pid, bool judged);
/* Deal with a wait status. Returns the signal if it reports that the process stopped, else 0. */
int trace_event(pid_t pid, int status);
void trace_verdict(pid_t pid, int64_t ticket, bool run);
/* Hand a diverted wrapper's line to the broker. */
void trace_answer_call(void);
/* Does what is due, and returns the milliseconds until more may be, or -1. */
int trace_tick(void);
/* Whether any thread is stopped until the broker or another thread acts. */
bool trace_is_waiting(void);
/* The ticket of the job's latest exec. */
int64_t trace_tickets(void);

/* tracees.c */

enum state {
    RUNNING,
    NEWBORN,   /* stopped until its parent's fork event says whose it is */
    ASKING,    /* stopped at an exec until the verdict */
    DIVERTING, /* about to exec the wrapper */
    CALLING,   /* is the wrapper, and has yet to connect */
    HELD,      /* stopped at another system call until the broker's reply */
    CLONING,   /* is making an untraced child */
    PARTING,   /* stopped until the other threads of its process are let go */
};

/* An exec, shared by all that descend from it. Tickets count the EXEC frames of a job from 1. */
struct lineage {
    int64_t ticket;
    size_t holders;
};

struct tracee {
    pid_t pid;
    enum state state;
    int held_status;  /* the stop that a NEWBORN waits in */
    unsigned ticks;   /* spent in this state */
    unsigned visited; /* the last round of tracees_visit that reached it */
    bool execed;      /* the broker has a record of this process */
    bool stepped;     /* it stops at every system call */
    pid_t let_go_for; /* the PARTING thread that waits for this one to be let go */
    pid_t process;    /* the id of its process, or 0 until that is needed */
    pid_t checks;     /* for LeakSanitizer's helper, the process that was let go for it */
    struct lineage *lineage;
    struct call *call; /* the system call that it is stopped at or followed through */
    struct tracee *next;
};

/* These two are in trace.c. */
void trace_enter(struct tracee *tracee, enum state state);
/* Resume a thread from a stop that delivers no signal. */
void trace_resume(const struct tracee *tracee);

struct tracee *tracee_find(pid_t pid);
size_t tracees_count(void);
struct tracee *tracee_add(pid_t pid);
void tracee_remove(struct tracee *tracee);
/* When an exec has no descendant left, the broker is told to forget it. */
void tracee_set_lineage(struct tracee *tracee, struct lineage *lineage);
/* Returns the ticket that the caller must tell the broker to forget, or 0. */
int64_t tracee_leave_lineage(struct tracee *tracee);
/* `visit` may remove any tracee. */
void tracees_visit(void (*visit)(struct tracee *));

/* inspect.c: reading a stopped process. */

/* Look up what will be read, while the exec is under way: a first lookup in /proc is slow. */
void inspect_prepare(pid_t pid);
/* Send the EXEC frame. False if the process cannot be read. */
bool inspect_and_ask(pid_t pid, int64_t parent_ticket);
bool inspect_is_running(pid_t pid, const char *file);
bool inspect_fatal_signal_waits(pid_t pid);
pid_t inspect_process_of(pid_t thread);
/* 0 if it is not known. */
pid_t inspect_parent_of(pid_t pid);

/* rejoin.c */

/* `parent` has cloned `helper`, and is about to be let go. */
void rejoin_watch(const struct tracee *parent, pid_t helper);
/* The helper is stopped at its exit. */
void rejoin(const struct tracee *helper);

/* divert.c */

/* The socket that diverted wrappers call, or -1 until one is needed. */
extern int divert_listener;
extern char divert_wrapper[];
/* Make a process that is stopped at its exec event exec the wrapper once it is resumed. */
int divert(pid_t pid);

/* filter.c */

enum trap { TRAP_EXEC, TRAP_UNTRACED_CLONE, TRAP_PTRACE, TRAP_CALL };
int filter_install(void);
bool filter_stopped_at_clone(pid_t pid);

/* How the kernel's struct ptrace_syscall_info begins. */
struct syscall_info {
    uint32_t operation, audit_arch;
    uint64_t instruction, stack;
    union {
        uint64_t number; /* before the call */
        int64_t result;  /* after it */
    };
    uint64_t arguments[CALL_ARGUMENTS];
};
/* Describe the call that a thread is stopped at, and return its ABI. NULL before Linux 5.3. */
const struct abi *filter_stopped_at(pid_t pid, struct syscall_info *info);

/* arch_*.c */

struct abi {
    uint32_t audit_arch;
    uint32_t number_mask; /* the bits of a system call's number that name it */
    uint32_t execs[4], ptraces[2], clone, seccomp;
    enum call_abi column; /* of call_table */
};
extern const struct abi arch_abis[];
extern const size_t arch_abi_count; /* 0 where the trace gate is not ported */

int arch_stack(pid_t pid, uintptr_t *pointer, size_t *word_size);
/* Put a call of execve at the entry point, and after it an illegal instruction. */
int arch_plant_execve(pid_t pid, uintptr_t path, uintptr_t argv, uintptr_t envp);

#endif
