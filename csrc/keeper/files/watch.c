/* Which changes the broker wants to hear of, and which it wants to see first. */
#include "files.h"

#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

/* The first letter of each string in a WATCH frame. */
enum {
    GUARDED = 'g',  /* a folder in which changes to what may be protected are held */
    NAME = 'n',     /* such as /.envrc: this may be protected, with all below it */
    HARMLESS = 'a', /* such as /.claude/rules: the name that this begins with does not count here */
    PARENT = 'l',   /* such as /.github: a link or a folder that takes this name may be protected */
    EXEMPT = 'x',   /* such as /node_modules: no name below this counts */
    PATH = 'p',     /* a whole path that may be protected, with all below it */
    MATCH = 'm',    /* a glob for such paths, in which * takes slashes too */
    GIT_FREE = 'f', /* a glob for what may change freely in a git folder, with all below it */
    GIT_SIGN = 'i', /* such as /objects: a name that can turn its folder into a git folder */
    WAY = 'w',      /* such a glob for the folders above those */
    REPORTED = 'r', /* a folder in which every change is reported */
    QUIET = 'q',    /* a folder in which nothing else is reported */
    SAVED = 's',    /* a folder in which changes are captured for undo */
    SKIPPED = 'k',  /* such as /node_modules: changes there are only counted */
    HOME = 'o',     /* a folder in which refused changes are held, since tools make their own there */
    HIDDEN = 'h',   /* a path whose contents must not be written to the spool */
    HIDDEN_MATCH = 'H', /* a glob for such paths */
};

/* Each change is compared with these many times, so they are listed by their letters. */
static struct item {
    const char *text;
    struct item *next;
} *items[UCHAR_MAX + 1];

void watch_set(const struct frame *frame)
{
    for (size_t i = frame->string_count; i-- > 0;) {
        const char *string = frame->strings[i];
        if (string[0] == '\0')
            continue;
        struct item **list = &items[(unsigned char)string[0]];
        struct item *item = job_allocate(NULL, sizeof *item + strlen(string));
        *item = (struct item){strcpy((char *)(item + 1), string + 1), *list};
        *list = item;
    }
}

static bool ends_part(char next)
{
    return next == '\0' || next == '/';
}

/* The rest of `path` after a folder of this kind that holds it, or NULL. */
static const char *below(char kind, const char *path)
{
    for (const struct item *item = items[(unsigned char)kind]; item != NULL; item = item->next) {
        const char *rest = path, *text = item->text;
        while (*text != '\0' && *text == *rest)
            text++, rest++;
        if (*text == '\0' && ends_part(*rest))
            return rest;
    }
    return NULL;
}

/* The rest of `path` after `name`, or NULL. A * in the name fits any letters of one part. */
static const char *after(const char *name, const char *path, bool any_case)
{
    for (; *name != '\0' && *name != '*'; name++, path++)
        if (*name != (any_case && *path >= 'A' && *path <= 'Z' ? *path - 'A' + 'a' : *path))
            return NULL;
    if (*name == '\0')
        return ends_part(*path) ? path : NULL;
    const char *rest;
    while ((rest = after(name + 1, path, any_case)) == NULL && !ends_part(*path))
        path++;
    return rest;
}

static bool begins_with_name(char kind, const char *path)
{
    for (const struct item *item = items[(unsigned char)kind]; item != NULL; item = item->next) {
        const char *rest = after(item->text, path, kind == NAME || kind == PARENT);
        if (rest != NULL && (kind != PARENT || *rest == '\0'))
            return true;
    }
    return false;
}

static bool has_name(char kind, const char *path)
{
    for (const char *part = path; part != NULL && *part != '\0'; part = strchr(part + 1, '/'))
        if (begins_with_name(kind, part) && (kind != NAME || !begins_with_name(HARMLESS, part)))
            return true;
    return false;
}

