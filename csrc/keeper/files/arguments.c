/* From the arguments of a system call to the change that it is about to make. */
#include "files.h"

#include <errno.h>
#include <fcntl.h>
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

static int read_path(const struct call *call, uint8_t which, char text[PATH_MAX])
{
    text[0] = text[PATH_MAX - 1] = '\0';
    if (which == 0 || memory_read_string(call->pid, call->arguments[which - 1], text, PATH_MAX))
        return 0;
    int error = text[PATH_MAX - 1] != '\0' ? ENAMETOOLONG : EFAULT;
    text[0] = '\0';
    return error;
}

static int find(const struct call *call, uint8_t folder, uint8_t path, enum want want,
                bool may_be_empty, struct place *place)
{
    static char text[PATH_MAX];
    int from = folder != 0 ? (int)argument(call, folder) : AT_FDCWD;
    int error = read_path(call, path, text);
    if (error != 0)
        return error;
    if (text[0] == '\0') /* the call is about the descriptor itself */
        return may_be_empty ? place_find(call->pid, from, NULL, want, place) : ENOENT;
    bool discards = forms[call->kind->detail].action != FILE_CHMOD && strcmp(text, "/dev/null") == 0;
    return discards && !call->is_notified ? -1 : place_find(call->pid, from, text, want, place);
}

static bool read_flags(const struct call *call, const struct form *form, struct change *change)
{
    uint64_t how[2]; /* struct open_how begins with the flags and the mode */
    change->flags = argument(call, form->flags);
    change->mode = argument(call, form->mode);
    if (form == &forms[FORM_CREAT])
        change->flags = O_WRONLY | O_CREAT | O_TRUNC;
    if (form == &forms[FORM_TRUNCATE]) {
        change->flags = O_WRONLY;
        change->extra = call->arguments[1];
        if (call->abi == ABI_I386) /* truncate64 has the length in two halves */
            change->extra = call->number == 193 ? change->extra | call->arguments[2] << 32
                                                : (uint64_t)(int32_t)change->extra;
    }
    if (change->action == FILE_MKNOD)
        change->extra = argument(call, form->mode + 1);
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

static enum want want_of(const struct change *change)
{
    uint64_t flags = change->flags;
    if (change->action == FILE_CHMOD)
        return flags & AT_SYMLINK_NOFOLLOW ? WANT_FILE : WANT_TARGET;
    if (change->action != FILE_WRITE || (flags & (O_CREAT | O_EXCL)) == (O_CREAT | O_EXCL))
        return WANT_NAME;
    return flags & O_NOFOLLOW ? WANT_FILE : WANT_TARGET;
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

int change_read(const struct call *call, struct change *change)
{
    change->form = (enum file_form)call->kind->detail;
    const struct form *form = &forms[change->form];
    struct place *place = &change->place, *other = &change->other;
    change->thread = call->pid;
    change->action = form->action;
    change->path_argument = form->path - 1u;
    place_clear(place);
    place_clear(other);
    change->is_futile = change->is_blind = false;
    /* The keeper can hand over no O_PATH descriptor, and these flags could change once it had read
     * them. Programs fall back to openat. */
    if (change->form == FORM_OPENAT2 && call->is_notified)
        return ENOSYS;
    if (!read_flags(call, form, change))
        return -1;
    if (change->action == FILE_EXEC || change->action == FILE_EXIT)
        return 0;

    /* The keeper makes these calls in another form, so the kernel would not see what is wrong. */
    if ((change->action == FILE_LINK && change->flags & ~(uint64_t)(AT_SYMLINK_FOLLOW | AT_EMPTY_PATH)) ||
        (change->action == FILE_CHMOD && change->flags & ~(uint64_t)(AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH)))
        return EINVAL;
    if (change->form == FORM_FCHMOD && (int)argument(call, form->folder) < 0)
        return EBADF;

    bool may_be_empty = change->flags & AT_EMPTY_PATH;
    bool by_descriptor = change->action == FILE_CHMOD && (!form->path || may_be_empty);
    int error = find(call, form->folder, form->path, want_of(change), by_descriptor, place);
    if (change->action == FILE_WRITE && change->flags & O_CREAT && place->has_slash &&
        place->path[0] != '\0')
        return EISDIR;
    if (error != 0 && !(change->form == FORM_FCHMOD && place->is_stray))
        return error;
    change->is_futile = !has_effect(change);
    enum want want = change->flags & AT_SYMLINK_FOLLOW ? WANT_TARGET : WANT_FILE;
    error = 0;
    if (change->action == FILE_SYMLINK)
        error = read_path(call, form->other, other->path);
    else if (change->action == FILE_LINK)
        error = find(call, form->other_folder, form->other, want, may_be_empty, other);
    else if (change->action == FILE_RENAME)
        error = find(call, form->other_folder, form->other, WANT_NAME, false, other);
    change->is_blind = place->is_stray || other->is_stray;
    return error;
}
