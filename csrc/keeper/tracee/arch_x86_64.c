/* The registers and system call numbers of x86-64, and of i386 and x32 programs on it. */
#include "call.h"

#ifdef __x86_64__
#include <linux/audit.h>
#include <stddef.h>
#include <sys/ptrace.h>
#include <sys/user.h>

#define CODE_SEGMENT_32 0x23

const struct abi arch_abis[] = {
    /* x32 shares this architecture: it sets bit 30, and has numbers of its own from 512 up. */
    {AUDIT_ARCH_X86_64, ~0x40000000u, {59, 322, 520, 545}, {101, 521}, 56, 317, ABI_X86_64},
    {AUDIT_ARCH_I386, ~0u, {11, 358, 11, 358}, {26, 26}, 120, 354, ABI_I386},
};
const size_t arch_abi_count = sizeof arch_abis / sizeof *arch_abis;

int arch_stack(pid_t pid, uintptr_t *pointer, size_t *word_size)
{
    struct user_regs_struct regs;
    if (ptrace(PTRACE_GETREGS, pid, NULL, &regs) < 0)
        return -1;
    *pointer = regs.rsp;
    *word_size = regs.cs == CODE_SEGMENT_32 ? 4 : 8;
    return 0;
}

int arch_plant_execve(pid_t pid, uintptr_t path, uintptr_t argv, uintptr_t envp)
{
    struct user_regs_struct regs;
    if (ptrace(PTRACE_GETREGS, pid, NULL, &regs) < 0)
        return -1;
    /* The exec that is returning will zero rax, so the code has to load the call's number. */
    uintptr_t code;
    if (regs.cs == CODE_SEGMENT_32) {
        code = 0x0b0f80cd0bb0; /* mov $11, %al; int $0x80; ud2 */
        regs.rbx = path, regs.rcx = argv, regs.rdx = envp;
    } else {
        code = 0x0b0f050f3bb0; /* mov $59, %al; syscall; ud2 */
        regs.rdi = path, regs.rsi = argv, regs.rdx = envp;
    }
    if (ptrace(PTRACE_POKETEXT, pid, (void *)regs.rip, (void *)code) < 0)
        return -1;
    return (int)ptrace(PTRACE_SETREGS, pid, NULL, &regs);
}

#define REGISTER(name) offsetof(struct user_regs_struct, name)
#define CALL_INSTRUCTION_SIZE 2 /* the kernel goes back as far to restart a call */

int arch_set_argument(const struct call *call, unsigned index, uint64_t value)
{
    static const size_t registers[][CALL_ARGUMENTS] = {
        [ABI_X86_64] = {REGISTER(rdi), REGISTER(rsi), REGISTER(rdx), REGISTER(r10), REGISTER(r8),
                        REGISTER(r9)},
        [ABI_I386] = {REGISTER(rbx), REGISTER(rcx), REGISTER(rdx), REGISTER(rsi), REGISTER(rdi),
                      REGISTER(rbp)},
    };
    return (int)ptrace(PTRACE_POKEUSER, call->pid, (void *)registers[call->abi][index],
                       (void *)value);
}

int arch_set_number(const struct call *call, int number)
{
    return (int)ptrace(PTRACE_POKEUSER, call->pid, (void *)REGISTER(orig_rax), (void *)(long)number);
}

int arch_set_result(const struct call *call, int64_t result)
{
    return (int)ptrace(PTRACE_POKEUSER, call->pid, (void *)REGISTER(rax), (void *)result);
}

/* The kernel skips a call whose number is -1, and leaves rax as it is. */
int arch_skip_call(const struct call *call, int64_t result)
{
    return arch_set_number(call, -1) < 0 ? -1 : arch_set_result(call, result);
}

int arch_repeat_call(const struct call *call)
{
    struct user_regs_struct regs;
    if (ptrace(PTRACE_GETREGS, call->pid, NULL, &regs) < 0)
        return -1;
    regs.rax = regs.orig_rax;
    regs.orig_rax = -1ULL;
    regs.rip -= CALL_INSTRUCTION_SIZE;
    return (int)ptrace(PTRACE_SETREGS, call->pid, NULL, &regs);
}

bool arch_was_interrupted(pid_t pid, struct syscall_info *info)
{
    struct user_regs_struct regs;
    if (ptrace(PTRACE_GETREGS, pid, NULL, &regs) < 0 || (int)regs.rax != -RESTART ||
        ptrace(GET_SYSCALL_INFO, pid, (void *)sizeof *info, info) < 0)
        return false;
    bool is_narrow = info->audit_arch == AUDIT_ARCH_I386;
    info->number = regs.orig_rax;
    info->arguments[1] = is_narrow ? regs.rcx : regs.rsi; /* An open has its flags in these. */
    info->arguments[2] = regs.rdx;
    return true;
}

void arch_restart_always(pid_t pid)
{
    ptrace(PTRACE_POKEUSER, pid, (void *)REGISTER(rax), (void *)(long)-RESTART_ALWAYS);
}
#endif
