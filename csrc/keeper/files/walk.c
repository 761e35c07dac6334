/* Following a thread's path as the kernel would for that thread. */
#include "files.h"
#include "kernel.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>

#define PROC_MAGIC 0x9fa0
#define PROC_ROOT 1 /* the inode of /proc itself */

/* musl's open would make a second system call for O_CLOEXEC. */
int open_folder(int from, const char *path)
{
    return openat(from, path, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

ssize_t walk_spell(int fd, char into[PATH_MAX])
{
    static int own = -1; /* it stays open, which saves most of a slow lookup each time */
    char link[16];
    if (own < 0)
        own = open_folder(AT_FDCWD, "/proc/self/fd");
    proc_spell(link, "", fd);
    return readlinkat(own, link, into, PATH_MAX);
}

static bool is_in_proc(int fd)
{
    struct statfs system;
    return fstatfs(fd, &system) == 0 && system.f_type == PROC_MAGIC;
}

/* The keeper may have another number in a /proc that is mounted elsewhere. */
bool walk_is_barred(int fd)
{
    char path[PATH_MAX + 1] = "", own[32];
    if (!is_in_proc(fd))
        return false;
    ssize_t size = walk_spell(fd, path);
    strcpy(path + (size > 0 && size < PATH_MAX ? size : 0), "/");
    strcpy(proc_spell(own, "/proc/", getpid()), "/");
    return strncmp(path, "/proc/", 6) != 0 || strncmp(path, own, strlen(own)) == 0;
}

/* Landlock lets a thread follow the links of its own process, and of those that are confined at
 * least as far. `folder` is in /proc/PID. */
static bool may_follow(struct tracee *tracee, int folder)
{
    char path[PATH_MAX + 1] = "";
    if (tracee->domain == NULL)
        return true;
    walk_spell(folder, path);
    struct tracee *owner = tracee_find(atoi(path + strlen("/proc/")));
    if (owner == NULL)
        return false;
    const struct domain *domain = owner->domain;
    while (domain != NULL && domain != tracee->domain)
        domain = domain->outer;
    return domain != NULL || inspect_process(owner) == inspect_process(tracee);
}

enum link walk_link(pid_t pid, int folder, const char *name, char text[PATH_MAX])
{
    struct stat status;
    ssize_t size = readlinkat(folder, name, text, PATH_MAX - 1);
    if (size < 0 && errno != ENAMETOOLONG)
        return errno == EINVAL ? LINK_NONE : LINK_FAILED;
    text[size > 0 ? size : 0] = '\0';
    if (!is_in_proc(folder))
        return size > 0 ? LINK_TEXT : LINK_FAILED;
    struct tracee *tracee = tracee_find(pid);
    if (tracee == NULL || walk_is_barred(folder) || fstat(folder, &status) < 0 ||
        (status.st_ino != PROC_ROOT && !may_follow(tracee, folder))) {
        errno = EACCES;
        return LINK_FAILED;
    }
    if (status.st_ino != PROC_ROOT)
        return LINK_MAGIC;
    if (strcmp(name, "self") == 0)
        sprintf(text, "%d", inspect_process(tracee));
    else if (strcmp(name, "thread-self") == 0)
        sprintf(text, "%d/task/%d", inspect_process(tracee), pid);
    return LINK_TEXT;
}

static int walk_part(pid_t pid, int folder, const char *name, int *links)
{
    char text[PATH_MAX];
    enum link kind = walk_link(pid, folder, name, text);
    if (kind == LINK_FAILED)
        return -1;
    if (kind != LINK_NONE && ++*links > MOST_LINKS) {
        errno = ELOOP;
        return -1;
    }
    if (kind == LINK_TEXT)
        return walk_to(pid, folder, text, links);
    return openat(folder, name, O_PATH | O_DIRECTORY | O_CLOEXEC | (kind == LINK_NONE ? O_NOFOLLOW : 0));
}

int walk_to(pid_t pid, int from, char *path, int *links)
{
    uint64_t how[3] = {O_PATH | O_DIRECTORY | O_CLOEXEC, 0, NO_SYMLINKS};
    int folder = (int)syscall(OPENAT2, from, path, how, sizeof how);
    if (folder >= 0 || errno == ENOENT)
        return folder;
    folder = open_folder(from, path[0] == '/' ? "/" : ".");
    for (char *name; folder >= 0 && (name = strsep(&path, "/")) != NULL;) {
        if (name[0] == '\0')
            continue;
        int next = walk_part(pid, folder, name, links), error = errno;
        close(folder);
        folder = next;
        errno = error;
    }
    return folder;
}
