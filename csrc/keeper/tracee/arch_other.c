/* Where the trace gate is not ported, the keeper still builds, and serves the shell gate. */
#include "call.h"

#if !defined __x86_64__ && !defined __aarch64__
const struct abi arch_abis[1];
const size_t arch_abi_count = 0;

int arch_stack(pid_t pid, uintptr_t *pointer, size_t *word_size)
{
    (void)pid, (void)pointer, (void)word_size;
    return -1;
}

int arch_plant_execve(pid_t pid, uintptr_t path, uintptr_t argv, uintptr_t envp)
{
    (void)pid, (void)path, (void)argv, (void)envp;
    return -1;
}

int arch_set_argument(const struct call *call, unsigned index, uint64_t value)
{
    (void)call, (void)index, (void)value;
    return -1;
}

int arch_set_number(const struct call *call, int number)
{
    (void)call, (void)number;
    return -1;
}

int arch_skip_call(const struct call *call, int64_t result)
{
    (void)call, (void)result;
    return -1;
}

int arch_set_result(const struct call *call, int64_t result)
{
    (void)call, (void)result;
    return -1;
}

int arch_repeat_call(const struct call *call)
{
    (void)call;
    return -1;
}
#endif
