/* A job's own pty. It is opened here, so that it belongs to the /dev/pts that the job sees. */
#include "keeper.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

static int slave = -1;

int terminal_open(int ends[2])
{
    int flags = O_RDWR | O_NOCTTY | O_CLOEXEC;
    if ((ends[0] = posix_openpt(flags)) < 0 || unlockpt(ends[0]) < 0 ||
        (slave = ioctl(ends[0], TIOCGPTPEER, flags)) < 0)
        return -1;
    ends[1] = slave;
    return ioctl(slave, TIOCSCTTY, 0);
}

/* SIGTTOU is blocked, so this works from the background. */
void terminal_give(pid_t group)
{
    if (slave >= 0 && group > 0)
        tcsetpgrp(slave, group);
}
