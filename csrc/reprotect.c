/* execbroker-reprotect: mount protected paths in a running sandbox.
 *
 *   execbroker-reprotect [read|hide|pin PATH]... < /proc/PID/ns/mnt
 *
 * "read" makes a path read-only, "hide" covers it with an empty one, and "pin" keeps a folder from
 * being renamed. The broker uses this before the first command, and again when a mount is lost:
 * Linux drops a mount when its file is replaced from another mount namespace. This runs outside
 * the sandbox and needs no privilege: the user who made a user namespace has all rights in it.
 * It only ever takes access away. A path that is missing, or is a mount point, is passed over.
 * Any failure ends with status 125.
 */
#include "kernel.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Noreturn void fail(const char *what)
{
    fprintf(stderr, "%s: %s\n", what, errno == ELOOP ? "it is now a link" : strerror(errno));
    exit(125);
}

static _Noreturn void usage(void)
{
    fputs("usage: execbroker-reprotect [read|hide|pin PATH]... < /proc/PID/ns/mnt\n", stderr);
    exit(125);
}

static int is_mount_point(int fd)
{
    uint64_t status[32]; /* struct statx, whose second word is the attributes */
    return syscall(SYS_statx, fd, "", AT_EMPTY_PATH, 0, status) == 0 && (status[1] & MOUNT_ROOT);
}

static int copy_of(int fd)
{
    return (int)syscall(OPEN_TREE, fd, "", TREE_CLONE | RECURSIVE | AT_EMPTY_PATH);
}

/* A settings file that is shown without its secrets has a spare copy, which bwrap.py mounts. */
static int blank_file(const char *path)
{
    char spare[PATH_MAX + 32];
    snprintf(spare, sizeof spare, "/run/.execbroker%s", path);
    int found = open_real(spare, O_PATH);
    return found >= 0 ? found : open_real("/dev/null", O_PATH);
}

static int empty_like(int target, const char *path)
{
    struct stat status;
    if (fstat(target, &status) < 0)
        return -1;
    int folder = S_ISDIR(status.st_mode), made = -1;
    int source = folder ? (int)syscall(FSOPEN, "tmpfs", 0) : blank_file(path);
    if (source < 0)
        fail("cannot make an empty mount");
    if (!folder)
        made = copy_of(source);
    else if (syscall(FSCONFIG, source, CREATE, NULL, NULL, 0) == 0)
        made = (int)syscall(FSMOUNT, source, 0, 0);
    close(source);
    return made;
}

static int cover(const char *how, int target, const char *path)
{
    uint64_t attributes[4] = {READ_ONLY};
    int tree = strcmp(how, "hide") ? copy_of(target) : empty_like(target, path);
    if (tree < 0)
        return -1;
    if (strcmp(how, "pin") && syscall(MOUNT_SETATTR, tree, "", AT_EMPTY_PATH | RECURSIVE,
                                      attributes, sizeof attributes) < 0)
        return -1;
    if (syscall(MOVE_MOUNT, tree, "", target, "", FROM_FD | TO_FD) < 0)
        return -1;
    return close(tree);
}

int main(int argc, char **argv)
{
    if (argc < 3 || argc % 2 == 0)
        usage();
    for (int at = 1; at < argc; at += 2)
        if (strcmp(argv[at], "read") && strcmp(argv[at], "hide") && strcmp(argv[at], "pin"))
            usage();
    /* The owner, not the sandbox's own user namespace, which is nested in it and has no rights.
     * EINVAL means that it is ours already, as under a rootful container engine. */
    int owner = ioctl(STDIN_FILENO, GET_USERNS);
    if (owner < 0 || (setns(owner, CLONE_NEWUSER) < 0 && errno != EINVAL) ||
        setns(STDIN_FILENO, CLONE_NEWNS) < 0)
        fail("cannot join the sandbox");
    for (int at = 1; at < argc; at += 2) {
        int target = open_real(argv[at + 1], O_PATH);
        int done =
            target >= 0 && (is_mount_point(target) || cover(argv[at], target, argv[at + 1]) == 0);
        if (!done && errno != ENOENT) /* replaced yet again: the caller looks once more */
            fail(argv[at + 1]);
        if (target >= 0)
            close(target);
    }
    return 0;
}
