/* Stops at system calls other than exec. A job asks for groups of them in its SPAWN frame.
 *
 * The call has yet to run when its handler sees it, so another thread can still change what its
 * arguments point to. What is read here may explain, record or refuse a call. It makes a call safe
 * only if the keeper then makes that call itself, from what it has read. */
#pragma once

#include "tracee.h"

#include <sys/uio.h>

enum call_group {
    CALLS_CONNECT = 1,
    CALLS_PEER = 2,
    CALLS_LISTEN = 4,
    CALLS_FILES = 8,
    CALLS_STEPPED = 16, /* in no filter: these are seen only while the job is stepped */
    CALLS_SANDBOX = 32, /* the job runs in a sandbox */
    CALLS_UNIX = 64,    /* the keeper adds this itself: see files/connect.c */
    CALLS_MADE = 128,   /* CALLS_FILES arrive as notifications, and the keeper makes them */
    CALLS_PTRACE = 256, /* every job stops at this */
    CALLS_WAITS = 512   /* in no filter: these are seen only in a debugger */
};

/* x32 uses the column of x86-64, which is right for every call that has no number from 512 up. */
enum call_abi { ABI_X86_64, ABI_I386, ABI_AARCH64, ABI_ARM, ABI_COUNT };
#define NO_CALL (-1)
#define CALL_ARGUMENTS 6
#define GET_SYSCALL_INFO 0x420e /* not every C library names it */
#define AFTER_CALL 2            /* PTRACE_SYSCALL_INFO_EXIT */
/* The kernel's results for a call that starts afresh: unless a handler wants EINTR, and always. */
enum { RESTART = 512, RESTART_ALWAYS = 513 };
#define RED_ZONE 128 /* x86-64 lets a function keep data this far below its stack pointer */

struct call;

/* One row of call_table.c. */
struct call_kind {
    enum call_group group;
    int numbers[ABI_COUNT];
    /* Must end with call_resume, call_fail, call_follow or call_hold. */
    void (*handle)(struct call *);
    /* If `bits` is not 0, the call stops only when that argument has one of them set. */
    uint8_t argument;
    uint32_t bits;
    uint8_t socketcall; /* its number within i386's socketcall, or 0 */
    int detail;         /* for a handler that serves several rows */
};

/* A thread's call, from its stop until it is resumed for the last time. */
struct call {
    const struct call_kind *kind;
    pid_t pid;      /* of the thread */
    int64_t ticket; /* the exec that the thread descends from */
    enum call_abi abi;
    uint64_t number, arguments[CALL_ARGUMENTS], stack;
    bool is_notified; /* the thread waits in the kernel, and is not stopped for ptrace */
    pid_t deputy;     /* while the thread is BLOCKED */
    int slot;         /* the descriptor in which the deputy leaves its result */
    bool must_stop; /* job control has stopped another thread while the deputy waits */
    int64_t notes[5]; /* the handler's own */
    void *saved;      /* also the handler's, and freed with the call */

    /* The rest belongs to call.c and gate/dispatch.c. */
    uint64_t notice;  /* the kernel's id of the notification */
    uint64_t packed;  /* where socketcall has the arguments, or 0 */
    unsigned changed; /* a bit for each argument that is to be put back */
    int64_t serial;
    void (*on_reply)(struct call *, const struct frame *);
    void (*on_result)(struct call *, int64_t);
    bool returned;
};

static inline bool call_is_narrow(const struct call *call)
{
    return call->abi == ABI_I386 || call->abi == ABI_ARM;
}

/* call.c: for handlers. */

/* Let the call go on. It is freed, as it is by call_fail. */
void call_resume(struct call *call);
/* Skip the call, and make it return this errno. Only for a call that has not run. */
void call_fail(struct call *call, int error);
/* End a call that is stopped for ptrace with this result, whether or not it has run. */
void call_finish(struct call *call, int64_t result);
/* A notified call has had its answer. */
void call_end(struct call *call);
/* Have the thread make a notified call again, after any signal. `how` is a RESTART value. */
void call_restart(struct call *call, int how);
/* Run the call, and stop again when it returns. `on_result` gets its value, or minus its errno,
 * and must end with call_resume or call_hold. */
