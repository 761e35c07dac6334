/* The life of a stopped system call: see calls.h. */
#include "calls.h"
#include "keeper.h"
#include "trace.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ptrace.h>

#define SOCKETCALL_ARGUMENTS 3 /* no call in the table has more */
#define AFTER_CALL 2           /* PTRACE_SYSCALL_INFO_EXIT */
#define THREAD_BITS 22         /* Linux has no higher thread id */

unsigned call_groups;
bool calls_stepping;
static struct call *spare; /* musl would map and unmap memory for each call */

/* Another filter, which the process installed itself, can stop any call under any label. So the
 * call is known only by what the kernel says of it. */
static const struct call_kind *identify(struct call *call, unsigned groups)
{
    bool is_packed = call->abi == ABI_I386 && call->number == I386_SOCKETCALL;
    for (const struct call_kind *kind = call_table; kind < call_table + call_table_size; kind++) {
        if (!(kind->group & groups))
            continue;
        if (is_packed && kind->socketcall != 0 && kind->socketcall == call->arguments[0]) {
            uint32_t words[SOCKETCALL_ARGUMENTS];
            call->packed = call->arguments[1];
            if (!memory_read(call->pid, call->packed, words, sizeof words))
                return NULL;
            for (size_t i = 0; i < SOCKETCALL_ARGUMENTS; i++)
                call->arguments[i] = words[i];
            return kind;
        }
        if (kind->numbers[call->abi] != NO_CALL && (uint64_t)kind->numbers[call->abi] == call->number)
            return kind->bits == 0 || call->arguments[kind->argument] & kind->bits ? kind : NULL;
    }
    return NULL;
}

static bool begin(struct tracee *tracee, unsigned groups)
{
    struct syscall_info info;
    const struct abi *abi = groups != 0 ? filter_stopped_at(tracee->pid, &info) : NULL;
    if (abi == NULL || (uint8_t)info.operation == AFTER_CALL)
        return false;
    struct call call = {.pid = tracee->pid,
                        .ticket = tracee->lineage != NULL ? tracee->lineage->ticket : 0,
                        .abi = abi->column,
                        .number = info.number & abi->number_mask,
                        .stack = info.stack};
    bool is_narrow = call.abi == ABI_I386 || call.abi == ABI_ARM;
    for (size_t i = 0; i < CALL_ARGUMENTS; i++)
        call.arguments[i] = is_narrow ? (uint32_t)info.arguments[i] : info.arguments[i];
    if ((call.kind = identify(&call, groups)) == NULL)
        return false;
    calls_forget(tracee);
    tracee->call = spare != NULL ? spare : job_allocate(NULL, sizeof call);
    spare = NULL;
    *tracee->call = call;
    call.kind->handle(tracee->call);
    return true;
}

bool calls_begin(struct tracee *tracee)
{
    return begin(tracee, call_groups);
}

static void discard(struct call *call)
{
    if (call == NULL)
        return;
    free(call->saved);
    free(spare);
    spare = call;
}

void calls_step(const struct call *call, bool on)
{
    char path[32];
    calls_stepping = on;
    snprintf(path, sizeof path, "/proc/%d/task", call->pid);
    DIR *threads = on ? opendir(path) : NULL;
    for (struct dirent *entry; threads != NULL && (entry = readdir(threads)) != NULL;) {
        struct tracee *thread = tracee_find(atoi(entry->d_name));
        if (thread != NULL && thread->call == NULL && !thread->stepped)
            ptrace(PTRACE_INTERRUPT, thread->pid, NULL, NULL);
    }
    if (threads != NULL)
        closedir(threads);
}

void call_resume(struct call *call)
{
    struct tracee *tracee = tracee_find(call->pid);
    tracee->call = NULL;
    discard(call);
    trace_resume(tracee);
}

void call_fail(struct call *call, int error)
{
    if (arch_skip_call(call, -error) < 0) /* a refused call must not run */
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

void calls_returned(struct tracee *tracee)
{
    struct call *call = tracee->call;
    struct syscall_info info;
    if (call == NULL) {
        if (!calls_stepping || tracee->state != RUNNING || !begin(tracee, CALLS_STEPPED))
            trace_resume(tracee);
        return;
    }
    call->returned = true;
    /* On Arm, the register of the first argument now holds the result. */
    for (unsigned i = call->abi == ABI_AARCH64 || call->abi == ABI_ARM; i < CALL_ARGUMENTS; i++)
        if (call->changed >> i & 1)
            put_argument(call, i, call->arguments[i]);
    if (filter_stopped_at(call->pid, &info) != NULL)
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
    if (tracee->process == 0)
        tracee->process = inspect_process_of(call->pid);
    call->on_reply = on_reply;
    question->numbers[0] = call->serial = ++holds << THREAD_BITS | call->pid;
    question->numbers[1] = tracee->process;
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
    if (!tracee->call->returned && arch_repeat_call(tracee->call) < 0)
        kill(tracee->pid, SIGKILL);
    call_resume(tracee->call);
}

void calls_forget(struct tracee *tracee)
{
    if (tracee->state == HELD)
        abandon(tracee);
    discard(tracee->call);
    tracee->call = NULL;
}
