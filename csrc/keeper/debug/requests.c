/* A debugger's calls of ptrace, which go to the keeper that traces their target. */
#include "debug.h"

#include <errno.h>
#include <string.h>
#include <sys/ptrace.h>
#include <unistd.h>

bool requests_are_confined;

enum { NOTE_LINK, NOTE_SERIAL, NOTE_BYTES }; /* the last is the address of the call's bytes */

/* The numbers are those of x86-64, i386, aarch64 and arm. */
static const int get_robust_list[ABI_COUNT] = {274, 312, 100, 339};
static const int read_process[ABI_COUNT] = {310, 347, 270, 376}; /* process_vm_readv */

static pid_t target_of(const struct call *call)
{
    return (pid_t)call->arguments[1];
}

static void complain(const struct call *call, enum trouble trouble)
{
    report(FRAME_OF(FRAME_TROUBLE, call->pid, call->ticket, trouble));
}

/* A target that has just ended needs no word. A profiler attaches until its target is gone. */
static void refuse_stranger(struct call *call, int error)
{
    const struct tracee *debugger = tracee_find(inspect_process(tracee_find(call->pid)));
    bool has_ended = error == ESRCH ? debugger != NULL && debugger->has_attached
                                    : inspect_is_zombie(target_of(call));
    if (!has_ended)
        complain(call, TROUBLE_STRANGER);
    call_finish(call, -error);
}

/* Read or write one of the two words of an iovec. */
static bool read_word(const struct call *call, unsigned index, uint64_t *word)
{
    size_t size = call_is_narrow(call) ? 4 : 8;
    *word = 0;
    return memory_read(call->pid, call->arguments[3] + index * size, word, size);
}

static bool write_word(const struct call *call, uint64_t vector, unsigned index, uint64_t word)
{
    size_t size = call_is_narrow(call) ? 4 : 8;
    return memory_write(call->pid, vector + index * size, &word, size);
}

/* Add what the request takes from the debugger's memory. Returns 0 or an errno. */
static int load(struct call *call, struct message *message)
{
    struct transfer transfer;
    uint64_t bytes = message->data;
    if (!transfer_of(message->request, message->address, &transfer))
        return 0;
    if (call_is_narrow(call) && !transfer.is_vector) { /* It expects another layout. */
        complain(call, TROUBLE_DEBUGGER);
        return EIO;
    }
    if (transfer.is_vector && (!read_word(call, 0, &bytes) || !read_word(call, 1, &message->data)))
        return EFAULT;
    call->notes[NOTE_BYTES] = (int64_t)bytes;
    if (transfer.direction != BYTES_IN)
        return 0;
    message->size = transfer.is_vector ? message->data : transfer.size;
    if (message->size > MOST_BYTES)
        message->size = MOST_BYTES;
    return memory_read(call->pid, bytes, message->bytes, message->size) ? 0 : EFAULT;
}

static void relay(struct call *call, int link, pid_t debugger, pid_t thread)
{
    static int64_t serial;
    struct message *message = message_blank();
    *message = (struct message){.kind = REQUEST,
                                .debugger = debugger,
                                .thread = thread,
                                .caller = call->pid,
                                .serial = call->notes[NOTE_SERIAL] = ++serial,
                                .request = (int64_t)call->arguments[0],
                                .address = call->arguments[2],
                                .data = call->arguments[3]};
    int error = link < 0 ? EPERM : load(call, message);
    if (error != 0) {
        call_finish(call, -error);
        return;
    }
    call->notes[NOTE_LINK] = link;
    trace_enter(tracee_find(call->pid), RELAYING);
    link_send(link, message);
}

void requests_answered(const struct message *answer)
{
    struct tracee *tracee = tracee_find(answer->caller);
    struct transfer transfer;
    if (tracee == NULL || tracee->state != RELAYING || tracee->call->notes[NOTE_SERIAL] != answer->serial)
        return;
    struct call *call = tracee->call;
    int64_t result = answer->result, what = answer->request;
    trace_enter(tracee, RUNNING);
    if (answer->is_refused)
        complain(call, TROUBLE_STRANGER);
    if (result >= 0 && transfer_of(what, answer->address, &transfer)) {
        if (!memory_write(call->pid, (uint64_t)call->notes[NOTE_BYTES], answer->bytes, answer->size) ||
            (transfer.is_vector && !write_word(call, call->arguments[3], 1, answer->data)))
            result = -EFAULT;
    } else if (result == 0 && (what == PTRACE_CONT || what == PTRACE_SYSCALL ||
                               what == PTRACE_SINGLESTEP || what == PTRACE_LISTEN)) {
        waits_resumed(answer->debugger, answer->thread);
    }
    call_finish(call, result);
}

