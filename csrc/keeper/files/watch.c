/* Which changes the broker wants to hear of, and which it wants to see first. */
#include "files.h"

#include <fnmatch.h>
#include <string.h>
#include <sys/stat.h>

/* The first letter of each string in a WATCH frame. */
enum {
    GUARDED = 'g',  /* a folder in which changes to what may be protected are held */
    NAME = 'n',     /* such as /.envrc: this may be protected, with all below it */
    HARMLESS = 'a', /* such as /.claude/rules: the name that this begins with does not count here */
    PARENT = 'l',   /* such as /.github: a link or a folder that takes this name may be protected */
    ENTRY = 'e',    /* such as /.git: this may be, but what is below it is not */
    EXEMPT = 'x',   /* such as /node_modules: no name below this counts */
    PATH = 'p',     /* a whole path that may be protected, with all below it */
    MATCH = 'm',    /* a glob for such paths, in which * takes slashes too */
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
        if (rest != NULL && ((kind != ENTRY && kind != PARENT) || *rest == '\0'))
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

static bool fits_glob(char kind, const char *path)
{
    for (const struct item *item = items[(unsigned char)kind]; item != NULL; item = item->next)
        if (fnmatch(item->text, path, FNM_NOESCAPE | FNM_LEADING_DIR) == 0)
            return true;
    return false;
}

/* Git writes its objects, references and index all the time, and none of those names a program. */
static bool is_gits_own(const char *path, bool moves_folder)
{
    static const char *const names[] = {"/config", "/config.worktree", "/commondir", "/gitdir",
                                        "/hooks"};
    const char *inside = strstr(path, "/.git/");
    if (inside == NULL)
        return false;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        if (strcmp(strrchr(path, '/'), names[i]) == 0)
            return true;
    return moves_folder || strstr(inside, "/hooks/") != NULL;
}

static bool may_be_protected(const struct change *change, const struct place *place)
{
    const char *path = place_path(place), *rest = below(GUARDED, path);
    if (rest == NULL)
        return false;
    enum file_action action = change->action;
    if (place->read_only || (place->is_mount && action == FILE_RMDIR) || below(PATH, path))
        return true;
    if (place->is_vague || fits_glob(MATCH, path))
        return true;
    if (calls_stepping && action == FILE_RMDIR) /* its last files may be staged for removal */
        return true;
    if (names_a_way(change) && has_name(PARENT, rest) && !has_name(EXEMPT, rest))
        return true;
    bool moves_folder = action == FILE_SYMLINK || (action == FILE_RENAME && change->place.mode != 0 &&
                                                   !S_ISREG(change->place.mode));
    return (has_name(NAME, rest) || has_name(ENTRY, rest) || is_gits_own(path, moves_folder)) &&
           !has_name(EXEMPT, rest);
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

enum interest watch_interest(const struct change *change)
{
    if (change->action == FILE_EXEC || change->action == FILE_EXIT)
        return INTEREST_GUARD;
    enum interest first = interest_in(change, &change->place), second = INTEREST_NONE;
    if (change->action == FILE_RENAME) {
        second = interest_in(change, &change->other);
        /* Nobody has looked at the names in a folder that comes from elsewhere. */
        if (S_ISDIR(change->place.mode) && is_guarded(place_path(&change->other)) &&
            !is_guarded(place_path(&change->place)))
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
    return below(HIDDEN, path) != NULL || fits_glob(HIDDEN_MATCH, path);
}

enum zone watch_zone(const char *path)
{
    const char *rest = below(SAVED, path);
    return rest == NULL ? ZONE_OUTSIDE : has_name(SKIPPED, rest) ? ZONE_SKIPPED : ZONE_SAVED;
}
