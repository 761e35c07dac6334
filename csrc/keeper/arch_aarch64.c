/* Written from the kernel's and Arm's manuals. The tests have not been run on this architecture. */
#include "trace.h"

#ifdef __aarch64__
#include <elf.h>
#include <linux/audit.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

const struct abi arch_abis[] = {
    {AUDIT_ARCH_AARCH64, ~0u, {221, 281, 221, 281}, {117, 117}, 220, 277},
    {AUDIT_ARCH_ARM, ~0u, {11, 387, 11, 387}, {26, 26}, 120, 383},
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
#endif