static int closed_link;

static void abandon(struct tracee *tracee)
{
    if (tracee->state != RELAYING || tracee->call->notes[NOTE_LINK] != closed_link)
        return;
    struct call *call = tracee->call;
    trace_enter(tracee, RUNNING);
    if (call->arguments[0] == PTRACE_ATTACH || call->arguments[0] == PTRACE_SEIZE)
        refuse_stranger(call, EPERM); /* No keeper of this sandbox took the link. */
    else
        call_finish(call, -ESRCH);
}

void requests_abandon(int link)
{
    closed_link = link;
    tracees_visit(abandon);
}

/* Whether one thread may attach to another is for the kernel to say. So the debugger makes two calls
 * in the place of its own. The first fails with EFAULT if credentials and Landlock allow it. The
 * second adds Yama, and must read a byte, since the debugger's own filter can fake any error. */

static void check_again(struct call *call)
{
    tracee_find(call->pid)->may_inspect = target_of(call);
    arch_set_number(call, (int)call->number);
    arch_repeat_call(call);
    call_resume(call);
}

static void checked_twice(struct call *call, int64_t result)
{
    pid_t target = target_of(call), keeper = inspect_tracer_of(target);
    uint64_t tried = (uint64_t)call->notes[NOTE_BYTES];
    if (keeper <= 0 || result == -ESRCH)
        call_finish(call, -ESRCH);
    else if (result == 1)
        relay(call, link_to(keeper), inspect_process(tracee_find(call->pid)), target);
    else if (result == -EFAULT && (tried == 0 || tried != inspect_stack_of(target)))
        check_again(call); /* The target was in an exec. */
    else
        call_finish(call, -EPERM);
}

static void checked_once(struct call *call, int64_t result)
{
    if (result == -EFAULT)
        check_again(call);
    else
        refuse_stranger(call, result == -ESRCH ? ESRCH : EPERM);
}

static void check(struct call *call, bool is_second)
{
    uint64_t own = (call->stack - RED_ZONE - 32) & ~(uint64_t)15, theirs = own + 16;
    uint64_t arguments[CALL_ARGUMENTS] = {(uint64_t)target_of(call)};
    bool is_ready = true;
    if (is_second) { /* These are two iovecs, and the byte lands on the first. */
        uint64_t byte = inspect_stack_of(target_of(call));
        call->notes[NOTE_BYTES] = (int64_t)byte;
        arguments[1] = own, arguments[3] = theirs;
        arguments[2] = arguments[4] = 1;
        is_ready = write_word(call, own, 0, own) && write_word(call, own, 1, 1) &&
                   write_word(call, theirs, 0, byte) && write_word(call, theirs, 1, 1);
    }
    if (!is_ready || arch_set_number(call, (is_second ? read_process : get_robust_list)[call->abi]) < 0) {
        call_fail(call, EPERM);
        return;
    }
    for (unsigned i = 0; i < CALL_ARGUMENTS; i++)
        call_set_argument(call, i, arguments[i]);
    call_follow(call, is_second ? checked_twice : checked_once);
}

static void attach(struct call *call, struct tracee *tracee)
{
    pid_t target = target_of(call), keeper = target > 0 ? inspect_tracer_of(target) : -1;
    bool is_second = tracee->may_inspect == target;
    tracee->may_inspect = 0;
    if (keeper > 0)
        check(call, is_second);
    else if (requests_are_confined)
        refuse_stranger(call, keeper < 0 ? ESRCH : EPERM);
    else
        call_resume(call); /* An escalated debugger can trace what no keeper does. */
}

static void trace_me(struct call *call, struct tracee *tracee)
{
    pid_t parent = inspect_parent_of(call->pid);
    if (tracee_find(parent) != NULL)
        relay(call, link_to(getpid()), parent, tracee->pid);
    else
        call_finish(call, 0); /* Its parent is the keeper, which traces it already. */
}

void requests_stop(struct call *call)
{
    struct tracee *tracee = tracee_find(call->pid);
    uint64_t what = call->arguments[0];
    pid_t debugger = inspect_process(tracee);
    if (what != PTRACE_TRACEME && what != PTRACE_ATTACH && what != PTRACE_SEIZE) {
        int link = waits_link_to(debugger, target_of(call));
        if (link >= 0)
            relay(call, link, debugger, target_of(call));
        else
            call_resume(call);
    } else if (!inspect_shares_ids(call->pid)) {
        complain(call, TROUBLE_DEBUGGER);
        call_resume(call);
    } else if (what == PTRACE_TRACEME) {
        trace_me(call, tracee);
    } else {
        attach(call, tracee);
    }
}
