/* Finding the file that a stopped thread's path names. */
#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MOST_LINKS 40     /* the kernel's limit */
#define MOUNT_ROOT 0x2000 /* STATX_ATTR_MOUNT_ROOT, which not every C library names */
#define ROOM (2 * PATH_MAX + 64)

static bool skip(const char **text, const char *prefix)
{
    size_t size = strlen(prefix);
    bool found = strncmp(*text, prefix, size) == 0;
    *text += found ? size : 0;
    return found;
}

/* Spell the thread's path so that it means the same to the keeper. */
static void respell(pid_t pid, int folder, const char *path, char *into)
{
    if (skip(&path, "/proc/self/") || skip(&path, "/proc/thread-self/"))
        snprintf(into, ROOM, "/proc/%d/%s", pid, path);
    else if (skip(&path, "/dev/fd/"))
        snprintf(into, ROOM, "/proc/%d/fd/%s", pid, path);
    else if (path[0] == '/')
        snprintf(into, ROOM, "%s", path);
    else if (folder == AT_FDCWD)
        snprintf(into, ROOM, "/proc/%d/cwd/%s", pid, path);
    else
        snprintf(into, ROOM, "/proc/%d/fd/%d/%s", pid, folder, path);
}

/* musl's open would make a second system call for O_CLOEXEC. */
static int open_folder(const char *path)
{
    return openat(AT_FDCWD, path, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

/* Open the folder that holds `path`, and point `name` at the last part. This cuts `path` in two. */
static int open_parent(char *path, const char **name)
{
    size_t size = strlen(path);
    while (size > 1 && path[size - 1] == '/')
        path[--size] = '\0';
    char *slash = strrchr(path, '/');
    *name = slash + 1;
    if (strcmp(*name, ".") == 0 || strcmp(*name, "..") == 0 || **name == '\0') {
        *name = ".";
        return open_folder(path);
    }
    *slash = '\0';
    return open_folder(slash == path ? "/" : path);
}

static bool name_in(int parent, const char *name, char *into)
{
    static int own = -1; /* it stays open, which saves most of a slow lookup each time */
    char link[16];
    if (own < 0)
        own = open_folder("/proc/self/fd");
    snprintf(link, sizeof link, "%d", parent);
    ssize_t size = readlinkat(own, link, into, PATH_MAX);
    if (size <= 0 || (size_t)size + strlen(name) + 2 > PATH_MAX)
        return false;
    into[size] = '\0';
    if (strcmp(name, ".") != 0)
        strcat(strcat(into, size > 1 ? "/" : ""), name);
    return into[0] == '/';
}

static void describe(int parent, const char *name, struct place *place)
{
    uint64_t status[32]; /* struct statx, whose second word is the attributes */
    /* For a file that the user may not write, the kernel reports that and not the mount. */
    bool is_plain = S_ISDIR(place->mode) || (S_ISREG(place->mode) && place->mode & S_IWUSR);
    int error = faccessat(parent, is_plain ? name : ".", W_OK, 0) < 0 ? errno : 0;
    place->read_only = error == EROFS;
    place->denied = error == EACCES;
    place->is_mount = S_ISDIR(place->mode) &&
                      syscall(SYS_statx, parent, name, AT_SYMLINK_NOFOLLOW, 0, status) == 0 &&
                      status[1] & MOUNT_ROOT;
}

bool place_find(pid_t pid, int folder, const char *path, bool follow, struct place *place)
{
    static char spelled[ROOM], target[2 * PATH_MAX];
    for (int links = 0; links <= MOST_LINKS; links++) {
        const char *name;
        struct stat status;
        respell(pid, folder, path, spelled);
        int parent = open_parent(spelled, &name);
        if (parent < 0)
            return false;
        bool found = name_in(parent, name, place->path);
        place->mode = fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) == 0 ? status.st_mode : 0;
        if (!found || !follow || !S_ISLNK(place->mode)) {
            describe(parent, name, place);
            close(parent);
            return found;
        }
        /* The link's text goes after its folder, which counts only if the text is relative. */
        size_t at = strlen(strcpy(target, place->path)) - strlen(name);
        ssize_t size = readlinkat(parent, name, target + at, PATH_MAX - 1);
        close(parent);
        if (size <= 0)
            return false;
        target[at + (size_t)size] = '\0';
        path = target[at] == '/' ? target + at : target;
    }
    return false;
}