void call_follow(struct call *call, void (*on_result)(struct call *, int64_t));
/* Send `question` and keep the thread stopped until the broker's REPLY. The first three numbers of
 * the frame are filled in here: a serial number, the process and its ticket.
 *
 * `on_reply` ends as a handler does. If it is NULL, the reply's second number is an errno, or 0 to
 * resume. If a signal or the thread's death comes first, the broker gets ABANDONED, and a call that
 * has not run starts afresh after the signal. */
void call_hold(struct call *call, struct frame *question,
               void (*on_reply)(struct call *, const struct frame *));
/* Change an argument. The caller finds the old value there afterwards, as long as the call is
 * followed. */
bool call_set_argument(struct call *call, unsigned index, uint64_t value);
/* Begin or end stepping, in which every system call stops. It begins at once for the threads of the
 * held call's process, and for any other thread at its next stop. */
void calls_step(const struct call *call, bool on);

/* call.c: for the gate. */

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
const struct abi *call_stopped_at(pid_t pid, struct syscall_info *info);
/* Fill in the ABI, number and arguments. False for an unknown ABI. */
bool call_describe(struct call *call, const struct syscall_info *info);
/* Give the thread a copy of `call`, in the place of any that it had. */
struct call *call_keep(struct tracee *tracee, const struct call *call);
void call_returned(struct call *call);
void calls_reply(const struct frame *reply);
/* Let a held thread go, so that it can take a signal. */
void calls_interrupt(struct tracee *tracee);
/* The thread is gone. */
void calls_forget(struct tracee *tracee);

/* listener.c */

extern int listener; /* -1 unless the job has CALLS_MADE */
void listener_take(int fd);
/* False if the call has been withdrawn. */
bool listener_receive(struct call *call, struct syscall_info *info);
/* `result` is the call's value, or minus its errno. */
void listener_answer(const struct call *call, int64_t result);
void listener_continue(const struct call *call);
/* Copy a descriptor to the thread, and return its number there, or -1. */
int listener_give(const struct call *call, int fd, bool closes_on_exec);

/* adoption.c */

/* Call this just before the answer to an open, whose result is `fd`. */
void adoption_begin(const struct call *call, int fd);
/* At each stop of a thread that has an adoption. */
void adoption_step(struct tracee *tracee, bool is_at_call);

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
/* These are for a thread that is stopped at a call. All return -1 on failure. */
int arch_set_argument(const struct call *call, unsigned index, uint64_t value);
int arch_set_number(const struct call *call, int number);
int arch_skip_call(const struct call *call, int64_t result);
/* Change the result of a call that has run. */
int arch_set_result(const struct call *call, int64_t result);
/* Skip the call, and go back to the instruction that made it. */
int arch_repeat_call(const struct call *call);

/* Arm shows filters, and the keeper, a copy of the first argument from before a call's first stop.
 * This says whether a PTRACE_SETREGSET at that stop would make the two differ. */
#ifdef __aarch64__
bool arch_splits_argument(pid_t pid, uint32_t set, const struct iovec *bytes);
#else
#define arch_splits_argument(pid, set, bytes) false
#endif

/* Notifications need these two, which only x86-64 has. */
#ifdef __x86_64__
#define ARCH_NOTIFIES true
/* At the stop for a signal: whether that has interrupted a call which may then fail with EINTR. */
bool arch_was_interrupted(pid_t pid, struct syscall_info *info);
/* Have that call start afresh instead. */
void arch_restart_always(pid_t pid);
#else
#define ARCH_NOTIFIES false
#define arch_was_interrupted(pid, info) false
#define arch_restart_always(pid) ((void)0)
#endif
