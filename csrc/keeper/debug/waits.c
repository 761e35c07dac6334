/* A debugger's waits. The kernel does not know of its debuggees, so the keeper adds their statuses.
 *
 * A filter cannot be added to a running process, and no other process should pay for this. So each
 * system call of a debugger stops, and the keeper looks for the waits among them. */
#include "debug.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#define NO_STATUS (-1)
#define RUSAGE_SIZE 144 /* the kernel's; musl's struct is longer */
#define WAITED_SIZE 28 /* waitid fills so much of a siginfo_t */

/* What a debugger's keeper knows of one debuggee. The one that has waited longest comes first. */
static struct attached {
    pid_t debugger, thread;
    int link, status;
    bool is_child;
    struct rusage usage;
    struct attached *next;
} *all;

static struct attached **find(pid_t debugger, pid_t thread)
{
    struct attached **at = &all;
    while (*at != NULL && ((*at)->debugger != debugger || (thread != 0 && (*at)->thread != thread)))
        at = &(*at)->next;
    return at;
}

static void forget(struct attached **at)
{
    struct attached *gone = *at;
    if (gone != NULL)
        *at = gone->next;
    free(gone);
}

static pid_t debugger_of(const struct call *call)
{
    return inspect_process(tracee_find(call->pid));
}

static unsigned options_at(const struct call *call)
{
    return call->kind->detail == WAIT_ID ? 3 : 2;
}

static int options_of(const struct call *call)
{
    return (int)call->arguments[options_at(call)];
}

static bool selects(const struct call *call, pid_t thread)
{
    pid_t id = (pid_t)call->arguments[0];
    if (call->kind->detail == WAIT_ID) {
        int type = (int)call->arguments[0];
        id = (pid_t)call->arguments[1];
        if (type != P_PGID)
            return type == P_ALL || (type == P_PID && id == thread);
        id = -id;
    } else if (id > 0 || id == -1) {
        return id == -1 || id == thread;
    }
    return getpgid(thread) == (id == 0 ? getpgid(call->pid) : -id);
}

/* A debuggee that the call waits for, and if possible one with a status. */
static struct attached *awaited(const struct call *call)
{
    struct attached *found = NULL;
    pid_t debugger = debugger_of(call);
    for (struct attached *each = all; each != NULL; each = each->next) {
        if (each->debugger != debugger || !selects(call, each->thread))
            continue;
        if (each->status != NO_STATUS)
            return each;
        found = each;
    }
    return found;
}

static bool store(const struct call *call, unsigned argument, const void *from, size_t size)
{
    uint64_t address = call->arguments[argument];
    return address == 0 || memory_write(call->pid, address, from, size);
}

/* Fill in what the call returns. If `from` is NULL, no debuggee has a status yet. */
static int64_t describe(const struct call *call, const struct attached *from)
{
    int form = call->kind->detail, status = from != NULL ? from->status : 0;
    if (from != NULL && form != WAIT_PID && !call_is_narrow(call) &&
        !store(call, form == WAIT_ID ? 4 : 3, &from->usage, RUSAGE_SIZE))
        return -EFAULT;
    if (form != WAIT_ID)
        return from == NULL ? 0 : store(call, 1, &status, sizeof status) ? from->thread : -EFAULT;
    siginfo_t info;
    memset(&info, 0, sizeof info);
    if (from != NULL) {
        info.si_signo = SIGCHLD;
        info.si_pid = from->thread;
        info.si_uid = getuid();
        info.si_code = WIFSTOPPED(status)  ? CLD_TRAPPED
                       : WIFEXITED(status) ? CLD_EXITED
                       : WCOREDUMP(status) ? CLD_DUMPED
                                           : CLD_KILLED;
        info.si_status = WIFSIGNALED(status) ? WTERMSIG(status) : status >> 8;
    }
    return store(call, 2, &info, WAITED_SIZE) ? 0 : -EFAULT;
}

static void finish(struct call *call, int64_t result)
{
    trace_enter(tracee_find(call->pid), RUNNING);
    call_finish(call, result);
}

static void deliver(struct call *call, struct attached *from)
{
    int64_t result = describe(call, from);
    bool keeps = call->kind->detail == WAIT_ID && options_of(call) & WNOWAIT;
    if (!keeps && WIFSTOPPED(from->status))
        from->status = NO_STATUS;
    else if (!keeps)
        forget(find(from->debugger, from->thread));
    finish(call, result);
}

/* The kernel has found no child to wait for. */
static void wait_for_debuggees(struct call *call)
{
    struct attached *from = awaited(call);
    if (from == NULL)
        finish(call, -ECHILD);
    else if (from->status != NO_STATUS)
        deliver(call, from);
    else if (options_of(call) & WNOHANG)
        finish(call, describe(call, NULL));
    else
        trace_enter(tracee_find(call->pid), WAITING);
}

