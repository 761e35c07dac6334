/* From the arguments of a system call to the change that it is about to make. */
#include "files.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

/* Each field counts the call's arguments from 1, and is 0 if the call has no such argument. */
static const struct form {
    enum file_action action;
    uint8_t folder, path, other_folder, other, flags, mode;
} forms[] = {
    [FORM_OPEN] = {FILE_WRITE, .path = 1, .flags = 2, .mode = 3},
    [FORM_OPENAT] = {FILE_WRITE, .folder = 1, .path = 2, .flags = 3, .mode = 4},
    [FORM_OPENAT2] = {FILE_WRITE, .folder = 1, .path = 2},
    [FORM_CREAT] = {FILE_WRITE, .path = 1, .mode = 2},
    [FORM_TRUNCATE] = {FILE_WRITE, .path = 1},
    [FORM_UNLINK] = {FILE_UNLINK, .path = 1},
    [FORM_UNLINKAT] = {FILE_UNLINK, .folder = 1, .path = 2, .flags = 3},
    [FORM_RMDIR] = {FILE_RMDIR, .path = 1},
    [FORM_RENAME] = {FILE_RENAME, .path = 1, .other = 2},
    [FORM_RENAMEAT] = {FILE_RENAME, .folder = 1, .path = 2, .other_folder = 3, .other = 4},
    [FORM_RENAMEAT2] = {FILE_RENAME, .folder = 1, .path = 2, .other_folder = 3, .other = 4,
                        .flags = 5},
    [FORM_LINK] = {FILE_LINK, .other = 1, .path = 2},
    [FORM_LINKAT] = {FILE_LINK, .other_folder = 1, .other = 2, .folder = 3, .path = 4, .flags = 5},
    [FORM_SYMLINK] = {FILE_SYMLINK, .other = 1, .path = 2},
    [FORM_SYMLINKAT] = {FILE_SYMLINK, .other = 1, .folder = 2, .path = 3},
    [FORM_MKDIR] = {FILE_MKDIR, .path = 1, .mode = 2},
    [FORM_MKDIRAT] = {FILE_MKDIR, .folder = 1, .path = 2, .mode = 3},
    [FORM_MKNOD] = {FILE_MKNOD, .path = 1, .mode = 2},
    [FORM_MKNODAT] = {FILE_MKNOD, .folder = 1, .path = 2, .mode = 3},
    [FORM_CHMOD] = {FILE_CHMOD, .path = 1, .mode = 2},
    [FORM_FCHMOD] = {FILE_CHMOD, .folder = 1, .mode = 2},
    [FORM_FCHMODAT] = {FILE_CHMOD, .folder = 1, .path = 2, .mode = 3},
    [FORM_FCHMODAT2] = {FILE_CHMOD, .folder = 1, .path = 2, .mode = 3, .flags = 4},
    [FORM_LOOK] = {FILE_LOOK, .path = 1},
    [FORM_LOOKAT] = {FILE_LOOK, .folder = 1, .path = 2},
    [FORM_READ] = {FILE_LOOK, .path = 1, .flags = 2},
    [FORM_READAT] = {FILE_LOOK, .folder = 1, .path = 2, .flags = 3},
    [FORM_EXEC] = {FILE_EXEC, .path = 0},
    [FORM_EXIT] = {FILE_EXIT, .flags = 1},
};

static uint64_t argument(const struct call *call, uint8_t which)
{
    return which != 0 ? (uint32_t)call->arguments[which - 1] : 0;
}

static bool find(const struct call *call, uint8_t folder, uint8_t path, bool follow,
                 bool may_be_empty, struct place *place)
{
    static char text[PATH_MAX];
    int from = folder != 0 ? (int)argument(call, folder) : AT_FDCWD;
    text[0] = '\0';
    if (path != 0 && !memory_read_string(call->pid, call->arguments[path - 1], text, sizeof text))
        return false;
    if (text[0] == '\0') { /* the call is about the descriptor itself */
        snprintf(text, sizeof text, "/dev/fd/%d", from);
        return may_be_empty && place_find(call->pid, from, text, true, place);
    }
    bool discards = forms[call->kind->detail].action != FILE_CHMOD && strcmp(text, "/dev/null") == 0;
    return !discards && place_find(call->pid, from, text, follow, place);
}

