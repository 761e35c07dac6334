/* Finding the file that a stopped thread's path names. */
#include "files.h"
#include "kernel.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MOST_LINKS 40   /* the kernel's limit */
#define TYPE_AND_MODE 7 /* STATX_TYPE, STATX_MODE and STATX_NLINK */
#define DEEPEST (1 << 20) /* bytes of a path */
#define ROOM (2 * PATH_MAX + 64)

/* The kernel's struct statx, with names for what is used here. */
struct brief_status {
    uint64_t before, attributes;
    uint32_t links, owners[2];
    uint16_t mode;
    uint64_t sizes[3], known_attributes, after[24];
};
_Static_assert(sizeof(struct brief_status) == 256, "the kernel fills in this much");

static bool skip(const char **text, const char *prefix)
{
    size_t size = strlen(prefix);
    bool found = strncmp(*text, prefix, size) == 0;
    *text += found ? size : 0;
    return found;
}

/* Spell the thread's path so that it means the same to the keeper, from the thread's folder in
 * /proc. */
static void respell(int folder, const char *path, char *into)
{
    if (path[0] != '/')
        into = folder == AT_FDCWD ? stpcpy(into, "cwd/") : stpcpy(proc_spell(into, "fd/", folder), "/");
    else if (skip(&path, "/proc/self/") || skip(&path, "/proc/thread-self/"))
        into = stpcpy(into, "./");
    else if (skip(&path, "/dev/fd/"))
        into = stpcpy(into, "fd/");
    strcpy(into, path);
}

