/* The requests of ptrace that the keeper passes on unchanged. It makes no other for a debugger, since
 * the kernel would take an unknown request's arguments for addresses in the keeper. */
#include "debug.h"

#include <signal.h>
#include <sys/ptrace.h>
#include <sys/user.h>

#define WORD sizeof(long)
#define SIZE_IN_ADDRESS SIZE_MAX
/* Not every C library names these. */
enum { GET_THREAD_AREA = 25, GET_MASK = 0x420a, SET_MASK = 0x420b, GET_RSEQ = 0x420f };

static const struct {
    int request;
    struct transfer transfer;
} known[] = {
    {PTRACE_PEEKTEXT, {BYTES_OUT, WORD, false}},
    {PTRACE_PEEKDATA, {BYTES_OUT, WORD, false}},
    {PTRACE_PEEKUSER, {BYTES_OUT, WORD, false}},
    {PTRACE_POKETEXT, {NO_BYTES, 0, false}},
    {PTRACE_POKEDATA, {NO_BYTES, 0, false}},
    {PTRACE_POKEUSER, {NO_BYTES, 0, false}},
    {PTRACE_GETEVENTMSG, {BYTES_OUT, WORD, false}},
    {PTRACE_GETSIGINFO, {BYTES_OUT, sizeof(siginfo_t), false}},
    {PTRACE_SETSIGINFO, {BYTES_IN, sizeof(siginfo_t), false}},
    {PTRACE_GETREGSET, {BYTES_OUT, 0, true}},
    {PTRACE_SETREGSET, {BYTES_IN, 0, true}},
    {GET_MASK, {BYTES_OUT, sizeof(uint64_t), false}},
    {SET_MASK, {BYTES_IN, sizeof(uint64_t), false}},
    {GET_SYSCALL_INFO, {BYTES_OUT, SIZE_IN_ADDRESS, false}},
    {GET_RSEQ, {BYTES_OUT, SIZE_IN_ADDRESS, false}},
#ifdef __x86_64__
    {PTRACE_GETREGS, {BYTES_OUT, sizeof(struct user_regs_struct), false}},
    {PTRACE_SETREGS, {BYTES_IN, sizeof(struct user_regs_struct), false}},
    {PTRACE_GETFPREGS, {BYTES_OUT, sizeof(struct user_fpregs_struct), false}},
    {PTRACE_SETFPREGS, {BYTES_IN, sizeof(struct user_fpregs_struct), false}},
    {GET_THREAD_AREA, {BYTES_OUT, 16, false}},
#endif
};

bool transfer_of(int64_t request, uint64_t address, struct transfer *transfer)
{
    for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
        if (known[i].request != request)
            continue;
        *transfer = known[i].transfer;
        if (transfer->size == SIZE_IN_ADDRESS)
            transfer->size = address < MOST_BYTES ? address : MOST_BYTES;
        return true;
    }
    return false;
}
