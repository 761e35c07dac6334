/* execbroker-overlays: lay a workspace's caches over the user's own.
 *
 *   execbroker-overlays mount [CACHE FOLDER [NAME]... /]...
 *   execbroker-overlays enter FD [FOLDER]... -- PROGRAM [ARG]...
 *   execbroker-overlays refresh FD [FOLDER]...
 *
 * "mount" makes a user and a mount namespace. There it mounts an overlay at FOLDER/view, which
 * shows CACHE without the NAMEs and keeps changes in FOLDER/upper. It prints a line with a 1 or a 0
 * for each cache, to say whether that worked. It then waits for the end of its input, so that the
 * caller can open the namespace.
 *
 * "enter" runs PROGRAM with the caller's own mounts, plus each FOLDER/view from the namespace that
 * is open at FD. Two overlays must never share an upper folder, so all the sandboxes of a workspace
 * get the same one like this.
 *
 * "refresh" makes those overlays look at their CACHEs afresh. Any failure ends with status 125.
 */
#include "kernel.h"

#include <err.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FAILED 125
#define USAGE "usage: mount|enter|refresh ARG..."

static void put(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY | O_CLOEXEC);
    if (fd < 0 || write(fd, text, strlen(text)) < 0)
        err(FAILED, "%s", path);
    close(fd);
}

static void map_to_itself(const char *path, unsigned id)
{
    char line[32];
    snprintf(line, sizeof line, "%u %u 1", id, id);
    put(path, line);
}

/* A character device 0:0 in a higher folder of an overlay marks a name as deleted. */
static int mask(const char *name)
{
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "mask/%s", name) >= (int)sizeof path)
        return 0;
    for (char *slash = path; (slash = strchr(slash, '/')) != NULL; *slash++ = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    return mknod(path, S_IFCHR, 0) == 0;
}

/* No path goes into the options, where a comma or a colon would have a meaning. Without
 * "volatile", the last unmount would wait until the whole disk has been synced. */
static int overlay(const char *cache, const char *folder, char **names)
{
    char options[128];
    if (chdir(folder) < 0 || mount("tmpfs", "mask", "tmpfs", 0, "mode=700") < 0)
        return 0;
    for (; strcmp(*names, "/"); names++)
        if (!mask(*names))
            return 0;
    int lower = open(cache, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (lower < 0)
        return 0;
    snprintf(options, sizeof options,
             "lowerdir=mask:/proc/self/fd/%d,upperdir=upper,workdir=work,userxattr,volatile", lower);
    int done = mount("overlay", "view", "overlay", MS_NOSUID | MS_NODEV, options) == 0;
    close(lower);
    return done;
}

static int mount_all(char **words)
{
    unsigned user = geteuid(), group = getegid();
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS) < 0)
        err(FAILED, "cannot make a namespace");
    put("/proc/self/setgroups", "deny");
    map_to_itself("/proc/self/uid_map", user);
    map_to_itself("/proc/self/gid_map", group);
    for (char **end = words; *end != NULL; end++) {
        if (strcmp(*end, "/"))
            continue;
        if (end - words < 2)
            errx(FAILED, USAGE);
        putchar(overlay(words[0], words[1], words + 2) ? '1' : '0');
        words = end + 1;
    }
    if (puts("") < 0 || fflush(stdout) < 0)
        err(FAILED, "cannot report");
    while (getchar() != EOF) {
    }
    return 0;
}

static int enter(int shared, char **folders)
{
    char **program = folders;
    while (*program != NULL && strcmp(*program, "--"))
        program++;
    if (program[0] == NULL || program[1] == NULL)
        errx(FAILED, USAGE);
    int owner = ioctl(shared, GET_USERNS);
    if (owner < 0 || setns(owner, CLONE_NEWUSER) < 0 || unshare(CLONE_NEWNS) < 0)
        err(FAILED, "cannot join the workspace's caches");
    int own = open("/proc/self/ns/mnt", O_RDONLY | O_CLOEXEC);
    for (; folders < program; folders++) {
        /* A mount can be copied only from inside its namespace. */
        if (setns(shared, CLONE_NEWNS) < 0 || chdir(*folders) < 0)
            err(FAILED, "%s", *folders);
        int view = (int)syscall(OPEN_TREE, AT_FDCWD, "view", TREE_CLONE | O_CLOEXEC);
        if (view < 0 || setns(own, CLONE_NEWNS) < 0 || chdir(*folders) < 0 ||
            syscall(MOVE_MOUNT, view, "", AT_FDCWD, "view", FROM_FD) < 0)
            err(FAILED, "%s", *folders);
    }
    close(shared);
    close(owner);
    if (chdir("/") == 0)
        execv(program[1], program + 1);
    err(FAILED, "%s", program[1]);
}

/* An overlay remembers each name that it has looked up, found or not. A remount drops all those
 * that are not in use. */
static int refresh(int shared, char **folders)
{
    int owner = ioctl(shared, GET_USERNS);
    if (owner < 0 || setns(owner, CLONE_NEWUSER) < 0 || setns(shared, CLONE_NEWNS) < 0)
        err(FAILED, "cannot join the workspace's caches");
    for (; *folders != NULL; folders++)
        if (chdir(*folders) < 0 ||
            mount(NULL, "view", NULL, MS_REMOUNT | MS_NOSUID | MS_NODEV, NULL) < 0)
            err(FAILED, "%s", *folders);
    return 0;
}

int main(int argc, char **argv)
{
    if (argc >= 2 && !strcmp(argv[1], "mount"))
        return mount_all(argv + 2);
    if (argc >= 3 && !strcmp(argv[1], "enter"))
        return enter(atoi(argv[2]), argv + 3);
    if (argc >= 3 && !strcmp(argv[1], "refresh"))
        return refresh(atoi(argv[2]), argv + 3);
    errx(FAILED, USAGE);
}