/* Whether the call gives a name to a link or a folder, through which other files can be reached. */
static bool names_a_way(const struct change *change)
{
    mode_t first = change->place.mode, second = change->other.mode;
    if (change->action != FILE_RENAME && change->action != FILE_LINK)
        return change->action == FILE_SYMLINK;
    return S_ISLNK(first) || S_ISDIR(first) || S_ISLNK(second) || S_ISDIR(second);
}

static bool fits_glob(char kind, const char *path, int flags)
{
    for (const struct item *item = items[(unsigned char)kind]; item != NULL; item = item->next)
        if (fnmatch(item->text, path, flags | FNM_NOESCAPE | FNM_LEADING_DIR) == 0)
            return true;
    return false;
}

/* Whether the folder that the first `size` bytes of `path` spell has this name. */
static bool holds(const char *path, size_t size, const char *name)
{
    char whole[PATH_MAX];
    struct stat status;
    if (snprintf(whole, sizeof whole, "%.*s/%s", (int)size, path, name) >= PATH_MAX)
        return false; /* git could not open it either */
    return lstat(whole, &status) == 0;
}

/* This is `is_git_folder` of sandbox/gitnames.py. Most folders cost two lookups. */
static bool is_git_folder(const char *path, size_t size)
{
    if (size >= 5 && strncasecmp(path + size - 5, "/.git", 5) == 0)
        return true;
    bool has_head = holds(path, size, "HEAD");
    if (has_head && holds(path, size, "commondir"))
        return true;
    return (has_head || holds(path, size, "worktrees")) && holds(path, size, "objects") &&
           holds(path, size, "refs");
}

/* Whether the change brings anything but a file or a new, empty folder to its place. */
static bool is_odd(const struct change *change)
{
    bool is_odd_other = change->other.mode != 0 && !S_ISREG(change->other.mode);
    if (change->action == FILE_RENAME) /* it may be an exchange */
        return is_odd_other || (change->place.mode != 0 && !S_ISREG(change->place.mode));
    return change->action == FILE_SYMLINK || (change->action == FILE_LINK && is_odd_other);
}

/* `rest` is the part of the place's path below a guarded folder. */
static bool concerns_git(const struct change *change, const struct place *place, const char *rest)
{
    const char *path = place_path(place), *last = strrchr(path, '/');
    size_t size = strlen(path);
    bool odd = is_odd(change);
    bool removes = change->action == FILE_UNLINK || change->action == FILE_RMDIR;
    if (strcasecmp(last, "/.git") == 0 || (odd && is_git_folder(path, size)))
        return true;
    for (const struct item *item = items[GIT_SIGN]; item != NULL; item = item->next)
        if ((odd || place->mode == 0) && strcasecmp(last, item->text) == 0)
            return true;
    while (size-- > (size_t)(rest - path))
        if (path[size] == '/' && is_git_folder(path, size))
            return odd || !fits_glob(GIT_FREE, path + size + 1, FNM_PATHNAME) ||
                   (removes && holds(path, size, "gitdir")); /* its worktree may be out of sight */
    return false;
}

/* Whether a new link's text may lead out of the guarded folder, where `rest` is the link's path. */
static bool may_lead_out(const char *text, const char *rest)
{
    for (const char *up = strstr(text, ".."); up != NULL && rest != NULL; up = strstr(up + 2, ".."))
        rest = *rest != '\0' ? strchr(rest + 1, '/') : NULL;
    return text[0] == '/' || rest == NULL;
}

static bool may_be_protected(const struct change *change, const struct place *place)
{
    const char *path = place_path(place), *rest = below(GUARDED, path);
    if (rest == NULL)
        return false;
    enum file_action action = change->action;
    bool moves_mount = place->is_mount && (action == FILE_RMDIR || action == FILE_RENAME);
    if (place->read_only || moves_mount || below(PATH, path))
        return true;
    if (place->is_vague || fits_glob(MATCH, path, 0))
        return true;
    for (const struct item *item = items[WAY]; item != NULL; item = item->next)
        if (names_a_way(change) && fnmatch(item->text, path, FNM_NOESCAPE) == 0)
            return true;
    if (calls_stepping && action == FILE_RMDIR) /* its last files may be staged for removal */
        return true;
    if (names_a_way(change) && has_name(PARENT, rest) && !has_name(EXEMPT, rest))
        return true;
    if (has_name(NAME, rest) && !has_name(EXEMPT, rest))
        return true;
    if (action == FILE_SYMLINK && may_lead_out(change->other.path, rest))
        return true; /* it may lead to a repository that nobody has reviewed */
    return concerns_git(change, place, rest);
}

