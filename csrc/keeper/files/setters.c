/* The stops at the calls that set a file's owner, times or extended attributes. */
#include "files.h"

/* Each field counts the call's arguments from 1, as in arguments.c. */
static const struct setter {
    uint8_t folder, path, flags, owner;
    bool keeps_link, sets_times;
} setters[] = {
    [SET_PATH] = {.path = 1},
    [SET_LINK] = {.path = 1, .keeps_link = true},
    [SET_DESCRIPTOR] = {.folder = 1},
    [SET_OWNER] = {.path = 1, .owner = 2},
    [SET_OWNER_LINK] = {.path = 1, .owner = 2, .keeps_link = true},
    [SET_OWNER_DESCRIPTOR] = {.folder = 1, .owner = 2},
    [SET_OWNER_AT] = {.folder = 1, .path = 2, .flags = 5, .owner = 3},
    [SET_EXTENDED_AT] = {.folder = 1, .path = 2, .flags = 3},
    [SET_TIMES] = {.path = 1, .sets_times = true},
    [SET_TIMES_IN] = {.folder = 1, .path = 2, .sets_times = true},
    [SET_TIMES_AT] = {.folder = 1, .path = 2, .flags = 4, .sets_times = true},
};

static bool find_target(const struct call *call, const struct setter *setter, struct place *place)
{
    static char text[PATH_MAX];
    struct stat file;
    int folder = setter->folder != 0 ? (int)call->arguments[setter->folder - 1] : AT_FDCWD;
    uint64_t path = setter->path != 0 ? call->arguments[setter->path - 1] : 0;
    uint64_t flags = setter->flags != 0 ? call->arguments[setter->flags - 1] : 0;
    bool follows = !setter->keeps_link && !(flags & AT_SYMLINK_NOFOLLOW);
    text[0] = '\0';
    if (path != 0 && !memory_read_string(call->pid, path, text, sizeof text))
        return false;
    enum want unfollowed = setter->owner != 0 ? WANT_FILE : WANT_NAME;
    if (text[0] != '\0')
        return place_find(call->pid, folder, text, follows ? WANT_TARGET : unfollowed, place) == 0;
    /* tar comes here for each file, and a descriptor that can write needs no further check. */
    proc_spell(text, "fd/", folder);
    if (setter->sets_times &&
        fstatat(proc_folder(call->pid), text, &file, AT_SYMLINK_NOFOLLOW) == 0 &&
        file.st_mode & S_IWUSR)
        return false;
    return place_find(call->pid, folder, NULL, WANT_TARGET, place) == 0;
}

void setters_stop(struct call *call)
{
    static const struct call_kind looks[] = {{.handle = files_stop, .detail = FORM_LOOK},
                                             {.handle = files_stop, .detail = FORM_LOOKAT}};
    static struct change change = {.action = FILE_LOOK, .place = NO_PLACE};
    const struct setter *setter = &setters[call->kind->detail];
    bool is_stopped = find_target(call, setter, &change.place) &&
                      (outside_stop_setter(call, &change, setter->sets_times) ||
                       (setter->owner != 0 &&
                        ids_stop_chown(call, &change, &call->arguments[setter->owner - 1])));
    place_clear(&change.place);
    if (is_stopped)
        return;
    if (calls_stepping && setter->path != 0) { /* the file may have a draft */
        call->kind = &looks[setter->folder != 0];
        files_stop(call);
    } else if (call->kind->detail > SET_EXTENDED_AT ||
               !ids_follow_acl(call, call->arguments[call->kind->detail == SET_EXTENDED_AT ? 3 : 1])) {
        call_resume(call);
    }
}
