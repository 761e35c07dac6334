/* The seccomp filter that makes the tracer compulsory. An exec fails with ENOSYS unless a tracer
 * with PTRACE_O_TRACESECCOMP resumes it, so a process that escapes the keeper can exec nothing. The
 * filter also refuses the two ways in which a process could approve its own children's execs:
 * tracing them with that option, and installing a seccomp listener. */
#include "gate.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <unistd.h>

#define OLD_SETOPTIONS 21
#define SECCOMP_OPTIONS (PTRACE_O_TRACESECCOMP | 1 << 21 /* PTRACE_O_SUSPEND_SECCOMP */)
/* With WAIT_KILLABLE_RECV (Linux 5.19), no signal interrupts a call that the keeper is making. */
#define LISTENING (SECCOMP_FILTER_FLAG_NEW_LISTENER | 1 << 5)
#define REFUSE (SECCOMP_RET_ERRNO | EPERM)

static struct sock_filter program[512];
static unsigned short length;

static unsigned short emit(unsigned short code, uint32_t operand, uint8_t if_true, uint8_t if_false)
{
    program[length] = (struct sock_filter){code, if_true, if_false, operand};
    return length++;
}

static void load(size_t offset)
{
    emit(BPF_LD | BPF_W | BPF_ABS, (uint32_t)offset, 0, 0);
}

/* Load the low 32 bits of an argument, on a little-endian machine. No test here needs the rest. */
static void load_argument(size_t index)
{
    load(offsetof(struct seccomp_data, args) + 8 * index);
}

static void answer(uint32_t action)
{
    emit(BPF_RET | BPF_K, action, 0, 0);
}

/* What follows runs only if the accumulator is one of `values`, up to the matching `end`. */
static unsigned short when_any(const uint32_t *values, uint8_t count)
{
    for (uint8_t i = 0; i + 1 < count; i++)
        emit(BPF_JMP | BPF_JEQ | BPF_K, values[i], (uint8_t)(count - 1 - i), 0);
    return emit(BPF_JMP | BPF_JEQ | BPF_K, values[count - 1], 0, 0);
}

static void end(unsigned short when)
{
    if (length - when - 1 > UINT8_MAX) /* a jump that wrapped round would let calls past */
        abort();
    program[when].jf = (uint8_t)(length - when - 1);
}

static void answer_if_set(size_t argument, uint32_t bits, uint32_t action)
{
    load_argument(argument);
    emit(BPF_JMP | BPF_JSET | BPF_K, bits, 0, 1);
    answer(action);
}

static void filter_ptrace(void)
{
    load_argument(0);
    static const uint32_t with_options[] = {PTRACE_SEIZE, PTRACE_SETOPTIONS, OLD_SETOPTIONS};
    unsigned short when = when_any(with_options, 3);
    answer_if_set(3, SECCOMP_OPTIONS, REFUSE);
    end(when);
    answer(SECCOMP_RET_TRACE | TRAP_CALL);
}

static void filter_calls(enum call_abi abi)
{
    const struct call_kind *kind, *last = call_table + call_table_size;
    for (kind = call_table; kind < last; kind++) {
        if (!(kind->group & call_groups) || kind->numbers[abi] == NO_CALL)
            continue;
        unsigned short when = when_any(&(uint32_t){(uint32_t)kind->numbers[abi]}, 1);
        if (kind->detail == KEEPS_READABLE) { /* It stops only for PR_SET_DUMPABLE with 0. */
            answer_if_set(0, ~(uint32_t)PR_SET_DUMPABLE, SECCOMP_RET_ALLOW);
            answer_if_set(1, UINT32_MAX, SECCOMP_RET_ALLOW);
        }
        bool notifies = call_groups & CALLS_MADE &&
                        (kind->group == CALLS_FILES || kind->detail == NOTIFIES);
        uint32_t stop = notifies ? SECCOMP_RET_USER_NOTIF : SECCOMP_RET_TRACE | TRAP_CALL;
        if (kind->bits != 0)
            answer_if_set(kind->argument, kind->bits, stop);
        answer(kind->bits != 0 ? SECCOMP_RET_ALLOW : stop);
        end(when);
    }
    if (abi != ABI_I386)
        return;
    unsigned short packed = when_any(&(uint32_t){I386_SOCKETCALL}, 1);
    load_argument(0);
    for (kind = call_table; kind < last; kind++) {
        if (!(kind->group & call_groups) || kind->socketcall == 0)
            continue;
        unsigned short when = when_any(&(uint32_t){kind->socketcall}, 1);
        answer(SECCOMP_RET_TRACE | TRAP_CALL);
        end(when);
    }
    answer(SECCOMP_RET_ALLOW);
    end(packed);
}

static void filter_abi(const struct abi *abi)
{
    load(offsetof(struct seccomp_data, nr));
    emit(BPF_ALU | BPF_AND | BPF_K, abi->number_mask, 0, 0);

    unsigned short when = when_any(abi->execs, 4);
    answer(SECCOMP_RET_TRACE | TRAP_EXEC);
    end(when);

    /* A filter cannot read clone3's flags. That is safe, since an untraced child cannot exec. */
    when = when_any(&abi->clone, 1);
    answer_if_set(0, CLONE_UNTRACED, SECCOMP_RET_TRACE | TRAP_UNTRACED_CLONE);
    if (call_groups & CALLS_SANDBOX) /* its row of the table comes too late */
        answer_if_set(0, CLONE_NEWUSER, SECCOMP_RET_TRACE | TRAP_CALL);
    answer(SECCOMP_RET_ALLOW);
    end(when);

    when = when_any(&abi->seccomp, 1);
    answer_if_set(1, SECCOMP_FILTER_FLAG_NEW_LISTENER, REFUSE);
    answer(SECCOMP_RET_ALLOW);
    end(when);

    filter_calls(abi->column);

    when = when_any(abi->ptraces, 2);
    filter_ptrace();
    end(when);
    answer(SECCOMP_RET_ALLOW);
}

int filter_install(void)
{
    if (arch_abi_count == 0) {
        errno = ENOTSUP;
        return -1;
    }
    length = 0;
    load(offsetof(struct seccomp_data, arch));
    for (size_t i = 0; i != arch_abi_count; i++) {
        unsigned short when = when_any(&arch_abis[i].audit_arch, 1);
        filter_abi(&arch_abis[i]);
        end(when);
    }
    answer(SECCOMP_RET_KILL_PROCESS);
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0)
        return -1;
    if (call_groups & CALLS_MADE)
        return (int)syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, LISTENING,
                            &(struct sock_fprog){length, program});
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){length, program}, 0, 0);
}