static bool read_flags(const struct call *call, const struct form *form, struct change *change)
{
    uint64_t how[2]; /* struct open_how begins with the flags and the mode */
    change->flags = argument(call, form->flags);
    change->mode = argument(call, form->mode);
    if (form == &forms[FORM_CREAT])
        change->flags = O_WRONLY | O_CREAT | O_TRUNC;
    if (form == &forms[FORM_TRUNCATE])
        change->flags = O_WRONLY;
    if (form == &forms[FORM_OPENAT2]) {
        if (!memory_read(call->pid, call->arguments[2], how, sizeof how))
            return false;
        change->flags = how[0], change->mode = how[1];
    }
    if (change->action == FILE_UNLINK && change->flags & AT_REMOVEDIR)
        change->action = FILE_RMDIR;
    if (change->action == FILE_WRITE)
        return change->flags & OPEN_WRITING && !(change->flags & O_PATH);
    return change->action != FILE_LOOK || !(change->flags & OPEN_WRITING);
}

static bool follows_link(const struct change *change)
{
    uint64_t flags = change->flags;
    if (change->action == FILE_CHMOD)
        return !(flags & AT_SYMLINK_NOFOLLOW);
    return change->action == FILE_WRITE && !(flags & O_NOFOLLOW) &&
           (flags & (O_CREAT | O_EXCL)) != (O_CREAT | O_EXCL);
}

/* Whether the call would change anything, given what is there now. */
static bool has_effect(const struct change *change)
{
    mode_t there = change->place.mode;
    if (change->place.denied && change->place.read_only) /* nobody can see into a closed folder */
        return true;
    switch (change->action) {
    case FILE_WRITE:
        if (there == 0)
            return change->flags & O_CREAT;
        return S_ISREG(there) && (change->flags & (O_CREAT | O_EXCL)) != (O_CREAT | O_EXCL);
    case FILE_MKDIR: /* a closed folder may give way to one of the sandbox's own */
        return there == 0 || (there == S_IFDIR && change->place.read_only);
    case FILE_LINK:
    case FILE_SYMLINK:
    case FILE_MKNOD:
        return there == 0;
    case FILE_UNLINK:
        return there != 0 && !S_ISDIR(there);
    case FILE_RMDIR:
        return S_ISDIR(there);
    default:
        return there != 0;
    }
}

bool change_read(const struct call *call, struct change *change)
{
    const struct form *form = &forms[call->kind->detail];
    struct place *place = &change->place, *other = &change->other;
    change->action = form->action;
    change->path_argument = form->path - 1u;
    place->path[0] = other->path[0] = '\0';
    place->mode = other->mode = 0;
    place_clear(place);
    place_clear(other);
    change->is_futile = change->is_blind = false;
    place->read_only = place->is_mount = other->read_only = other->is_mount = false;
    if (!read_flags(call, form, change))
        return false;
    if (change->action == FILE_EXEC || change->action == FILE_EXIT)
        return true;

    bool by_descriptor = change->action == FILE_CHMOD && (!form->path || change->flags & AT_EMPTY_PATH);
    if (!find(call, form->folder, form->path, follows_link(change), by_descriptor, place))
        return false;
    /* In a stepped job, the broker may have staged the creation or removal of what is there. */
    change->is_futile = !has_effect(change);
    if (change->is_futile && !calls_stepping)
        return false;
    if (change->action == FILE_SYMLINK)
        return memory_read_string(call->pid, call->arguments[0], other->path, PATH_MAX);
    bool is_link = change->action == FILE_LINK;
    bool follows = is_link && change->flags & AT_SYMLINK_FOLLOW;
    bool may_be_empty = is_link && change->flags & AT_EMPTY_PATH;
    if (form->other == 0 || find(call, form->other_folder, form->other, follows, may_be_empty, other))
        return true;
    if (!follows && !may_be_empty)
        return false;
    /* A descriptor reaches a file even once its folder is gone. */
    other->path[0] = '\0';
    other->mode = 0;
    return change->is_blind = true;
}