static void returned(struct call *call, int64_t result)
{
    if (result == -ECHILD) {
        wait_for_debuggees(call);
        return;
    }
    /* The kernel's word of a child's end can overtake the message. */
    struct attached **at = result > 0 ? find(debugger_of(call), (pid_t)result) : NULL;
    if (at != NULL && *at != NULL && (*at)->is_child && tracee_find((pid_t)result) == NULL)
        forget(at);
    call_resume(call);
}

static void spoiled(struct call *call, int64_t result)
{
    (void)result;
    struct attached *from = awaited(call);
    if (from != NULL && from->status != NO_STATUS)
        deliver(call, from);
    else /* Another thread has taken the status. */
        waits_interrupt(tracee_find(call->pid));
}

/* If a debuggee has a status, invalid options make the kernel's wait fail at once. The call cannot
 * be skipped here, since the seccomp filters are still to come, and would refuse the number -1. */
void waits_stop(struct call *call)
{
    struct attached *from = awaited(call);
    bool has_status = from != NULL && from->status != NO_STATUS;
    if (has_status)
        call_set_argument(call, options_at(call), UINT32_MAX);
    call_follow(call, has_status ? spoiled : returned);
}

/* The kernel acts on this result only on the way to a signal or a stop. */
void waits_interrupt(struct tracee *tracee)
{
    trace_enter(tracee, RUNNING);
    ptrace(PTRACE_INTERRUPT, tracee->pid, NULL, NULL);
    arch_set_result(tracee->call, -RESTART);
    call_resume(tracee->call);
}

/* A wait that the kernel has begun is interrupted, and then starts afresh. */
static void wake(pid_t debugger, bool signals)
{
    DIR *threads = proc_threads(debugger);
    for (pid_t id; (id = proc_next_thread(threads)) != 0;) {
        struct tracee *thread = tracee_find(id);
        if (thread == NULL)
            continue;
        if (thread->state == WAITING)
            wait_for_debuggees(thread->call);
        else if (!thread->debugs || (thread->call != NULL && thread->call->on_result == returned))
            ptrace(PTRACE_INTERRUPT, id, NULL, NULL);
        thread->debugs = true;
    }
    if (signals && inspect_heeds(debugger, SIGCHLD))
        kill(debugger, SIGCHLD);
}

void waits_learn(int link, const struct message *message)
{
    pid_t debugger = message->debugger;
    struct attached **at = find(debugger, message->thread), *entry = *at;
    if (tracee_find(debugger) == NULL) {
        link_send(link, &(struct message){.kind = RELEASE, .debugger = debugger});
        return;
    }
    if (message->kind == LEFT) {
        forget(at);
    } else if (message->kind == JOINED) {
        tracee_find(debugger)->has_attached |= !message->result;
        *at = job_allocate(entry, sizeof *entry);
        **at = (struct attached){.debugger = debugger,
                                 .thread = message->thread,
                                 .link = link,
                                 .status = NO_STATUS,
                                 .is_child = message->result,
                                 .next = entry != NULL ? (*at)->next : NULL};
    } else if (entry != NULL) {
        *at = entry->next;
        entry->next = NULL;
        entry->status = (int)message->result;
        memcpy(&entry->usage, message->bytes, sizeof entry->usage);
        *find(debugger, message->thread) = entry;
    }
    wake(debugger, message->kind == STATUS);
}

int waits_link_to(pid_t debugger, pid_t thread)
{
    const struct attached *entry = thread > 0 ? *find(debugger, thread) : NULL;
    return entry != NULL ? entry->link : -1;
}

void waits_resumed(pid_t debugger, pid_t thread)
{
    struct attached *entry = *find(debugger, thread);
    if (entry != NULL && WIFSTOPPED(entry->status))
        entry->status = NO_STATUS;
}

void waits_debugger_ended(pid_t debugger)
{
    while (*find(debugger, 0) != NULL)
        forget(find(debugger, 0));
    links_send_to_all(&(struct message){.kind = RELEASE, .debugger = debugger});
}

/* A keeper that is gone has killed its threads. */
void waits_abandon(int link)
{
    for (struct attached *each = all; each != NULL;) {
        if (each->link != link) {
            each = each->next;
            continue;
        }
        each->link = -1;
        if (each->status == NO_STATUS || WIFSTOPPED(each->status))
            each->status = SIGKILL;
        wake(each->debugger, true);
        each = all; /* That may have changed the list. */
    }
}
