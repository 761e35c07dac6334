/* What to do at each stop of a traced thread. Nothing here waits for anything.
 *
 * A tracee can be killed at any stop. ptrace then fails with ESRCH, which needs no handling: its
 * death is reported like any other. */
#include "../debug/debug.h"
#include "../files/files.h"
#include "gate.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define TICK_MS 50
#define NEWBORN_TICKS 20

static bool first_is_judged;

static pid_t event_message(pid_t pid)
{
    unsigned long message = 0;
    ptrace(PTRACE_GETEVENTMSG, pid, NULL, &message);
    return (pid_t)message;
}

static void drop(struct tracee *tracee)
{
    calls_forget(tracee);
    trace_enter(tracee, RUNNING);
    tracee_remove(tracee);
}

void trace_begin(pid_t pid, bool judged)
{
    first_is_judged = judged;
    tracee_add(pid);
}

/* The stops. */

static void abort_exec(struct tracee *tracee, enum trouble trouble)
{
    if (ptrace(PTRACE_GETEVENTMSG, tracee->pid, NULL, &(unsigned long){0}) == 0) /* not dying */
        report_later(FRAME_OF(FRAME_TROUBLE, tracee->pid, tracee_ticket(tracee), trouble));
    kill(tracee->pid, SIGKILL);
}

static void on_exec(struct tracee *tracee)
{
    /* A thread that execs takes over the first thread's id, and its own ends unreported. */
    struct tracee *former = tracee_find(event_message(tracee->pid));
    if (former != NULL && former != tracee) {
        tracee_set_lineage(tracee, former->lineage);
        tracee_set_domain(tracee, former->domain);
        tracee->umask_at = 0;
        tracee->debugs = former->debugs;
        debuggee_replaces(former, tracee);
        drop(former);
    }
    calls_forget(tracee); /* the first thread may have been in one */

    if (tracee->state == DIVERTING && inspect_is_running(tracee->pid, divert_wrapper)) {
        trace_enter(tracee, CALLING);
        trace_continue(tracee, 0);
    } else if (tracee->state == DIVERTING) {
        abort_exec(tracee, TROUBLE_NO_WRAPPER);
    } else if (trace_tickets() == 0 && first_is_judged) {
        tracee_begin_lineage(tracee);
        trace_continue(tracee, 0);
    } else if (inspect_and_ask(tracee->pid, tracee_ticket(tracee))) {
        tracee_begin_lineage(tracee);
        tracee->execed = true;
        trace_enter(tracee, ASKING);
    } else {
        abort_exec(tracee, TROUBLE_UNREADABLE);
    }
}

static int on_stop(struct tracee *tracee, int status);

static void release_newborn(struct tracee *child)
{
    trace_enter(child, RUNNING);
    on_stop(child, child->held_status);
}

/* The child's first stop may come before this event or after it. */
static void on_fork(struct tracee *parent)
{
    pid_t pid = event_message(parent->pid);
    struct tracee *child = tracee_find(pid);
    if (child == NULL && pid > 0 && reap_is_child(pid)) /* else it has died already */
        child = tracee_add(pid);
    if (child != NULL && child->lineage == NULL)
        tracee_set_lineage(child, parent->lineage);
    if (child != NULL && child->domain == NULL)
        tracee_set_domain(child, parent->domain);
    if (child != NULL && parent->debugs)
        child->debugs = inspect_process(child) == inspect_process(parent);
    if (child != NULL && parent->debuggee != NULL)
        debuggee_forked(parent, child);
    if (child != NULL && child->state == NEWBORN)
        release_newborn(child);
    trace_resume(parent);
}

/* LeakSanitizer asks for an untraced child, which it needs only because a debugger is not to see it. */
static void trace_the_child(pid_t pid)
{
    struct syscall_info info;
    struct call call = {.pid = pid};
    const struct abi *abi = call_stopped_at(pid, &info);
    if (abi != NULL && call_describe(&call, &info) && call.number == abi->clone)
        arch_set_argument(&call, 0, call.arguments[0] & ~(uint64_t)CLONE_UNTRACED);
}

static void on_trap(struct tracee *tracee)
{
    /* A filter that the process installed can give any system call any label. */
    if (calls_begin(tracee))
        return;
    enum trap trap = (enum trap)event_message(tracee->pid);
    if (trap == TRAP_UNTRACED_CLONE)
        trace_the_child(tracee->pid);
    trace_resume(tracee);
    if (trap == TRAP_EXEC) {
        report_flush(); /* the broker can deal with these while the kernel loads the program */
        inspect_prepare(tracee->pid);
    }
}

/* A process has stopped only once all its threads have, and no signal shows on those that wait. */
static void stop_blocked_threads(pid_t pid)
{
    DIR *threads = trace_is_waiting() ? proc_threads(pid) : NULL;
    for (pid_t id; (id = proc_next_thread(threads)) != 0;) {
        struct tracee *thread = tracee_find(id);
        if (thread != NULL && thread->state == BLOCKED)
            thread->call->must_stop = true;
    }
}

