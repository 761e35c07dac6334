/* Turning a process that has just exec'd into execve-wrapper, before it runs an instruction.
 *
 * The caller may have closed every descriptor and cleared its environment. So the wrapper's argv[0]
 * names an abstract socket of this keeper's, and the keeper knows the caller by its pid. The keeper
 * makes the wrapper's line only then, so a sandbox may forbid new stream sockets, and a burst of
 * verdicts costs the broker no burst of descriptors. */
#include "gate.h"

#include <errno.h>
#include <limits.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int divert_listener = -1;
char divert_wrapper[PATH_MAX];
static char first_argument[64];

static int prepare(void)
{
    static const char name[] = "execve-wrapper";
    if (readlink("/proc/self/exe", divert_wrapper, sizeof divert_wrapper - sizeof name) <= 0)
        return -1;
    strcpy(strrchr(divert_wrapper, '/') + 1, name);

    /* Bound with no name, a socket gets a free abstract one: five hexadecimal digits. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    /* Few servers use SOCK_SEQPACKET, so a sandbox's filter can allow it and refuse the others. */
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd < 0)
        return -1;
    if (bind(fd, (struct sockaddr *)&address, sizeof address.sun_family) < 0 ||
        getsockname(fd, (struct sockaddr *)&address, &(socklen_t){sizeof address}) < 0 ||
        listen(fd, SOMAXCONN) < 0) {
        close(fd);
        return -1;
    }
    snprintf(first_argument, sizeof first_argument, "ESCALATE_KEEPER=%.16s", address.sun_path + 1);
    return divert_listener = fd;
}

/* Copy a string to just below *top, and move *top down to it. Its buffer has whole words. */
static bool push_string(pid_t pid, uintptr_t *top, const char *text)
{
    size_t size = (strlen(text) + sizeof(long)) / sizeof(long) * sizeof(long);
    *top -= size;
    return memory_write(pid, *top, text, size);
}

/* A new stack holds argc, argv and envp in a row. A pointer in place of argc makes the wrapper's
 * argv, so nothing is copied, and `ps` still shows the command. */
int divert(pid_t pid)
{
    uintptr_t stack, argc = 0;
    size_t word_size;
    if ((divert_listener < 0 && prepare() < 0) || arch_stack(pid, &stack, &word_size) < 0)
        return -1;
    errno = 0;
    long word = ptrace(PTRACE_PEEKDATA, pid, (void *)stack, NULL);
    uintptr_t top = stack;
    if (errno != 0 || !push_string(pid, &top, first_argument))
        return -1;
    memcpy(&argc, &word, word_size);
    memcpy(&word, &top, word_size);
    if (ptrace(PTRACE_POKEDATA, pid, (void *)stack, (void *)word) < 0 ||
        !push_string(pid, &top, divert_wrapper))
        return -1;
    return arch_plant_execve(pid, top, stack, stack + (argc + 2) * word_size);
}
