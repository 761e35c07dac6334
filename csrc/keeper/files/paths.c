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

#define TYPE_AND_MODE 7 /* STATX_TYPE, STATX_MODE and STATX_NLINK */
#define DEEPEST (1 << 20) /* bytes of a path */

/* The kernel's struct statx, with names for what is used here. */
struct brief_status {
    uint64_t before, attributes;
    uint32_t links, owners[2];
    uint16_t mode;
    uint64_t sizes[3], known_attributes, after[24];
};
_Static_assert(sizeof(struct brief_status) == 256, "the kernel fills in this much");

/* On failure, errno is ENAMETOOLONG if the path does not fit. */
static bool name_in(int parent, const char *name, char *into)
{
    ssize_t size = walk_spell(parent, into);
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
    if (place->parent >= 0)
        close(place->parent);
    if (place->file >= 0)
        close(place->file);
    place->parent = place->file = -1;
    place->path[0] = '\0';
    place->mode = place->links = 0;
    place->is_vague = place->is_nameless = place->is_stray = place->has_slash = false;
    place->read_only = place->denied = place->is_mount = place->has_dots = false;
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
    place->error = errno;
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

static int open_entry(pid_t pid, int fd, int flags)
{
    char link[16] = "cwd";
    if (fd != AT_FDCWD)
        proc_spell(link, "fd/", fd);
    int found = openat(proc_folder(pid), link, O_PATH | O_CLOEXEC | flags);
    if (found < 0 && errno == ENOENT)
        errno = EBADF;
    return found;
}

/* Move `parent` to the folder that holds `path`, and set `name`. If a folder on the way is closed,
 * that one is taken, so that the refusal can be reported. */
static int step_to(pid_t pid, char *path, int *links, struct place *place)
{
    static char way[PATH_MAX];
    size_t size = strlen(path);
    for (; size > 1 && path[size - 1] == '/'; place->has_slash = true)
        path[--size] = '\0';
    char *slash = strrchr(path, '/'), *name = slash != NULL ? slash + 1 : path;
    place->has_dots = strcmp(name, "..") == 0;
    if (strcmp(name, ".") == 0 || place->has_dots)
        name = path + size;
    int folder = place->parent;
    for (int before = *links; name > path; *links = before) {
        strcpy(way, path)[name - path] = '\0';
        if ((folder = walk_to(pid, place->parent, way, links)) >= 0)
            break;
        if (errno != EACCES || (slash = memrchr(path, '/', (size_t)(name - path) - 1)) == NULL)
            return errno;
        name = slash + 1;
    }
    if (place->parent >= 0 && folder != place->parent)
        close(place->parent);
    place->parent = folder;
    strcpy(place->name, *name != '\0' ? name : ".");
    return 0;
}

static int name_place(struct place *place)
{
    if (!name_in(place->parent, place->name, place->path) &&
        (errno != ENAMETOOLONG || !name_deep(place->parent, place->name, place)))
        return place->is_nameless ? ENAMETOOLONG : ENOENT;
    describe(place->parent, place->name, place);
    if (strchr(place->name, '/') == NULL && strcmp(place->name, "..") != 0)
        return 0;
    place->mode = 0;
    place->error = EACCES;
    return place->read_only ? 0 : EACCES;
}

/* The file is open already, through a descriptor of the thread's. Find its name, if it has one. */
static int name_file(pid_t pid, struct place *place)
{
    static char text[PATH_MAX];
    struct stat status, named;
    int links = 0;
    if (fstat(place->file, &status) < 0)
        return errno;
    ssize_t size = walk_spell(place->file, text);
    place->is_nameless = size < 0 || size == PATH_MAX;
    text[!place->is_nameless && status.st_nlink > 0 && text[0] == '/' ? size : 0] = '\0';
    place->is_stray = text[0] == '\0' || step_to(pid, text, &links, place) != 0 ||
                      fstatat(place->parent, place->name, &named, AT_SYMLINK_NOFOLLOW) < 0 ||
                      named.st_ino != status.st_ino || named.st_dev != status.st_dev;
    place->read_only = place->denied = false;
    if (!place->is_stray)
        describe(place->parent, place->name, place);
    strcpy(place->path, text);
    place->mode = status.st_mode;
    return place->is_nameless ? ENAMETOOLONG : 0;
}

static int pin(struct place *place)
{
    struct stat status;
    if (place->mode == 0)
        return 0;
    place->file = openat(place->parent, place->name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    place->mode = place->file >= 0 && fstat(place->file, &status) == 0 ? status.st_mode : 0;
    place->error = errno;
    return 0;
}

static int resolve(pid_t pid, char *path, enum want want, struct place *place)
{
    for (int links = 0, error; links <= MOST_LINKS; links++) {
        free(place->deep);
        place->deep = NULL;
        place->is_vague = false;
        if ((error = step_to(pid, path, &links, place)) != 0 || (error = name_place(place)) != 0)
            return error;
        if (want == WANT_NAME)
            return 0;
        if (!S_ISLNK(place->mode) || (want == WANT_FILE && !place->has_slash))
            return pin(place);
        enum link kind = walk_link(pid, place->parent, place->name, path);
        if (kind == LINK_MAGIC)
            place->file = openat(place->parent, place->name, O_PATH | O_CLOEXEC);
        if (kind == LINK_NONE) /* It has just been replaced. */
            strcpy(path, place->name);
        else if (kind != LINK_TEXT)
            return place->file < 0 ? errno : name_file(pid, place);
    }
    return ELOOP;
}

int place_find(pid_t pid, int folder, const char *path, enum want want, struct place *place)
{
    static char rest[PATH_MAX];
    int error;
    place_clear(place);
    if (path == NULL)
        error = (place->file = open_entry(pid, folder, 0)) < 0 ? errno : name_file(pid, place);
    else if (path[0] != '/' && (place->parent = open_entry(pid, folder, O_DIRECTORY)) < 0)
        error = errno;
    else
        error = resolve(pid, strcpy(rest, path), want, place);
    /* The file may have been opened before its mount was made, or just after that was lost. */
    struct statfs mount;
    if (place->read_only && place->file >= 0 && fstatfs(place->file, &mount) == 0)
        place->read_only = mount.f_flags & ST_RDONLY;
    if (place->has_slash)
        strcat(place->name, "/");
    if (place->file >= 0 && walk_is_barred(place->file)) {
        place_clear(place);
        return EACCES;
    }
    bool is_no_folder = place->file >= 0 && place->has_slash && !S_ISDIR(place->mode);
    return error == 0 && is_no_folder ? ENOTDIR : error;
}
