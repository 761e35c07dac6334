/* The registers and system call numbers of aarch64, and of 32-bit Arm programs on it. */
#include "call.h"

#ifdef __aarch64__
#include <elf.h>
#include <linux/audit.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

const struct abi arch_abis[] = {
    {AUDIT_ARCH_AARCH64, ~0u, {221, 281, 221, 281}, {117, 117}, 220, 277, ABI_AARCH64},
    {AUDIT_ARCH_ARM, ~0u, {11, 387, 11, 387}, {26, 26}, 120, 383, ABI_ARM},
};
const size_t arch_abi_count = sizeof arch_abis / sizeof *arch_abis;

/* Fails for a 32-bit process, whose set is shorter. Such a process is killed, not diverted. */
static int get_registers(pid_t pid, struct user_regs_struct *regs)
{
    struct iovec set = {regs, sizeof *regs};
    if (ptrace(PTRACE_GETREGSET, pid, (void *)NT_PRSTATUS, &set) < 0)
        return -1;
    return set.iov_len == sizeof *regs ? 0 : -1;
}

int arch_stack(pid_t pid, uintptr_t *pointer, size_t *word_size)
{
    struct user_regs_struct regs;
    if (get_registers(pid, &regs) < 0)
        return -1;
    *pointer = regs.sp;
    *word_size = 8;
    return 0;
}

int arch_plant_execve(pid_t pid, uintptr_t path, uintptr_t argv, uintptr_t envp)
{
    /* The exec that is returning will zero x0, so the path travels in x3. */
    static const uintptr_t code[] = {
        0xd2801ba8aa0303e0, /* mov x0, x3; mov x8, #221 */
        0x00000000d4000001, /* svc #0; udf #0 */
    };
    struct user_regs_struct regs;
    if (get_registers(pid, &regs) < 0)
        return -1;
    regs.regs[3] = path, regs.regs[1] = argv, regs.regs[2] = envp;
    for (size_t i = 0; i < 2; i++)
        if (ptrace(PTRACE_POKETEXT, pid, (void *)(regs.pc + 8 * i), (void *)code[i]) < 0)
            return -1;
    return (int)ptrace(PTRACE_SETREGSET, pid, (void *)NT_PRSTATUS,
                       &(struct iovec){&regs, sizeof regs});
}

#define SYSTEM_CALL_SET 0x404 /* NT_ARM_SYSTEM_CALL, which not every C library names */
enum { ARM_PC = 15, ARM_STATUS = 16, ARM_COPY = 17, ARM_THUMB = 0x20 };

/* The kernel gives a 32-bit process's registers in that process's own layout. */
struct registers {
    union {
        struct user_regs_struct wide;
        uint32_t narrow[18];
    };
    struct iovec set;
};

static int load_registers(const struct call *call, struct registers *regs)
{
    regs->set = (struct iovec){&regs->wide, sizeof regs->wide};
    return (int)ptrace(PTRACE_GETREGSET, call->pid, (void *)NT_PRSTATUS, &regs->set);
}

static int store_registers(const struct call *call, struct registers *regs)
{
    return (int)ptrace(PTRACE_SETREGSET, call->pid, (void *)NT_PRSTATUS, &regs->set);
}

bool arch_splits_argument(pid_t pid, uint32_t set, const struct iovec *bytes)
{
    struct registers old, new;
    if (set != NT_PRSTATUS)
        return false;
    if (load_registers(&(struct call){.pid = pid}, &old) < 0)
        return true;
    new = old;
    memcpy(&new.wide, bytes->iov_base, bytes->iov_len < sizeof new.wide ? bytes->iov_len : sizeof new.wide);
    if (old.set.iov_len == sizeof old.wide)
        return new.wide.regs[0] != old.wide.regs[0];
    return new.narrow[0] != new.narrow[ARM_COPY];
}

int arch_set_argument(const struct call *call, unsigned index, uint64_t value)
{
    struct registers regs;
    if (load_registers(call, &regs) < 0)
        return -1;
    if (call->abi == ABI_ARM)
        regs.narrow[index] = (uint32_t)value;
    else
        regs.wide.regs[index] = value;
    return store_registers(call, &regs);
}

int arch_set_number(const struct call *call, int number)
{
    return (int)ptrace(PTRACE_SETREGSET, call->pid, (void *)SYSTEM_CALL_SET,
                       &(struct iovec){&number, sizeof number});
}

int arch_set_result(const struct call *call, int64_t result)
{
    return arch_set_argument(call, 0, (uint64_t)result);
}

/* The kernel skips a call whose number is -1, and returns the first argument's register. */
int arch_skip_call(const struct call *call, int64_t result)
{
    if (arch_set_number(call, -1) < 0)
        return -1;
    return arch_set_result(call, result);
}

int arch_repeat_call(const struct call *call)
{
    struct registers regs;
    if (arch_skip_call(call, (int64_t)call->arguments[0]) < 0 || load_registers(call, &regs) < 0)
        return -1;
    if (call->abi == ABI_ARM)
        regs.narrow[ARM_PC] -= regs.narrow[ARM_STATUS] & ARM_THUMB ? 2 : 4;
    else
        regs.wide.pc -= 4;
    return store_registers(call, &regs);
}
#endif
