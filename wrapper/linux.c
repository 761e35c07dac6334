/* All that the wrapper does beyond POSIX. */
#include "wrapper.h"

#include <errno.h>
#include <stddef.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>

#ifdef __linux__
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

const char descriptor_folder[] = "/proc/self/fd";
#else
const char descriptor_folder[] = "/dev/fd";
#endif

int call_keeper(const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX}; /* a leading NUL makes it abstract */
    size_t size = strnlen(name, sizeof address.sun_path - 1);
    memcpy(address.sun_path + 1, name, size);
    size += offsetof(struct sockaddr_un, sun_path) + 1;
    int line = own(socket(AF_UNIX, SOCK_STREAM, 0));
    while (line >= 0 && connect(line, (struct sockaddr *)&address, (socklen_t)size) < 0)
        if (errno != EINTR)
            return -1;
    return line;
}

void forbid_core(void)
{
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
#ifdef __linux__
    prctl(PR_SET_DUMPABLE, 0, 0, 0, 0); /* a piped core_pattern ignores the limit */
#endif
}

/* musl refuses to touch signal 34, which is SIGRTMIN to every glibc program. */
void copy_action(int from, int to)
{
#ifdef __linux__
    uint64_t action[8]; /* the kernel's own layout, which varies by architecture */
    if (syscall(SYS_rt_sigaction, from, NULL, action, sizeof(uint64_t)) == 0)
        syscall(SYS_rt_sigaction, to, action, NULL, sizeof(uint64_t));
#else
    (void)from, (void)to;
#endif
}
