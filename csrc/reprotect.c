/* execbroker-reprotect: mount protected paths in a running sandbox.
 *
 *   execbroker-reprotect STEP... < /proc/PID/ns/mnt
 *
 *   read PATH          make it read-only
 *   link PATH          the same for a symbolic link itself, which then cannot be replaced
 *   hide PATH          cover it with something that nobody may open
 *   pin PATH           keep a folder from being renamed
 *   freeze PATH        keep what the machine mounts later from appearing in that mount
 *   show SOURCE PATH   mount the machine's SOURCE there, read-only
 *   share SOURCE PATH  the same, but writable
 *   lend FD PATH       send a writable view of that mount to the socket FD
 *   count FD NUMBER    give out pids above NUMBER in the pid namespace FD, if the kernel lets us.
 *                      The first such step that works counts.
 *
 * These open a folder, as sandbox/backends/graft.py explains:
 *
 *   draft FD PATH      as the first step: take the others in a copy of the sandbox's mounts, and
 *                      then send what is at PATH to the socket FD. No mount point is passed over.
 *   keep PATH          mount there what the sandbox had there before the first step
 *   attach FD PATH     mount a draft there
 *   move PATH          move there the mount that was there before the first step
 *   unlock PATH        make that one mount writable, unless the machine has it read-only
 *
 * The broker uses this before the first command, and again when a mount is lost: Linux drops a
 * mount when its file is replaced from another mount namespace. This runs outside the sandbox and
 * needs no privilege: the user who made a user namespace has all rights in it. A path that is
 * missing, or is a mount point, is passed over.
 * Any failure ends with status 125.
 */
#include "frame.h"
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
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static _Noreturn void fail(const char *what)
{
    fprintf(stderr, "%s: %s\n", what, errno == ELOOP ? "it is now a link" : strerror(errno));
    exit(125);
}

