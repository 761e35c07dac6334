/* Calls that would change something outside the writable folders, although no mount refuses them:
 * a write to a named pipe, a change to one of the machine's devices or to /proc, and a change to a
 * file that has a hard link elsewhere. */
#include "files.h"

#include <errno.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/statvfs.h>
#include <unistd.h>

#define COPIED_SLOTS 256
#define DELETED " (deleted)" /* the kernel adds this to the path of a file that has lost its name */

enum { NOTE_INODE = 3, NOTE_ASKED };

bool files_in_sandbox;
/* The files that the broker has replaced by copies. A descriptor may still lead to one. */
static ino_t copied[COPIED_SLOTS];

/* Find the thread's descriptors for the file at `path`. Returns whether one is open for writing,
 * and gives the file's status, whose count of links is 0 if there is no such descriptor. */
static bool holds_for_writing(pid_t pid, const char *path, struct stat *file)
{
    static char text[PATH_MAX];
    struct stat link;
    int listed = openat(proc_folder(pid), "fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *fds = listed >= 0 ? fdopendir(listed) : NULL;
    bool writes = false;
    file->st_nlink = 0;
    for (struct dirent *entry; fds != NULL && !writes && (entry = readdir(fds)) != NULL;) {
        ssize_t size = readlinkat(listed, entry->d_name, text, sizeof text - 1);
        text[size > 0 ? size : 0] = '\0';
        writes = strcmp(text, path) == 0 && fstatat(listed, entry->d_name, file, 0) == 0 &&
                 fstatat(listed, entry->d_name, &link, AT_SYMLINK_NOFOLLOW) == 0 &&
                 link.st_mode & S_IWUSR;
    }
    if (fds != NULL)
        closedir(fds);
    return writes;
}

/* A pipe that the command was given, as its output for one, can be opened again. */
static bool is_outside_pipe(const struct call *call, const struct place *place)
{
    struct statfs mount;
    struct stat file;
    return S_ISFIFO(place->mode) && statfs(place->path, &mount) == 0 && mount.f_flags & ST_RDONLY &&
           !holds_for_writing(call->pid, place->path, &file);
}

/* Root owns these, and so needs no capability to change their modes for the whole machine. */
static bool is_kernels(const struct place *place)
{
    struct statfs mount;
    if (S_ISCHR(place->mode) || S_ISBLK(place->mode))
        return statfs(place->path, &mount) == 0 && !(mount.f_flags & ST_NODEV) &&
               mount.f_type != DEVPTS_SUPER_MAGIC;
    return place->mode != 0 && strncmp(place->path, "/proc/", 6) == 0;
}

/* Do to the copy at `path` what the call would do to the original. Returns an errno or 0. */
static int repeat_on_copy(const struct call *call, const struct change *change, const char *path)
{
    struct timespec times[2];
    if (change->action == FILE_CHMOD)
        return chmod(path, (mode_t)change->mode) < 0 ? errno : 0;
    bool sets_times = change->action == FILE_LOOK && call->kind->detail == SET_TIMES_AT;
    if (!sets_times || call->abi == ABI_I386 || call->abi == ABI_ARM)
        return EROFS;
    if (call->arguments[2] != 0 && !memory_read(call->pid, call->arguments[2], times, sizeof times))
        return EFAULT;
    return utimensat(AT_FDCWD, path, call->arguments[2] != 0 ? times : NULL, 0) < 0 ? errno : 0;
}

/* A file that has lost its name here is reached only through a descriptor. Any name that it still
 * has may be outside, and no copy can take its place. */
static bool stop_nameless(struct call *call, const struct change *change)
{
    static char path[PATH_MAX];
    struct stat file;
    size_t size = strlen(strcpy(path, change->place.path));
    if (size < strlen(DELETED) || strcmp(path + size - strlen(DELETED), DELETED) != 0 ||
        holds_for_writing(call->pid, path, &file) || file.st_nlink == 0 || !S_ISREG(file.st_mode))
        return false;
    path[size - strlen(DELETED)] = '\0';
    bool has_copy = copied[file.st_ino % COPIED_SLOTS] == file.st_ino;
    call_fail(call, has_copy ? repeat_on_copy(call, change, path) : EROFS);
    return true;
}

/* The third number of the reply says whether there is a copy now. */
static void on_reply(struct call *call, const struct frame *reply)
{
    ino_t inode = (ino_t)call->notes[NOTE_INODE];
    if (reply->number_count > 2 && reply->numbers[2] != 0)
        copied[inode % COPIED_SLOTS] = inode;
    call->notes[NOTE_ASKED] = true;
    if (reply->numbers[1] != 0)
        call_fail(call, (int)reply->numbers[1]);
    else
        call->kind->handle(call);
}

static struct frame *links_frame(const struct call *call, char **paths, size_t count)
{
    static int64_t numbers[3];
    static struct frame frame = {.kind = FRAME_LINKS, .numbers = numbers, .number_count = 3};
    numbers[0] = 0, numbers[1] = call->pid, numbers[2] = call->ticket;
    frame.strings = paths, frame.string_count = count;
    return &frame;
}

static bool stop_linked(struct call *call, const struct change *change)
{
    const struct place *place = &change->place;
    struct stat file;
    if (place->is_stray)
        return stop_nameless(call, change);
    /* A copy would not get what is written to a descriptor that the command was given. */
    if (!S_ISREG(place->mode) || place->links < 2 || place->read_only || call->notes[NOTE_ASKED] ||
        holds_for_writing(call->pid, place->path, &file))
        return false;
    call->notes[NOTE_INODE] = file.st_nlink != 0 ? (int64_t)file.st_ino : 0;
    if (place->is_vague)
        call_fail(call, ENAMETOOLONG);
    else
        call_hold(call, links_frame(call, (char *[]){place_path(place)}, 1), on_reply);
    return true;
}

bool outside_stop(struct call *call, struct change *change)
{
    const struct place *place = &change->place;
    uint64_t flags = change->flags;
    if (!files_in_sandbox)
        return false;
    if (change->action == FILE_LINK && S_ISREG(change->other.mode) && !change->is_blind) /* it saves a search */
        report_later(links_frame(call, (char *[]){change->place.path, change->other.path}, 2));
    if (change->action == FILE_CHMOD && is_kernels(place)) {
        call_fail(call, EPERM);
        return true;
    }
    bool writes = change->action == FILE_WRITE && flags & (O_WRONLY | O_RDWR | O_TRUNC) &&
                  (flags & (O_CREAT | O_EXCL)) != (O_CREAT | O_EXCL);
    if (writes && is_outside_pipe(call, place)) {
        struct frame *refusal = FRAME_OF(FRAME_FILE, 0, call->pid, call->ticket, FILE_WRITE,
                                         (uint32_t)flags, 0, place->mode, 0, true, false, false);
        refusal->strings = (char *[]){change->place.path, ""};
        refusal->string_count = 2;
        report_later(refusal);
        call_fail(call, EROFS);
        return true;
    }
    bool sets_mode =
        change->action == FILE_CHMOD && place->mode != (S_IFREG | (change->mode & 07777));
    return (writes || sets_mode) && stop_linked(call, change);
}

bool outside_stop_setter(struct call *call, const struct change *change, bool sets_times)
{
    if (sets_times || !is_kernels(&change->place))
        return stop_linked(call, change);
    call_fail(call, EPERM);
    return true;
}
