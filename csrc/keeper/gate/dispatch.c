/* Finding the handler for a stopped system call. */
#include "gate.h"

#include <errno.h>
#include <string.h>

#define SOCKETCALL_ARGUMENTS 3 /* no call in the table has more */

unsigned call_groups;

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
                memset(words, 0, sizeof words); /* its handler must see it all the same */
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
    struct call call = {.pid = tracee->pid, .ticket = tracee_ticket(tracee)};
    if (groups == 0 || call_stopped_at(tracee->pid, &info) == NULL ||
        (uint8_t)info.operation == AFTER_CALL || !call_describe(&call, &info))
        return false;
    if ((call.kind = identify(&call, groups)) == NULL)
        return false;
    call.kind->handle(call_keep(tracee, &call));
    return true;
}

bool calls_begin(struct tracee *tracee)
{
    return begin(tracee, call_groups | CALLS_PTRACE);
}

void calls_returned(struct tracee *tracee)
{
    unsigned groups = (calls_stepping ? CALLS_STEPPED : 0) | (tracee->debugs ? CALLS_WAITS : 0);
    if (tracee->call != NULL)
        call_returned(tracee->call);
    else if (tracee->state != RUNNING || !begin(tracee, groups))
        trace_resume(tracee);
}

void calls_notified(void)
{
    struct call call;
    struct syscall_info info;
    if (!listener_receive(&call, &info))
        return;
    struct tracee *tracee = tracee_find(call.pid);
    if (tracee == NULL || !call_describe(&call, &info) ||
        (call.kind = identify(&call, CALLS_FILES | CALLS_MADE)) == NULL) {
        listener_answer(&call, -ENOSYS); /* as a stop does that has no tracer */
        return;
    }
    tracee->gave_up = false;
    tracee_sets_umask(tracee, false);
    call.ticket = tracee_ticket(tracee);
    call.kind->handle(call_keep(tracee, &call));
}

/* A signal interrupts a notification that the keeper has yet to receive. Programs expect no EINTR
 * from a change to a file. */
void calls_signalled(struct tracee *tracee)
{
    struct syscall_info info = {0};
    struct call call = {.pid = tracee->pid};
    if (listener >= 0 && !tracee->gave_up && arch_was_interrupted(tracee->pid, &info) &&
        call_describe(&call, &info) && identify(&call, CALLS_FILES | CALLS_MADE) != NULL)
        arch_restart_always(tracee->pid);
    tracee->gave_up = false;
}
