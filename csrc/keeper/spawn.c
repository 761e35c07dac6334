/* Starting one command, with exactly the terminal, descriptors and attributes that the broker gave. */
#include "gate/gate.h"
#include "keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { STRING_FILE, STRING_DIRECTORY, STRING_ARGV };

static int slave = -1; /* of the job's own pty */

/* The pty is opened here, so that it belongs to the /dev/pts that the job sees. */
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

static size_t target_count(const struct frame *spawn)
{
    return spawn->number_count - SPAWN_TARGETS;
}

bool spawn_is_valid(const struct frame *spawn)
{
    if (spawn->kind != FRAME_SPAWN || spawn->number_count < SPAWN_TARGETS)
        return false;
    for (size_t i = SPAWN_TARGETS; i < spawn->number_count; i++)
        if (spawn->numbers[i] < 0 || spawn->numbers[i] > INT_MAX)
            return false;
    int64_t argc = spawn->numbers[SPAWN_ARGC];
    return argc > 0 && argc <= (int64_t)spawn->string_count - STRING_ARGV &&
           spawn->fd_count == target_count(spawn) + !!(spawn->numbers[SPAWN_FLAGS] & SPAWN_PINNED);
}

/* Move any descriptor that is still needed away from the number `fd`. */
static int vacate(int fd, int *sources, size_t count, int *outcome)
{
    for (size_t i = 0; i <= count; i++) {
        int *holder = i < count ? &sources[i] : outcome;
        if (*holder != fd)
            continue;
        int moved = fcntl(fd, F_DUPFD_CLOEXEC, 0);
        if (moved < 0)
            return -1;
        *holder = moved;
    }
    return 0;
}

/* All of the keeper's descriptors are close-on-exec, so only the targets outlive the exec. */
static int place_descriptors(int *sources, const int64_t *targets, size_t count, int *outcome)
{
    for (size_t i = 0; i < count; i++)
        if (vacate((int)targets[i], sources + i, count - i, outcome) < 0 ||
            dup2(sources[i], (int)targets[i]) < 0)
            return -1;
    return 0;
}

/* Install the filter, and send its listener. An older kernel gives none, and nor does a container
 * that has one of its own. The frame then has no descriptor, and the job goes on with stops. */
static int send_listener(int outcome)
{
    int fd = filter_install();
    if (fd < 0)
        call_groups &= ~(unsigned)CALLS_MADE;
    struct frame frame = {.kind = FRAME_READY, .fds = &fd, .fd_count = fd >= 0};
    bool is_sent = frame_send(outcome, &frame) == FRAME_OK;
    return (fd < 0 || close(fd) == 0) && is_sent ? 0 : -1;
}

static int receive_listener(int outcome)
{
    struct frame frame;
    if (frame_receive(outcome, &frame) != FRAME_OK)
        return -1;
    if (frame.fd_count == 1)
        listener_take(frame.fds[0]);
    else
        call_groups &= ~(unsigned)CALLS_MADE;
    frame_free(&frame);
    return 0;
}

/* The child's side of PTRACE_SEIZE. Only a dumpable process can be seized, and other processes can
 * then take its descriptors. So the child must hold none of the keeper's by now. */
static int submit(int outcome)
{
    char byte = 0;
    if (call_groups & CALLS_MADE && send_listener(outcome) < 0)
        return -1;
    if (prctl(PR_SET_DUMPABLE, 1, 0, 0, 0) < 0 || write(outcome, &byte, 1) != 1)
        return -1;
    /* The filter is slow to install, so that is done while the parent seizes this process. */
    int installed = call_groups & CALLS_MADE ? 0 : filter_install(), error = errno;
    if (read(outcome, &byte, 1) != 1)
        return -1;
    errno = error;
    return installed;
}

static int seize(const struct child *child)
{
    char byte;
    if (call_groups & CALLS_MADE && receive_listener(child->outcome) < 0)
        return -1;
    if (read(child->outcome, &byte, 1) != 1 || trace_seize(child->pid) < 0)
        return -1;
    return write(child->outcome, &byte, 1) == 1 ? 0 : -1;
}

