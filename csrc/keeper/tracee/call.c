/* The life of a stopped system call: see call.h. */
#include "call.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#define THREAD_BITS 22 /* Linux has no higher thread id */

static struct call *spare; /* musl would map and unmap memory for each call */

struct call *call_keep(struct tracee *tracee, const struct call *call)
{
    calls_forget(tracee);
    tracee->call = spare != NULL ? spare : job_allocate(NULL, sizeof *call);
    spare = NULL;
    *tracee->call = *call;
    return tracee->call;
}

static void discard(struct call *call)
{
    if (call == NULL)
        return;
    if (call->deputy > 0) {
        kill(call->deputy, SIGKILL);
        waitpid(call->deputy, NULL, 0);
        close(call->slot);
    }
    free(call->saved);
    free(spare);
    spare = call;
}

void calls_step(const struct call *call, bool on)
{
    calls_stepping = on;
    DIR *threads = on ? proc_threads(call->pid) : NULL;
    for (pid_t id; (id = proc_next_thread(threads)) != 0;) {
        struct tracee *thread = tracee_find(id);
        if (thread != NULL && !thread->stepped && (thread->call == NULL || thread->call->is_notified))
            ptrace(PTRACE_INTERRUPT, thread->pid, NULL, NULL);
    }
}

void call_end(struct call *call)
{
    tracee_find(call->pid)->call = NULL;
    discard(call);
}

void call_resume(struct call *call)
{
    if (call->is_notified)
        listener_continue(call);
    else
        trace_resume(tracee_find(call->pid));
    call_end(call);
}

/* The kernel acts on these results only on the way to a signal or a stop. */
void call_restart(struct call *call, int how)
{
    ptrace(PTRACE_INTERRUPT, call->pid, NULL, NULL);
    call_fail(call, how);
}

void call_fail(struct call *call, int error)
{
    if (call->is_notified) {
        listener_answer(call, -error);
        call_end(call);
        return;
    }
    call_finish(call, -error);
}

void call_finish(struct call *call, int64_t result)
{
    if (arch_skip_call(call, result) < 0) /* a refused call must not run */
        kill(call->pid, SIGKILL);
    call_resume(call);
}

void call_follow(struct call *call, void (*on_result)(struct call *, int64_t))
{
    call->on_result = on_result;
    ptrace(PTRACE_SYSCALL, call->pid, NULL, NULL);
}

static bool put_argument(const struct call *call, unsigned index, uint64_t value)
{
    if (call->packed == 0)
        return arch_set_argument(call, index, value) == 0;
    uint32_t word = (uint32_t)value;
    return memory_write(call->pid, call->packed + index * sizeof word, &word, sizeof word);
}

bool call_set_argument(struct call *call, unsigned index, uint64_t value)
{
    call->changed |= 1u << index;
    return put_argument(call, index, value);
}

static const struct abi *abi_of(const struct syscall_info *info)
{
    for (size_t i = 0; i != arch_abi_count; i++)
        if (arch_abis[i].audit_arch == info->audit_arch)
            return &arch_abis[i];
    return NULL;
}

const struct abi *call_stopped_at(pid_t pid, struct syscall_info *info)
{
    long size = ptrace(GET_SYSCALL_INFO, pid, (void *)sizeof *info, info);
    return size < (long)offsetof(struct syscall_info, arguments) ? NULL : abi_of(info);
}

bool call_describe(struct call *call, const struct syscall_info *info)
{
    const struct abi *abi = abi_of(info);
    if (abi == NULL)
        return false;
    call->abi = abi->column;
    call->number = info->number & abi->number_mask;
    call->stack = info->stack;
    for (size_t i = 0; i < CALL_ARGUMENTS; i++)
        call->arguments[i] = call_is_narrow(call) ? (uint32_t)info->arguments[i] : info->arguments[i];
    return true;
}

void call_returned(struct call *call)
{
    struct syscall_info info;
    call->returned = true;
    /* On Arm, the register of the first argument now holds the result. */
    for (unsigned i = call->abi == ABI_AARCH64 || call->abi == ABI_ARM; i < CALL_ARGUMENTS; i++)
        if (call->changed >> i & 1)
            put_argument(call, i, call->arguments[i]);
    if (call_stopped_at(call->pid, &info) != NULL)
        call->on_result(call, info.result);
    else
        call_resume(call);
}

/* A serial number has the thread's id in its low bits, so that a reply leads straight to it. */
void call_hold(struct call *call, struct frame *question,
               void (*on_reply)(struct call *, const struct frame *))
{
    static int64_t holds;
    struct tracee *tracee = tracee_find(call->pid);
    call->on_reply = on_reply;
    question->numbers[0] = call->serial = ++holds << THREAD_BITS | call->pid;
    question->numbers[1] = inspect_process(tracee);
    question->numbers[2] = call->ticket;
    trace_enter(tracee, HELD);
    report(question);
}

static void release(struct tracee *tracee)
{
    tracee->call->serial = 0;
    trace_enter(tracee, RUNNING);
}

void calls_reply(const struct frame *reply)
{
    int64_t serial = reply->numbers[0];
    struct tracee *tracee = tracee_find((pid_t)(serial & ((1 << THREAD_BITS) - 1)));
    if (tracee == NULL || tracee->state != HELD || tracee->call->serial != serial)
        return;
    struct call *call = tracee->call;
    release(tracee);
    if (call->on_reply != NULL)
        call->on_reply(call, reply);
    else if (reply->numbers[1] != 0 && !call->returned)
        call_fail(call, (int)reply->numbers[1]);
    else
        call_resume(call);
}

static void abandon(struct tracee *tracee)
{
    report_later(FRAME_OF(FRAME_ABANDONED, tracee->call->serial));
    release(tracee);
}

void calls_interrupt(struct tracee *tracee)
{
    abandon(tracee);
    if (tracee->call->is_notified) {
        call_restart(tracee->call, RESTART_ALWAYS);
        return;
    }
    if (!tracee->call->returned && arch_repeat_call(tracee->call) < 0)
        kill(tracee->pid, SIGKILL);
    call_resume(tracee->call);
}

void calls_forget(struct tracee *tracee)
{
    if (tracee->state == HELD)
        abandon(tracee);
    if (tracee->state == BLOCKED || tracee->state == RELAYING || tracee->state == WAITING)
        trace_enter(tracee, RUNNING);
    discard(tracee->call);
    tracee->call = NULL;
}
