/* Calling the keeper, and what the C library does not offer for signals. */
#include "standin.h"

#include <errno.h>
#include <stddef.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

/* The keeper answers a call with one byte, and the line attached to it. */
static int receive_line(int call)
{
    int line;
    union {
        struct cmsghdr aligned;
        char room[CMSG_SPACE(sizeof line)];
    } control;
    struct iovec byte = {&(char){0}, 1};
    struct msghdr message = {.msg_iov = &byte, .msg_iovlen = 1, .msg_control = &control};
    message.msg_controllen = sizeof control;
    while (recvmsg(call, &message, 0) < 0)
        if (errno != EINTR)
            return -1;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header == NULL || header->cmsg_type != SCM_RIGHTS ||
        header->cmsg_len != CMSG_LEN(sizeof line)) {
        errno = message.msg_flags & MSG_CTRUNC ? EMFILE : ECONNREFUSED;
        return -1;
    }
    memcpy(&line, CMSG_DATA(header), sizeof line);
    close(call);
    return own(line);
}

int call_keeper(const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX}; /* a leading NUL makes it abstract */
    size_t size = strnlen(name, sizeof address.sun_path - 1);
    memcpy(address.sun_path + 1, name, size);
    size += offsetof(struct sockaddr_un, sun_path) + 1;
    int call = own(socket(AF_UNIX, SOCK_SEQPACKET, 0));
    while (call >= 0 && connect(call, (struct sockaddr *)&address, (socklen_t)size) < 0)
        if (errno != EINTR)
            return -1;
    return call < 0 ? -1 : receive_line(call);
}

void forbid_core(void)
{
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    prctl(PR_SET_DUMPABLE, 0, 0, 0, 0); /* a piped core_pattern ignores the limit */
}

/* musl refuses to touch signal 34, which is SIGRTMIN to every glibc program. */
void copy_action(int from, int to)
{
    uint64_t action[8]; /* the kernel's own layout, which varies by architecture */
    if (syscall(SYS_rt_sigaction, from, NULL, action, sizeof(uint64_t)) == 0)
        syscall(SYS_rt_sigaction, to, action, NULL, sizeof(uint64_t));
}