static int on_stop(struct tracee *tracee, int status)
{
    int event = status >> 16, signal_number = WSTOPSIG(status);
    tracee_sets_umask(tracee, false);
    if (tracee->debuggee != NULL)
        debuggee_stopped(tracee, status);
    if (tracee->adoption != NULL)
        adoption_step(tracee, event == 0 && signal_number == CALL_STOP);
    if (event == 0 && signal_number == CALL_STOP) {
        if (tracee->debuggee == NULL || !debuggee_shows_entry(tracee, calls_returned))
            calls_returned(tracee);
    } else if (event == PTRACE_EVENT_EXEC) {
        on_exec(tracee);
    } else if (event == PTRACE_EVENT_EXIT) { /* It may have been killed in any state. */
        calls_forget(tracee);
        trace_enter(tracee, RUNNING);
        trace_continue(tracee, 0);
    } else if (event == PTRACE_EVENT_SECCOMP) {
        on_trap(tracee);
    } else if (event == EVENT_STOP && signal_number != SIGTRAP) {
        /* Job control: it stays stopped, and a SIGCONT still gets through. */
        if (tracee->debuggee == NULL || !debuggee_shows_group_stop(tracee))
            ptrace(PTRACE_LISTEN, tracee->pid, NULL, NULL);
        stop_blocked_threads(tracee->pid);
        if (tracee->state == RUNNING && tracee->execed && signal_number == SIGSTOP)
            report(FRAME_OF(FRAME_HALTED, tracee->pid));
        return signal_number;
    } else if (event == EVENT_STOP || event == PTRACE_EVENT_VFORK_DONE) {
        trace_continue(tracee, 0);
    } else if (event != 0) {
        on_fork(tracee);
    } else if (tracee->state == DIVERTING && signal_number == SIGILL) {
        abort_exec(tracee, TROUBLE_NO_WRAPPER);
    } else {
        calls_signalled(tracee);
        trace_continue(tracee, signal_number);
    }
    return 0;
}

static void on_death(struct tracee *tracee, int status)
{
    if (tracee->debuggee != NULL)
        debuggee_ended(tracee, status);
    if (tracee->debugs)
        waits_debugger_ended(tracee->pid);
    if (tracee->execed)
        report_later(FRAME_OF(FRAME_ENDED, tracee->pid, WIFEXITED(status) ? WEXITSTATUS(status) : 0,
                              WIFSIGNALED(status) ? WTERMSIG(status) : 0, report_clock(),
                              tracee_leave_lineage(tracee)));
    drop(tracee);
}

int trace_event(pid_t pid, int status)
{
    struct tracee *tracee = tracee_find(pid);
    if (!WIFSTOPPED(status)) {
        if (tracee != NULL)
            on_death(tracee, status);
        else if (listener >= 0)
            perform_deputy_ended(pid, status);
        return 0;
    }
    if (tracee != NULL)
        return on_stop(tracee, status);
    if (status >> 16 == 0)
        return WSTOPSIG(status); /* an untraced child */
    tracee = tracee_add(pid);
    tracee->held_status = status;
    trace_enter(tracee, NEWBORN);
    /* This is not a new process: it has taken over the id of an untraced thread. */
    if (status >> 16 != EVENT_STOP)
        release_newborn(tracee);
    return 0;
}

/* Verdicts. */

static void turn_into_wrapper(struct tracee *tracee)
{
    tracee->is_wrapper = true;
    trace_enter(tracee, DIVERTING);
    if (divert(tracee->pid) == 0)
        trace_continue(tracee, 0);
    else
        abort_exec(tracee, TROUBLE_NO_WRAPPER);
}

void trace_verdict(pid_t pid, int64_t ticket, bool run)
{
    /* The ticket keeps a late verdict from applying to a new process that has the same id. */
    struct tracee *tracee = tracee_find(pid);
    if (tracee == NULL || tracee->state != ASKING || tracee_ticket(tracee) != ticket)
        return;
    if (run) {
        trace_enter(tracee, RUNNING);
        trace_continue(tracee, 0);
    } else {
        turn_into_wrapper(tracee);
    }
}

/* A frame with a body needs a stream socket, so the wrapper's connection only passes it one end
 * of a new line. If that fails, the wrapper finds the connection closed and denies the exec. */
static void hand_out_line(struct tracee *tracee, int call)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return;
    int sent = frame_send(call, &(struct frame){.kind = FRAME_CALL, .fds = &ends[1], .fd_count = 1});
    close(ends[1]);
    if (sent == FRAME_OK) {
        struct frame *frame = FRAME_OF(FRAME_CALL, tracee->pid);
        frame->fds = ends;
        frame->fd_count = 1;
        report(frame);
    }
    close(ends[0]);
}

void trace_answer_call(void)
{
    struct ucred peer = {0};
    int call = accept4(divert_listener, NULL, NULL, SOCK_CLOEXEC);
    if (call < 0)
        return;
    getsockopt(call, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    struct tracee *tracee = tracee_find(peer.pid);
    if (tracee != NULL && tracee->state == CALLING) {
        hand_out_line(tracee, call);
        trace_enter(tracee, RUNNING);
    }
    close(call);
}

static void tick(struct tracee *tracee)
{
    if (!state_waits(tracee->state) || tracee->ticks++ == 0)
        return;
    if (tracee->state == WAITING && inspect_signal_waits(tracee->pid))
        waits_interrupt(tracee);
    else if (tracee->state == NEWBORN && tracee->ticks > NEWBORN_TICKS)
        release_newborn(tracee); /* its parent was killed in the middle of the fork */
    else if (tracee->state == ASKING && inspect_fatal_signal_waits(tracee->pid))
        turn_into_wrapper(tracee); /* only SIGKILL reaches a stopped tracee; this lets it die */
    else if (tracee->state == HELD && inspect_fatal_signal_waits(tracee->pid))
        calls_interrupt(tracee);
    else if (tracee->state == BLOCKED && (tracee->call->must_stop || inspect_signal_waits(tracee->pid)))
        deputy_interrupt(tracee->call->deputy);
}

int trace_tick(void)
{
    static int64_t last;
    if (!trace_is_waiting())
        return -1;
    int64_t now = report_clock();
    if (now - last >= TICK_MS * MS) {
        last = now;
        tracees_visit(tick);
    }
    return TICK_MS;
}
