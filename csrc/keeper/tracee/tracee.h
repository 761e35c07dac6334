/* The threads that a job keeper traces. */
#pragma once

#include "../base/base.h"

/* table.c */

enum state {
    RUNNING,
    NEWBORN,   /* stopped until its parent's fork event says whose it is */
    ASKING,    /* stopped at an exec until the verdict */
    DIVERTING, /* about to exec the wrapper */
    CALLING,   /* is the wrapper, and has yet to connect */
    HELD,      /* stopped at another system call until the broker's reply */
    BLOCKED,   /* waits for a deputy's open, as that of a named pipe can */
    RELAYING,  /* a debugger, stopped at ptrace until its debuggee's keeper answers */
    WAITING,   /* a debugger, stopped at a wait until a debuggee has a status */
};

/* An exec, shared by all that descend from it. Tickets count the EXEC frames of a job from 1. */
struct lineage {
    int64_t ticket;
    size_t holders;
};

/* The Landlock rules that a thread has put on itself, shared by all that descend from it. */
struct domain {
    int rules;
    size_t holders;
    struct domain *outer;
};

struct tracee {
    pid_t pid;
    enum state state;
    int held_status;  /* the stop that a NEWBORN waits in */
    unsigned ticks;   /* spent in this state */
    unsigned visited; /* the last round of tracees_visit that reached it */
    bool execed;      /* the broker has a record of this process */
    bool stepped;     /* it stops at every system call */
    bool gave_up;     /* a signal has ended its BLOCKED state */
    bool is_wrapper;  /* it has been diverted */
    bool debugs;      /* its process has had a debuggee */
    bool has_attached; /* it has had one that is not its child, unlike those of strace's self-tests */
    pid_t process;    /* the id of its process, or 0 until that is needed */
    pid_t may_inspect; /* the thread that it is attaching to, between the two checks */
    struct debuggee *debuggee; /* NULL unless a debugger has attached to it */
    struct lineage *lineage;
    bool sets_umask;  /* it has been let into umask, and has not been seen since */
    mode_t umask;
    int64_t umask_at; /* the result of tracees_umask_age when that was read */
    struct domain *domain;
    struct adoption *adoption;
    struct call *call; /* the system call that it is stopped at or followed through */
    struct tracee *next;
};

extern bool calls_stepping; /* whether every system call stops: see calls_step */

#define TRACE_OPTIONS                                                                       \
    (PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACECLONE | PTRACE_O_TRACEEXEC | \
     PTRACE_O_TRACESECCOMP | PTRACE_O_EXITKILL | PTRACE_O_TRACESYSGOOD)
/* Resumes a debuggee in the place of ptrace, unless its debugger is to see the stop first. */
extern void (*trace_continue_debuggee)(struct tracee *tracee, int request, int signal_number);

int trace_seize(pid_t pid);
bool state_waits(enum state state);
void trace_enter(struct tracee *tracee, enum state state);
/* Resume a thread from a stop that delivers no signal. */
void trace_resume(struct tracee *tracee);
/* Resume a thread, and deliver this signal unless it is 0. */
void trace_continue(struct tracee *tracee, int signal_number);
/* Whether any thread is stopped until the broker or another thread acts. */
bool trace_is_waiting(void);
/* The ticket of the job's latest exec. */
int64_t trace_tickets(void);

struct tracee *tracee_find(pid_t pid);
size_t tracees_count(void);
struct tracee *tracee_add(pid_t pid);
void tracee_remove(struct tracee *tracee);
/* The ticket of the exec that it descends from, or 0. */
int64_t tracee_ticket(const struct tracee *tracee);
/* It has made an exec, which gets the next ticket. */
void tracee_begin_lineage(struct tracee *tracee);
/* When an exec has no descendant left, the broker is told to forget it. */
void tracee_set_lineage(struct tracee *tracee, struct lineage *lineage);
/* Returns the ticket that the caller must tell the broker to forget, or 0. */
int64_t tracee_leave_lineage(struct tracee *tracee);
void tracee_set_domain(struct tracee *tracee, struct domain *domain);
void tracee_sets_umask(struct tracee *tracee, bool sets);
/* A number that changes with any thread's umask. It is 0 while one may be changing. */
int64_t tracees_umask_age(void);
/* `visit` may remove any tracee. */
void tracees_visit(void (*visit)(struct tracee *));

/* inspect.c: reading a stopped process. */

/* Look up what will be read, while the exec is under way: a first lookup in /proc is slow. */
void inspect_prepare(pid_t pid);
/* Send the EXEC frame. False if the process cannot be read. */
bool inspect_and_ask(pid_t pid, int64_t parent_ticket);
bool inspect_is_running(pid_t pid, const char *file);
bool inspect_signal_waits(pid_t pid);
bool inspect_fatal_signal_waits(pid_t pid);
mode_t inspect_umask(struct tracee *tracee);
/* The device of its controlling terminal, or 0. */
dev_t inspect_terminal(pid_t pid);
/* The id of the thread's process. */
pid_t inspect_process(struct tracee *tracee);
/* 0 if it is not known. */
pid_t inspect_parent_of(pid_t pid);
/* 0 if it has none, and -1 if there is no such thread. */
pid_t inspect_tracer_of(pid_t pid);
/* An address on its first stack. That is 0 in the middle of an exec, and 1 if it is not known. */
uint64_t inspect_stack_of(pid_t pid);
bool inspect_is_zombie(pid_t pid);
/* Whether it has a handler for the signal, or blocks it. */
bool inspect_heeds(pid_t pid, int signal_number);
/* Whether it is in the keeper's pid namespace. */
bool inspect_shares_ids(pid_t pid);

/* memory.c: the memory of a stopped thread. */

bool memory_read(pid_t pid, uint64_t address, void *into, size_t size);
/* False unless the string and its NUL fit in `room`. */
bool memory_read_string(pid_t pid, uint64_t address, char *into, size_t room);
bool memory_write(pid_t pid, uint64_t address, const void *from, size_t size);