/* A descriptor from another mount namespace would bring that namespace's mounts along. So in a
 * sandbox the directory is found by its path, and then checked. */
static int enter_directory(const struct frame *spawn)
{
    const int64_t *numbers = spawn->numbers;
    struct stat found;
    if (numbers[SPAWN_FLAGS] & SPAWN_PINNED)
        return fchdir(spawn->fds[target_count(spawn)]);
    if (chdir(spawn->strings[STRING_DIRECTORY]) < 0 || stat(".", &found) < 0)
        return -1;
    if ((numbers[SPAWN_DEVICE] == 0 && numbers[SPAWN_INODE] == 0) ||
        (numbers[SPAWN_DEVICE] == (int64_t)found.st_dev &&
         numbers[SPAWN_INODE] == (int64_t)found.st_ino))
        return 0;
    errno = ENOENT;
    return -1;
}

/* Set this process up and exec the command. Returns the step that failed. */
static enum step become(struct frame *spawn, bool foreground, int *outcome)
{
    /* The cgroups' descriptors must be closed before `submit`, but the keeper waits for that. */
    int refused = usage_join_cgroups();
    if (spawn->numbers[SPAWN_FLAGS] & SPAWN_TRACED && submit(*outcome) < 0)
        return STEP_TRACE;
    if ((errno = refused) != 0 || setpgid(0, 0) < 0)
        return STEP_SETUP;
    if (foreground)
        terminal_give(getpid());

    size_t count = target_count(spawn), argc = (size_t)spawn->numbers[SPAWN_ARGC];
    const char *file = spawn->strings[STRING_FILE];
    if (enter_directory(spawn) < 0)
        return STEP_DIRECTORY;
    if (place_descriptors(spawn->fds, spawn->numbers + SPAWN_TARGETS, count, outcome) < 0 ||
        attributes_apply(spawn->numbers + SPAWN_ATTRIBUTES) < 0)
        return STEP_SETUP;

    /* Shift argv down a slot to make room for its NULL. */
    char **argv = spawn->strings + STRING_ARGV - 1;
    memmove(argv, argv + 1, argc * sizeof *argv);
    argv[argc] = NULL;
    environ = argv + argc + 1;
    if (strchr(file, '/') != NULL)
        execve(file, argv, environ);
    else
        execvp(file, argv);
    return STEP_EXEC;
}

/* Like fork, and each side gets its end of the `outcome` socket. */
static pid_t fork_child(struct child *child)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0 || (child->pid = fork()) < 0)
        return -1;
    child->outcome = ends[child->pid == 0];
    close(ends[child->pid != 0]);
    return child->pid;
}

int spawn_start(struct frame *spawn, bool foreground, struct child *child)
{
    if (fork_child(child) < 0)
        return -1;
    if (child->pid == 0) {
        int failure[2];
        close(job_line);
        failure[0] = (int)become(spawn, foreground, &child->outcome);
        failure[1] = errno;
        send(child->outcome, failure, sizeof failure, MSG_NOSIGNAL);
        _exit(127);
    }
    setpgid(child->pid, child->pid); /* on both sides, so that an early signal finds the group */
    usage_close_cgroups();
    for (size_t i = 0; i < spawn->fd_count; i++)
        close(spawn->fds[i]);
    return spawn->numbers[SPAWN_FLAGS] & SPAWN_TRACED ? seize(child) : 0;
}

int spawn_probe(void)
{
    struct child child;
    int status;
    if (fork_child(&child) < 0)
        return errno;
    if (child.pid == 0)
        _exit(submit(child.outcome) < 0 ? errno : 0);
    if (seize(&child) < 0 || waitpid(child.pid, &status, __WALL) < 0)
        return errno;
    return WIFEXITED(status) ? WEXITSTATUS(status) : EPERM;
}
