/* Messages and descriptors, for the wrapper and for the drop-in shell's client. */
#include "standin.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>

void say(const char *part, ...)
{
    struct iovec parts[8];
    int count = 0;
    va_list rest;
    va_start(rest, part);
    for (; part != NULL && count < 7; part = va_arg(rest, const char *))
        parts[count++] = (struct iovec){(void *)part, strlen(part)};
    va_end(rest);
    parts[count++] = (struct iovec){"\n", 1};
    while (writev(STDERR_FILENO, parts, count) < 0 && errno == EINTR)
        continue;
}

int own(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd < 0 || fcntl(fd, F_SETFD, FD_CLOEXEC) < 0 ? -1 : fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(fd);
    return moved;
}

/* Linux passes no descriptor while the user has more in flight than the sender's `ulimit -n`. */
int wait_for_room(void)
{
    static int pauses;
    if (errno != ETOOMANYREFS || ++pauses > 2000)
        return 0;
    poll(NULL, 0, 5);
    return 1;
}
