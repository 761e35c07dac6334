/* Reading and writing the memory of a stopped thread. Some containers refuse process_vm_readv and
 * allow ptrace, which goes a word at a time. Words are aligned, and so never reach into a page that
 * the caller did not name. */
#include "tracee.h"

#include <errno.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/uio.h>

#define WORD sizeof(long)
#define STRIDE 256 /* it divides every page size, and most paths are shorter */

static bool peek(pid_t pid, uint64_t address, long *word)
{
    errno = 0;
    *word = ptrace(PTRACE_PEEKDATA, pid, (void *)(uintptr_t)(address - address % WORD), NULL);
    return errno == 0;
}

/* How many of the `left` bytes from `address` lie in its aligned block of `unit` bytes. */
static size_t piece(uint64_t address, size_t left, size_t unit)
{
    size_t rest = unit - address % unit;
    return left < rest ? left : rest;
}

bool memory_read(pid_t pid, uint64_t address, void *into, size_t size)
{
    struct iovec own = {into, size}, theirs = {(void *)(uintptr_t)address, size};
    if (process_vm_readv(pid, &own, 1, &theirs, 1, 0) == (ssize_t)size)
        return true;
    for (size_t done = 0, step; done < size; done += step, address += step) {
        long word;
        if (!peek(pid, address, &word))
            return false;
        step = piece(address, size - done, WORD);
        memcpy((char *)into + done, (char *)&word + address % WORD, step);
    }
    return true;
}

bool memory_read_string(pid_t pid, uint64_t address, char *into, size_t room)
{
    for (size_t done = 0, step; done < room; done += step, address += step) {
        step = piece(address, room - done, STRIDE);
        if (!memory_read(pid, address, into + done, step))
            return false;
        if (memchr(into + done, '\0', step) != NULL)
            return true;
    }
    return false;
}

bool memory_write(pid_t pid, uint64_t address, const void *from, size_t size)
{
    for (size_t done = 0, step; done < size; done += step, address += step) {
        long word = 0;
        step = piece(address, size - done, WORD);
        if (step < WORD && !peek(pid, address, &word))
            return false;
        memcpy((char *)&word + address % WORD, (const char *)from + done, step);
        void *aligned = (void *)(uintptr_t)(address - address % WORD);
        if (ptrace(PTRACE_POKEDATA, pid, aligned, (void *)word) < 0)
            return false;
    }
    return true;
}