static _Noreturn void usage(void)
{
    fputs("usage: execbroker-reprotect STEP... < /proc/PID/ns/mnt\n", stderr);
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

/* A settings file that is shown without its secrets has a spare copy, which bwrap.py makes. A
 * container has no spares, and there a device serves, as its mount allows none. */
static int blank_file(const char *path)
{
    char spare[PATH_MAX + 32];
    snprintf(spare, sizeof spare, "/run/.execbroker/texts%s", path);
    int found = open_real(spare, O_PATH);
    if (found < 0)
        found = open_real("/run/.execbroker/closed", O_PATH);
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
    else if (syscall(FSCONFIG, source, SET_STRING, "mode", "0", 0) == 0 &&
             syscall(FSCONFIG, source, CREATE, NULL, NULL, 0) == 0)
        made = (int)syscall(FSMOUNT, source, 0, 0);
    close(source);
    return made;
}

static int restrict_to(int tree, uint64_t set, uint64_t clear)
{
    uint64_t attributes[4] = {set, clear, MS_PRIVATE};
    return (int)syscall(MOUNT_SETATTR, tree, "", AT_EMPTY_PATH | RECURSIVE, attributes,
                        sizeof attributes);
}

/* Those from SHOW on take two words. */
enum kind {
    READ, LINK, HIDE, PIN, FREEZE, KEEP, MOVE, UNLOCK,
    SHOW, SHARE, LEND, COUNT, DRAFT, ATTACH, KINDS
};

struct step {
    enum kind kind;
    const char *source, *path;
    int tree;
};

static int cover(const struct step *step, int target)
{
    int tree = step->kind == HIDE  ? empty_like(target, step->path)
               : step->kind <= PIN ? copy_of(target)
                                   : step->tree;
    uint64_t limits = NO_SETUID | NO_DEVICES | (step->kind == SHARE ? 0 : READ_ONLY);
    int as_it_is = step->kind == PIN || step->kind == KEEP || step->kind == ATTACH;
    if (tree < 0 || (!as_it_is && restrict_to(tree, limits, 0) < 0) ||
        syscall(MOVE_MOUNT, tree, "", target, "", FROM_FD | TO_FD) < 0)
        return -1;
    return close(tree);
}

static int freeze(int target)
{
    uint64_t attributes[4] = {0, 0, MS_PRIVATE};
    return (int)syscall(MOUNT_SETATTR, target, "", AT_EMPTY_PATH, attributes, sizeof attributes);
}

static int unlock(int target)
{
    uint64_t attributes[4] = {0, READ_ONLY};
    return (int)syscall(MOUNT_SETATTR, target, "", AT_EMPTY_PATH, attributes, sizeof attributes);
}

static int send_tree(const struct step *step, int tree)
{
    return wire_send(atoi(step->source), (const unsigned char *)"", 1, &tree, 1);
}

static int lend(const struct step *step, int target)
{
    int view = (int)syscall(OPEN_TREE, target, "", TREE_CLONE | AT_EMPTY_PATH);
    if (view < 0 || restrict_to(view, 0, READ_ONLY) < 0)
        return -1;
    return send_tree(step, view);
}

static size_t read_steps(char **words, struct step *steps)
{
    static const char *const names[] = {"read", "link",  "hide",   "pin",   "freeze",
                                        "keep", "move",  "unlock", "show",  "share",
                                        "lend", "count", "draft",  "attach"};
    struct step *step = steps;
    for (; *words != NULL; step++) {
        while (step->kind < KINDS && strcmp(*words, names[step->kind]))
            step->kind++;
        if (step->kind == KINDS || *++words == NULL)
            usage();
        step->source = step->kind >= SHOW ? *words++ : NULL;
        if ((step->path = *words++) == NULL)
            usage();
    }
    return (size_t)(step - steps);
}

/* A mount can be copied only from a namespace that is ours. */
static void copy_sources(struct step *steps, size_t count)
{
    int has_own = 0;
    for (struct step *step = steps; step < steps + count; step++) {
        if (step->kind != SHOW && step->kind != SHARE)
            continue;
        if (!has_own++ && unshare(CLONE_NEWNS) < 0)
            fail("cannot make a namespace");
        int source = open_real(step->source, O_PATH);
        step->tree = source < 0 ? -1 : copy_of(source);
        if (step->tree < 0 && steps->kind == DRAFT)
            fail(step->source);
        close(source);
    }
}

/* Take hold of what the steps need of the sandbox, before any of them covers it. */
static void hold_present(struct step *steps, size_t count)
{
    for (struct step *step = steps; step < steps + count; step++) {
        if (step->kind == ATTACH)
            step->tree = atoi(step->source);
        if (step->kind != KEEP && step->kind != MOVE)
            continue;
        int present = open_real(step->path, O_PATH);
        step->tree = step->kind == MOVE || present < 0 ? present : copy_of(present);
        if (step->tree != present)
            close(present);
    }
}

static void take(const struct step *step, int target, int is_draft)
{
    int failed = 0;
    if (step->kind == LEND) {
        failed = target < 0 || !is_mount_point(target) || lend(step, target) < 0;
    } else if (step->kind == FREEZE) { /* one that is covered cannot be reached, nor seen */
        failed = target >= 0 && is_mount_point(target) && freeze(target) < 0;
    } else if (step->kind == UNLOCK) {
        failed = target >= 0 && is_mount_point(target) && unlock(target) < 0 && errno != EPERM;
    } else if (step->kind == MOVE) { /* The machine's own mounts give EINVAL. Their copy serves. */
        failed = target >= 0 && step->tree >= 0 &&
                 syscall(MOVE_MOUNT, step->tree, "", target, "", FROM_FD | TO_FD) < 0 &&
                 errno != EINVAL && errno != ENOENT;
    } else if (step->kind == ATTACH || (is_draft && step->kind > PIN)) {
        failed = target < 0 || cover(step, target) < 0;
    } else if (target < 0 || ((is_draft || !is_mount_point(target)) && cover(step, target) < 0)) {
        /* If it was replaced yet again, the caller looks once more. A path that cannot be
         * opened up merely stays closed. */
        failed = errno != ENOENT && step->kind <= PIN;
    }
    if (failed)
        fail(step->path);
}

/* The setting belongs to the writer's pid namespace, which only a child can enter. */
static void count_from(const struct step *steps, size_t count)
{
    const struct step *step = steps, *end = steps + count;
    while (step < end && step->kind != COUNT)
        step++;
    pid_t child = step < end && setns(atoi(step->source), CLONE_NEWPID) == 0 ? fork() : -1;
    if (child > 0)
        waitpid(child, NULL, 0);
    if (child != 0)
        return;
    int setting = open("/proc/sys/kernel/ns_last_pid", O_WRONLY);
    while (step < end && (step->kind != COUNT || write(setting, step->path, strlen(step->path)) < 0))
        step++;
    _exit(0);
}

int main(int argc, char **argv)
{
    struct step *steps = calloc((size_t)argc, sizeof *steps);
    if (argc < 3 || steps == NULL)
        usage();
    size_t count = read_steps(argv + 1, steps);
    /* The owner, not the sandbox's own user namespace, which is nested in it and has no rights.
     * EINVAL means that it is ours already, as under a rootful container engine. */
    int owner = ioctl(STDIN_FILENO, GET_USERNS);
    if (owner < 0 || (setns(owner, CLONE_NEWUSER) < 0 && errno != EINVAL))
        fail("cannot join the sandbox");
    count_from(steps, count);
    copy_sources(steps, count);
    if (setns(STDIN_FILENO, CLONE_NEWNS) < 0)
        fail("cannot join the sandbox");
    hold_present(steps, count);
    int is_draft = steps->kind == DRAFT;
    if (is_draft && unshare(CLONE_NEWNS) < 0)
        fail("cannot make a namespace");
    for (struct step *step = steps; step < steps + count; step++) {
        if (step->kind == COUNT || step->kind == DRAFT)
            continue;
        int target = open_real(step->path, O_PATH | (step->kind == LINK ? O_NOFOLLOW : 0));
        take(step, target, is_draft);
        if (target >= 0)
            close(target);
    }
    if (is_draft) {
        int top = open_real(steps->path, O_PATH), tree = top < 0 ? -1 : copy_of(top);
        if (tree < 0 || send_tree(steps, tree) < 0)
            fail(steps->path);
    }
    free(steps);
    return 0;
}