/* musl's open would make a second system call for O_CLOEXEC. */
static int open_folder(int from, const char *path)
{
    return openat(from, path, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

/* Open the folder that holds `path`, and point `name` at the last part. This cuts `path` in two.
 * If a folder on the way is closed, that one is opened, and `name` has all the rest. */
static int open_parent(int from, char *path, const char **name)
{
    size_t size = strlen(path);
    while (size > 1 && path[size - 1] == '/')
        path[--size] = '\0';
    char *slash = strrchr(path, '/');
    if (slash == NULL) /* it is "cwd", "fd" or ".", which no call can change */
        return -1;
    *name = slash + 1;
    if (strcmp(*name, ".") == 0 || strcmp(*name, "..") == 0 || **name == '\0') {
        *name = ".";
        return open_folder(from, path);
    }
    for (;;) {
        *slash = '\0';
        int folder = open_folder(from, slash == path ? "/" : path);
        char *before = strrchr(path, '/');
        if (folder >= 0 || errno != EACCES || before == NULL)
            return folder;
        *slash = '/';
        slash = before;
        *name = slash + 1;
    }
}

/* On failure, errno is ENAMETOOLONG if the path does not fit. */
static bool name_in(int parent, const char *name, char *into)
{
    static int own = -1; /* it stays open, which saves most of a slow lookup each time */
    char link[16];
    if (own < 0)
        own = open_folder(AT_FDCWD, "/proc/self/fd");
    proc_spell(link, "", parent);
    ssize_t size = readlinkat(own, link, into, PATH_MAX);
    if (size >= 0)
        errno = (size_t)size + strlen(name) + 2 > PATH_MAX ? ENAMETOOLONG : ENOENT;
    if (size <= 0 || (size_t)size + strlen(name) + 2 > PATH_MAX)
        return false;
    into[size] = '\0';
    if (strcmp(name, ".") != 0)
        strcat(strcat(into, size > 1 ? "/" : ""), name);
    return into[0] == '/';
}

/* Find the name under which the folder `above` has `folder`. */
static bool name_of(int folder, int above, char *into)
{
    struct stat own, status;
    int listed = openat(above, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *entries = listed >= 0 && fstat(folder, &own) == 0 ? fdopendir(listed) : NULL;
    bool found = false;
    for (struct dirent *entry; entries != NULL && !found && (entry = readdir(entries)) != NULL;)
        if ((found = fstatat(above, entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
                     status.st_ino == own.st_ino && status.st_dev == own.st_dev))
            strcpy(into, entry->d_name);
    if (entries != NULL)
        closedir(entries);
    else if (listed >= 0)
        close(listed);
    return found;
}

/* The kernel spells no path past PATH_MAX, so walk up to a folder whose path it does spell. */
static bool name_deep(int parent, const char *name, struct place *place)
{
    static char rest[DEEPEST];
    char *start = rest + sizeof rest - 1, part[PATH_MAX];
    int folder = open_folder(parent, ".");
    bool found = false;
    snprintf(part, sizeof part, "%s", name);
    while (folder >= 0) {
        size_t size = strlen(part);
        if (size >= (size_t)(start - rest)) {
            place->is_vague = true;
        } else if (strcmp(part, ".") != 0) {
            start = (char *)memcpy(start - size, part, size) - 1;
            *start = '/';
        }
        if ((found = name_in(folder, ".", place->path)) || errno != ENAMETOOLONG)
            break;
        int above = open_folder(folder, "..");
        place->is_vague |= !name_of(folder, above, part);
        close(folder);
        folder = above;
    }
    if (folder >= 0)
        close(folder);
    if (found) {
        place->deep = job_allocate(NULL, strlen(place->path) + strlen(start) + 1);
        strcpy(stpcpy(place->deep, place->path), start);
    }
    place->is_nameless = !found;
    return found;
}

void place_clear(struct place *place)
{
    free(place->deep);
    place->deep = NULL;
    place->is_vague = place->is_nameless = false;
}

char *place_path(const struct place *place)
{
    return place->deep != NULL ? place->deep : (char *)place->path;
}

/* Fill in all but the path. */
static void describe(int parent, const char *name, struct place *place)
{
    struct brief_status status = {0};
    struct stat plain;
    /* A container may refuse statx, and a file must not then pass for a missing one. */
    if (syscall(SYS_statx, parent, name, AT_SYMLINK_NOFOLLOW, TYPE_AND_MODE, &status) < 0 &&
        errno != ENOENT && fstatat(parent, name, &plain, AT_SYMLINK_NOFOLLOW) == 0)
        status.mode = (uint16_t)plain.st_mode, status.links = (uint32_t)plain.st_nlink;
    place->mode = status.mode;
    place->links = status.links;
    place->is_mount = S_ISDIR(place->mode) && status.attributes & MOUNT_ROOT;
    int error = faccessat(parent, ".", W_OK, 0) < 0 ? errno : 0;
    place->denied = error == EACCES;
    /* For a file that the user may not write, the kernel reports that and not the mount. */
    bool is_plain = (S_ISDIR(place->mode) && place->mode != S_IFDIR) ||
                    (S_ISREG(place->mode) && place->mode & S_IWUSR);
    bool may_be_mount = (status.attributes | ~status.known_attributes) & MOUNT_ROOT;
    if (is_plain && (error != 0 || may_be_mount))
        error = faccessat(parent, name, W_OK, 0) < 0 ? errno : 0;
    struct statfs mount;
    bool is_closed = error == EACCES && faccessat(parent, ".", X_OK, 0) < 0;
    place->read_only =
        error == EROFS || (is_closed && fstatfs(parent, &mount) == 0 && mount.f_flags & ST_RDONLY);
}

bool place_find(pid_t pid, int folder, const char *path, bool follow, struct place *place)
{
    static char spelled[ROOM], target[2 * PATH_MAX];
    int from = -1; /* the folder of a link whose path is too long to spell */
    for (int links = 0; links <= MOST_LINKS; links++) {
        const char *name;
        respell(folder, path, spelled);
        if (from >= 0)
            strcpy(stpcpy(spelled, "./"), path);
        int parent = open_parent(from >= 0 ? from : proc_folder(pid), spelled, &name);
        if (from >= 0)
            close(from);
        from = -1;
        if (parent < 0)
            return false;
        place_clear(place);
        bool found = name_in(parent, name, place->path) ||
                     (errno == ENAMETOOLONG && name_deep(parent, name, place));
        describe(parent, name, place);
        found &= place->read_only || strchr(name, '/') == NULL;
        if (!found || !follow || !S_ISLNK(place->mode)) {
            close(parent);
            return found;
        }
        /* The link's text goes after its folder, which counts only if the text is relative. */
        size_t at = place->deep != NULL ? 0 : strlen(strcpy(target, place->path)) - strlen(name);
        ssize_t size = readlinkat(parent, name, target + at, PATH_MAX - 1);
        place->is_nameless = size < 0 && errno == ENAMETOOLONG; /* as for a link in /proc */
        if (size > 0 && at == 0 && target[0] != '/' && links < MOST_LINKS)
            from = parent;
        else
            close(parent);
        if (size <= 0)
            return false;
        target[at + (size_t)size] = '\0';
        path = target[at] == '/' ? target + at : target;
    }
    return false;
}
