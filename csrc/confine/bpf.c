/* From rules to a BPF program: see bpf.h. */
#include "bpf.h"
#include "confine.h"

#include <errno.h>
#include <linux/filter.h>
#include <sys/prctl.h>

enum { X32 = 0x40000000 }; /* it shares x86-64's architecture, and sets this bit in its numbers */

static struct sock_filter program[1024];
static unsigned short length, past_abi;

static void emit(unsigned short code, uint32_t operand, uint8_t if_true, uint8_t if_false)
{
    program[length++] = (struct sock_filter){code, if_true, if_false, operand};
}

static void load(size_t offset)
{
    emit(BPF_LD | BPF_W | BPF_ABS, (uint32_t)offset, 0, 0);
}

void abi_begin(uint32_t audit_arch)
{
    load(offsetof(struct seccomp_data, arch));
    emit(BPF_JMP | BPF_JEQ | BPF_K, audit_arch, 1, 0);
    past_abi = length;
    emit(BPF_JMP | BPF_JA, 0, 0, 0);
    load(offsetof(struct seccomp_data, nr));
    emit(BPF_JMP | BPF_JGE | BPF_K, X32, 0, 1);
    emit(BPF_RET | BPF_K, ERROR(ENOSYS), 0, 0);
}

void abi_end(void)
{
    emit(BPF_RET | BPF_K, ALLOW, 0, 0);
    program[past_abi].k = (uint32_t)(length - past_abi - 1);
}

void rule(uint32_t call, uint32_t action, const struct test *tests, size_t count)
{
    load(offsetof(struct seccomp_data, nr));
    emit(BPF_JMP | BPF_JEQ | BPF_K, call, 0, (uint8_t)(3 * count + 1));
    for (; count > 0; count--, tests++) {
        load(offsetof(struct seccomp_data, args) + 8 * tests->argument);
        emit(BPF_ALU | BPF_AND | BPF_K, tests->mask, 0, 0);
        emit(BPF_JMP | BPF_JEQ | BPF_K, tests->value, 0, (uint8_t)(3 * count - 2));
    }
    emit(BPF_RET | BPF_K, action, 0, 0);
}

void when(uint32_t call, uint32_t argument, uint32_t mask, uint32_t value, uint32_t action)
{
    rule(call, action, &(struct test){argument, mask, value}, 1);
}

void refuse(int error, const uint32_t *calls, size_t count)
{
    while (count-- > 0)
        rule(*calls++, ERROR(error), NULL, 0);
}

void install(void)
{
    emit(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS, 0, 0);
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){length, program}, 0, 0) < 0)
        err(FAILED, "cannot install the seccomp filter");
}
