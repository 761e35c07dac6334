/* A thread that a debugger has attached to.
 *
 * The keeper deals with each stop first, and shows it to the debugger when it would have resumed the
 * thread. The start of a system call is shown first instead, since the seccomp filter comes after it.
 * A stop that the filter makes is never shown, and a request reaches a thread only during a stop that
 * was. So a debugger cannot change a call that has been checked, or resume one that is held. Of a
 * process that becomes the wrapper, it learns only the end. */
#include "debug.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXTRA_EVENTS (PTRACE_O_TRACEVFORKDONE | PTRACE_O_TRACEEXIT) /* the keeper has the others */
#define OPTIONS ((TRACE_OPTIONS & ~PTRACE_O_TRACESECCOMP) | EXTRA_EVENTS)
#define STOPPED_BY(signal_number) ((signal_number) << 8 | 0x7f)

struct debuggee {
    int link;
    pid_t debugger;
    uint64_t options;
    int pace;            /* PTRACE_CONT, PTRACE_SYSCALL or PTRACE_SINGLESTEP */
    int stop;            /* the wait status of the stop that it is in, or 0 */
    bool is_seized;      /* as opposed to PTRACE_ATTACH and PTRACE_TRACEME */
    bool is_child;       /* of the debugger, to which the kernel itself then reports its end */
    bool is_shown;       /* it stays in this stop until the debugger resumes it */
    bool was_shown;      /* the debugger has resumed it from this stop */
    bool wants_stop;     /* the debugger has interrupted it */
    bool was_halted;     /* by job control, which may still be in force */
    bool has_stopped;    /* since the debugger attached */
    void (*then)(struct tracee *);
};

static bool is_group_stop(int status)
{
    return status >> 16 == EVENT_STOP && WSTOPSIG(status) != SIGTRAP;
}

static void tell(const struct tracee *tracee, int kind, int64_t result)
{
    struct message *message = message_blank();
    *message = (struct message){
        .kind = kind, .debugger = tracee->debuggee->debugger, .thread = tracee->pid, .result = result};
    if (kind == STATUS)
        memcpy(message->bytes, &statuses_usage, message->size = sizeof statuses_usage);
    link_send(tracee->debuggee->link, message);
}

static void signal_thread(struct tracee *tracee, int signal_number)
{
    syscall(SYS_tgkill, inspect_process(tracee), tracee->pid, signal_number);
}

static void set_options(const struct tracee *tracee, uint64_t options)
{
    uintptr_t all = TRACE_OPTIONS | (options & EXTRA_EVENTS);
    ptrace(PTRACE_SETOPTIONS, tracee->pid, NULL, (void *)all);
}

/* The status that the kernel would give the debugger for this stop, or 0 if it would not stop. */
static int as_seen(const struct tracee *tracee)
{
    const struct debuggee *debuggee = tracee->debuggee;
    int status = debuggee->stop, event = status >> 16;
    if (status == 0 || debuggee->was_shown || tracee->is_wrapper || tracee->adoption != NULL)
        return 0;
    if (is_group_stop(status))
        return debuggee->is_seized ? status : STOPPED_BY(WSTOPSIG(status));
    if (event == EVENT_STOP)
        return debuggee->wants_stop ? status : 0;
    if (event != 0) /* An event's option is the bit of that number. */
        return debuggee->options >> event & 1 ? status : 0;
    if (WSTOPSIG(status) != CALL_STOP)
        return status;
    if (debuggee->pace != PTRACE_SYSCALL)
        return 0;
    return debuggee->options & PTRACE_O_TRACESYSGOOD ? status : STOPPED_BY(SIGTRAP);
}

static bool show(struct tracee *tracee)
{
    int status = as_seen(tracee);
    if (status != 0) {
        tracee->debuggee->is_shown = true;
        tracee->debuggee->wants_stop = false;
        tell(tracee, STATUS, status);
    }
    return status != 0;
}

static void go_on(struct tracee *tracee, int pace, int signal_number)
{
    struct debuggee *debuggee = tracee->debuggee;
    if (show(tracee))
        return;
    bool has_execed = debuggee->stop >> 16 == PTRACE_EVENT_EXEC && !tracee->is_wrapper;
    if (has_execed && !debuggee->is_seized && !(debuggee->options & PTRACE_O_TRACEEXEC))
        signal_thread(tracee, SIGTRAP);
    if (debuggee->pace != PTRACE_CONT && tracee->adoption == NULL && !tracee->is_wrapper)
        pace = debuggee->pace;
    debuggee->stop = 0;
    ptrace(pace, tracee->pid, NULL, (void *)(intptr_t)signal_number);
    if (debuggee->wants_stop && !tracee->is_wrapper) /* any stop uses up an interrupt */
        ptrace(PTRACE_INTERRUPT, tracee->pid, NULL, NULL);
}

