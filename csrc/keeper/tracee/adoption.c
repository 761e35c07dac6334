/* A session leader that opens a terminal gets it as its controlling terminal. When the keeper has
 * opened it instead, the thread is made to claim it with an ioctl, before its open returns. */
#include "call.h"

#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>

#define I386_IOCTL 54
#define GET_MASK 0x420a /* PTRACE_GETSIGMASK, which not every C library names */
#define SET_MASK 0x420b

struct adoption {
    struct call open;
    int fd;
    bool has_begun;
    uint64_t mask;
};

void adoption_begin(const struct call *call, int fd)
{
    struct tracee *tracee = tracee_find(call->pid);
    tracee->adoption = job_allocate(tracee->adoption, sizeof *tracee->adoption);
    *tracee->adoption = (struct adoption){.open = *call, .fd = fd};
    ptrace(PTRACE_INTERRUPT, call->pid, NULL, NULL);
}

void adoption_step(struct tracee *tracee, bool is_at_call)
{
    struct adoption *adoption = tracee->adoption;
    struct call *call = &adoption->open;
    struct syscall_info info;
    uint64_t all = UINT64_MAX, claim[] = {(uint64_t)adoption->fd, TIOCSCTTY, 0};
    if (!adoption->has_begun) { /* No signal handler may run until the registers are put back. */
        adoption->has_begun = true;
        ptrace(GET_MASK, call->pid, (void *)sizeof all, &adoption->mask);
        ptrace(SET_MASK, call->pid, (void *)sizeof all, &all);
        for (unsigned i = 0; i < 3; i++)
            arch_set_argument(call, i, claim[i]);
        arch_set_number(call, call->abi == ABI_I386 ? I386_IOCTL : SYS_ioctl);
        arch_repeat_call(call);
    } else if (is_at_call && call_stopped_at(call->pid, &info) && (uint8_t)info.operation == AFTER_CALL) {
        for (unsigned i = 0; i < 3; i++)
            arch_set_argument(call, i, call->arguments[i]);
        arch_skip_call(call, adoption->fd);
        ptrace(SET_MASK, call->pid, (void *)sizeof all, &adoption->mask);
        free(adoption);
        tracee->adoption = NULL;
    }
}