static bool is_guarded(const char *path)
{
    const char *rest = below(GUARDED, path);
    return rest != NULL && !has_name(EXEMPT, rest);
}

static enum interest interest_in(const struct change *change, const struct place *place)
{
    bool is_refused = place->read_only || (place->is_mount && change->action == FILE_RMDIR);
    if (may_be_protected(change, place) || (is_refused && below(HOME, place->path)))
        return INTEREST_GUARD;
    if (change->is_futile || change->action == FILE_LOOK)
        return INTEREST_NONE;
    bool is_reported = place->read_only || below(REPORTED, place->path) || !below(QUIET, place->path);
    return is_reported ? INTEREST_REPORT : INTEREST_NONE;
}

/* Nobody has looked at the names in a folder that comes from elsewhere. */
static bool brings_folder(const struct place *source, const struct place *target)
{
    const char *from = place_path(source), *to = place_path(target);
    return S_ISDIR(source->mode) && ((is_guarded(to) && !is_guarded(from)) ||
                                     (below(GUARDED, to) != NULL && below(GUARDED, from) == NULL));
}

/* The broker asks about `rm -rf .git` before any history goes. That is no boundary, so a process
 * is taken for git by its name. */
static bool may_remove_history(const struct change *change)
{
    const char *path = place_path(&change->place);
    const char *rest = change->action == FILE_UNLINK ? below(GUARDED, path) : NULL;
    if (rest == NULL || strncmp(rest, "/.git/", 6) != 0 || strstr(rest, ".lock") != NULL)
        return false;
    char name[4];
    int fd = openat(proc_folder(change->thread), "comm", O_RDONLY | O_CLOEXEC);
    bool is_git = fd >= 0 && read(fd, name, sizeof name) == 4 && memcmp(name, "git\n", 4) == 0;
    if (fd >= 0)
        close(fd);
    return !is_git;
}

enum interest watch_interest(const struct change *change)
{
    if (change->action == FILE_EXEC || change->action == FILE_EXIT || may_remove_history(change))
        return INTEREST_GUARD;
    enum interest first = interest_in(change, &change->place), second = INTEREST_NONE;
    if (change->action == FILE_RENAME) {
        second = interest_in(change, &change->other);
        if (brings_folder(&change->place, &change->other) ||
            (change->flags & EXCHANGE && brings_folder(&change->other, &change->place)))
            return INTEREST_GUARD;
    }
    /* A second name would be a way to write to a protected file. */
    if (change->action == FILE_LINK && may_be_protected(change, &change->other))
        return INTEREST_GUARD;
    return first > second ? first : second;
}

bool watch_may_be_hidden(const char *path, const struct stat *status)
{
    bool has_other_names = S_ISREG(status->st_mode) && status->st_nlink > 1;
    size_t size = strlen(path);
    for (const struct item *item = items[HIDDEN]; item != NULL; item = item->next)
        if (has_other_names || (strncmp(item->text, path, size) == 0 && item->text[size] == '/'))
            return true;
    return below(HIDDEN, path) != NULL || fits_glob(HIDDEN_MATCH, path, 0);
}

bool watch_guards(const char *path)
{
    return below(GUARDED, path) != NULL;
}

enum zone watch_zone(const char *path)
{
    const char *rest = below(SAVED, path);
    return rest == NULL ? ZONE_OUTSIDE : has_name(SKIPPED, rest) ? ZONE_SKIPPED : ZONE_SAVED;
}
