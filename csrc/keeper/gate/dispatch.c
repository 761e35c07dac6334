/* Finding the handler for a stopped system call. */
#include "gate.h"

#include <string.h>

#define SOCKETCALL_ARGUMENTS 3 /* no call in the table has more */
#define AFTER_CALL 2           /* PTRACE_SYSCALL_INFO_EXIT */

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
    const struct abi *abi = groups != 0 ? call_stopped_at(tracee->pid, &info) : NULL;
    if (abi == NULL || (uint8_t)info.operation == AFTER_CALL)
        return false;
    struct call call = {.pid = tracee->pid,
                        .ticket = tracee_ticket(tracee),
                        .abi = abi->column,
                        .number = info.number & abi->number_mask,
                        .stack = info.stack};
    bool is_narrow = call.abi == ABI_I386 || call.abi == ABI_ARM;
    for (size_t i = 0; i < CALL_ARGUMENTS; i++)
        call.arguments[i] = is_narrow ? (uint32_t)info.arguments[i] : info.arguments[i];
    if ((call.kind = identify(&call, groups)) == NULL)
        return false;
    call.kind->handle(call_keep(tracee, &call));
    return true;
}

bool calls_begin(struct tracee *tracee)
{
    return begin(tracee, call_groups);
}

void calls_returned(struct tracee *tracee)
{
    if (tracee->call != NULL)
        call_returned(tracee->call);
    else if (!calls_stepping || tracee->state != RUNNING || !begin(tracee, CALLS_STEPPED))
        trace_resume(tracee);
}
