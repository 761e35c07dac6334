/* Starting one command, with exactly the descriptors and attributes that the broker gave. */
#include "keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { STRING_FILE, STRING_DIRECTORY, STRING_ARGV };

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

/* Move whatever still needs the number `fd` out of its way. */
static int vacate(int fd, int *sources, size_t count, int *report)
{
    for (size_t i = 0; i <= count; i++) {
        int *holder = i < count ? &sources[i] : report;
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
static int place_descriptors(int *sources, const int64_t *targets, size_t count, int *report)
{
    for (size_t i = 0; i < count; i++)
        if (vacate((int)targets[i], sources + i, count - i, report) < 0 ||
            dup2(sources[i], (int)targets[i]) < 0)
            return -1;
    return 0;
}

/* Returns only on failure. */
static enum step become(struct frame *spawn, int *report)
{
    size_t count = target_count(spawn), argc = (size_t)spawn->numbers[SPAWN_ARGC];
    const char *file = spawn->strings[STRING_FILE];
    if (spawn->numbers[SPAWN_FLAGS] & SPAWN_PINNED ? fchdir(spawn->fds[count]) < 0
                                                   : chdir(spawn->strings[STRING_DIRECTORY]) < 0)
        return STEP_DIRECTORY;
    if (setpgid(0, 0) < 0 ||
        place_descriptors(spawn->fds, spawn->numbers + SPAWN_TARGETS, count, report) < 0 ||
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

int spawn_start(struct frame *spawn, struct child *child)
{
    int report[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, report) < 0)
        return -1;
    if ((child->pid = fork()) < 0)
        return -1;
    if (child->pid == 0) {
        int failure[2];
        failure[0] = (int)become(spawn, &report[1]);
        failure[1] = errno;
        send(report[1], failure, sizeof failure, MSG_NOSIGNAL);
        _exit(127);
    }
    setpgid(child->pid, child->pid); /* on both sides, so that an early signal finds the group */
    close(report[1]);
    child->report = report[0];
    for (size_t i = 0; i < spawn->fd_count; i++)
        close(spawn->fds[i]);
    return 0;
}
