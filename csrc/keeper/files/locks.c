/* Git writes a new config to config.lock, and renames that into place. The broker reviews the
 * rename of a job's own lock. Nobody reviews that of a git outside, so its lock must stay its own. */
#include "files.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define KEPT 16
#define STALE_SECONDS 5 /* git holds a lock for milliseconds */

/* The job's latest locks. They stay open, so that no other file gets their inode numbers. */
static int own[KEPT];
static size_t count;

static bool is_lock(const struct place *place)
{
    const char *name = strrchr(place_path(place), '/');
    return name != NULL && (!strcmp(name, "/config.lock") || !strcmp(name, "/config.worktree.lock")) &&
           faccessat(place->parent, "HEAD", F_OK, 0) == 0;
}

void locks_note(const struct place *place)
{
    if (!is_lock(place))
        return;
    int *slot = &own[count++ % KEPT];
    if (count > KEPT)
        close(*slot);
    *slot = openat(place->parent, place->name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
}

static bool is_foreign(const struct place *place, bool removes)
{
    struct stat lock, kept;
    if (!S_ISREG(place->mode) || !is_lock(place))
        return false;
    if (fstatat(place->parent, place->name, &lock, AT_SYMLINK_NOFOLLOW) < 0)
        return true; /* It has just become the config. */
    for (size_t i = 0; i < count && i < KEPT; i++)
        if (fstat(own[i], &kept) == 0 && kept.st_ino == lock.st_ino && kept.st_dev == lock.st_dev)
            return false;
    return !removes || time(NULL) - lock.st_ctime < STALE_SECONDS;
}

const struct place *locks_foreign(const struct change *change)
{
    if (change->is_futile)
        return NULL;
    if (is_foreign(&change->place, change->action == FILE_UNLINK))
        return &change->place;
    return is_foreign(&change->other, false) ? &change->other : NULL;
}

bool locks_busy(const struct change *change)
{
    const struct place *place = &change->place;
    struct stat lock;
    if (change->action != FILE_WRITE || !is_lock(place) || !watch_guards(place_path(place)))
        return false;
    if (fstatat(place->parent, place->name, &lock, AT_SYMLINK_NOFOLLOW) < 0)
        return errno == ENOENT;
    time_t age = time(NULL) - lock.st_ctime;
    return S_ISREG(lock.st_mode) && age >= -1 && age < STALE_SECONDS;
}