/* A thread that is stopped at its exit ignores SIGKILL. */
static void let_exit(struct tracee *tracee)
{
    if (tracee->debuggee != NULL && tracee->debuggee->stop >> 16 == PTRACE_EVENT_EXIT)
        ptrace(PTRACE_CONT, tracee->pid, NULL, NULL);
}

static void let_all_exit(void)
{
    tracees_visit(let_exit);
}

static void join(struct tracee *tracee, struct debuggee debuggee)
{
    trace_continue_debuggee = go_on;
    job_before_finish = let_all_exit;
    statuses_measure = true;
    debuggee.pace = PTRACE_CONT;
    debuggee.is_child =
        inspect_process(tracee) == tracee->pid && inspect_parent_of(tracee->pid) == debuggee.debugger;
    tracee->debuggee = job_allocate(tracee->debuggee, sizeof debuggee);
    *tracee->debuggee = debuggee;
    tell(tracee, JOINED, debuggee.is_child);
}

static void leave(struct tracee *tracee)
{
    tell(tracee, LEFT, 0);
    free(tracee->debuggee);
    tracee->debuggee = NULL;
}

static void resume(struct tracee *tracee, void (*then)(struct tracee *), int signal_number)
{
    if (then == NULL) {
        trace_continue(tracee, signal_number);
        return;
    }
    if (signal_number != 0)
        signal_thread(tracee, signal_number);
    then(tracee);
}

static void detach(struct tracee *tracee, int signal_number)
{
    struct debuggee old = *tracee->debuggee;
    leave(tracee);
    if (old.was_halted) /* If it still is, the next stop says so. */
        ptrace(PTRACE_INTERRUPT, tracee->pid, NULL, NULL);
    if (old.is_shown)
        resume(tracee, old.then, signal_number);
}

static int attach(int link, struct tracee *tracee, struct message *request)
{
    bool is_seized = request->request == PTRACE_SEIZE;
    if (tracee == NULL)
        return -ESRCH;
    if (is_seized && (request->address != 0 || request->data & ~(uint64_t)OPTIONS))
        return -EIO;
    request->is_refused = tracee->is_wrapper;
    if (tracee->is_wrapper || tracee->debuggee != NULL || inspect_is_zombie(tracee->pid) ||
        inspect_process(tracee) == request->debugger)
        return -EPERM;
    join(tracee, (struct debuggee){.link = link,
                                   .debugger = request->debugger,
                                   .is_seized = is_seized,
                                   .options = is_seized ? request->data : 0});
    if (request->request == PTRACE_ATTACH)
        signal_thread(tracee, SIGSTOP);
    /* Options can be set only at a stop, and a thread that job control has stopped must say so. */
    if (request->request != PTRACE_TRACEME)
        ptrace(PTRACE_INTERRUPT, tracee->pid, NULL, NULL);
    return 0;
}

static int64_t pass_on(const struct tracee *tracee, struct message *request)
{
    struct transfer transfer;
    if (!transfer_of(request->request, request->address, &transfer))
        return -EIO;
    /* This is how a debugger that has not seized a thread tells a group stop from a signal. */
    if (request->request == PTRACE_GETSIGINFO && !tracee->debuggee->is_seized &&
        is_group_stop(tracee->debuggee->stop))
        return -EINVAL;
    struct iovec vector = {request->bytes, transfer.is_vector ? request->data : transfer.size};
    if (vector.iov_len > MOST_BYTES)
        vector.iov_len = MOST_BYTES;
    if (transfer.direction == BYTES_IN && request->size != vector.iov_len)
        return -EIO;
    bool is_before_filter = tracee->debuggee->then != NULL;
    if (is_before_filter && request->request == PTRACE_SETREGSET &&
        arch_splits_argument(tracee->pid, (uint32_t)request->address, &vector))
        return -EPERM;
    if (transfer.direction == BYTES_OUT)
        memset(request->bytes, 0, vector.iov_len);
    void *data = transfer.is_vector               ? (void *)&vector
                 : transfer.direction == NO_BYTES ? (void *)(uintptr_t)request->data
                                                  : request->bytes;
    long result = syscall(SYS_ptrace, request->request, tracee->pid, request->address, data);
    if (result < 0)
        return -errno;
    request->data = result > 0 && (size_t)result < vector.iov_len ? (size_t)result : vector.iov_len;
    request->size = transfer.direction == BYTES_OUT ? request->data : 0;
    return result;
}

static int64_t carry_out(int link, struct message *request)
{
    struct tracee *tracee = tracee_find(request->thread);
    int64_t what = request->request;
    if (what == PTRACE_TRACEME || what == PTRACE_ATTACH || what == PTRACE_SEIZE)
        return attach(link, tracee, request);
    struct debuggee *debuggee = tracee != NULL ? tracee->debuggee : NULL;
    if (debuggee == NULL || debuggee->link != link || debuggee->debugger != request->debugger)
        return -ESRCH;
    if (what == PTRACE_KILL)
        return kill(tracee->pid, SIGKILL) < 0 ? -errno : 0;
    if (what == PTRACE_INTERRUPT) {
        if (!debuggee->is_seized)
            return -EIO;
        debuggee->wants_stop = true;
        return ptrace(PTRACE_INTERRUPT, tracee->pid, NULL, NULL) < 0 ? -errno : 0;
    }
    if (!debuggee->is_shown)
        return -ESRCH;

    switch (what) {
    case PTRACE_SETOPTIONS:
        if (request->data & ~(uint64_t)OPTIONS)
            return -EINVAL;
        set_options(tracee, debuggee->options = request->data);
        return 0;
    case PTRACE_LISTEN:
        if (!debuggee->is_seized || debuggee->stop >> 16 != EVENT_STOP)
            return -EIO;
        debuggee->is_shown = false;
        debuggee->wants_stop = true; /* SIGCONT makes a stop, which is to be shown. */
        return ptrace(PTRACE_LISTEN, tracee->pid, NULL, NULL) < 0 ? -errno : 0;
    case PTRACE_DETACH:
    case PTRACE_CONT:
    case PTRACE_SYSCALL:
    case PTRACE_SINGLESTEP:
        if (request->data >= _NSIG)
            return -EIO;
        if (what == PTRACE_DETACH) {
            detach(tracee, (int)request->data);
            return 0;
        }
        debuggee->pace = (int)what;
        debuggee->is_shown = false;
        debuggee->was_shown = true;
        resume(tracee, debuggee->then, (int)request->data);
        return 0;
    default:
        return pass_on(tracee, request);
    }
}

void debuggee_serve(int link, struct message *message)
{
    message->result = carry_out(link, message);
    message->kind = ANSWER;
    if (message->result < 0)
        message->size = 0;
    link_send(link, message);
}

static struct debuggee released;

static void release(struct tracee *tracee)
{
    const struct debuggee *debuggee = tracee->debuggee;
    if (debuggee == NULL || debuggee->link != released.link ||
        (released.debugger != 0 && debuggee->debugger != released.debugger))
        return;
    if (debuggee->options & PTRACE_O_EXITKILL)
        kill(tracee->pid, SIGKILL);
    detach(tracee, 0);
}

void debuggees_release(int link, pid_t debugger)
{
    released = (struct debuggee){.link = link, .debugger = debugger};
    tracees_visit(release);
}

void debuggee_stopped(struct tracee *tracee, int status)
{
    struct debuggee *debuggee = tracee->debuggee;
    if (!debuggee->has_stopped)
        set_options(tracee, debuggee->options);
    debuggee->has_stopped = true;
    debuggee->stop = status;
    debuggee->is_shown = debuggee->was_shown = false;
    debuggee->then = NULL;
    if (status >> 16 == EVENT_STOP)
        debuggee->was_halted = is_group_stop(status);
}

bool debuggee_shows_entry(struct tracee *tracee, void (*then)(struct tracee *))
{
    struct syscall_info info;
    if (tracee->debuggee->pace != PTRACE_SYSCALL || tracee->call != NULL ||
        call_stopped_at(tracee->pid, &info) == NULL || (uint8_t)info.operation == AFTER_CALL ||
        !show(tracee))
        return false;
    tracee->debuggee->then = then;
    return true;
}

bool debuggee_shows_group_stop(struct tracee *tracee)
{
    return show(tracee);
}

void debuggee_forked(struct tracee *parent, struct tracee *child)
{
    const struct debuggee *from = parent->debuggee;
    if (as_seen(parent) == 0 || child->debuggee != NULL)
        return;
    join(child, (struct debuggee){.link = from->link,
                                  .debugger = from->debugger,
                                  .options = from->options,
                                  .is_seized = from->is_seized,
                                  .wants_stop = from->is_seized});
    if (!from->is_seized)
        signal_thread(child, SIGSTOP);
}

void debuggee_replaces(struct tracee *former, struct tracee *first)
{
    struct debuggee *moved = former->debuggee;
    if (first->debuggee != NULL && (moved == NULL || moved->debugger != first->debuggee->debugger))
        leave(first);
    if (moved == NULL)
        return;
    join(first, *moved);
    first->debuggee->pace = moved->pace;
    debuggee_stopped(first, STOPPED_BY(SIGTRAP) | PTRACE_EVENT_EXEC << 16);
    leave(former);
}

void debuggee_ended(struct tracee *tracee, int status)
{
    tell(tracee, tracee->debuggee->is_child ? LEFT : STATUS, status);
    free(tracee->debuggee);
    tracee->debuggee = NULL;
}
