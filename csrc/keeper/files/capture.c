/* Saving what a call is about to destroy, without waiting for the broker.
 *
 * A small file is copied to the spool, which the broker reads later. Keeping the file open
 * instead would be no snapshot, since another link or an open descriptor could still change it. */
#include "files.h"
#include "kernel.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define AGAIN_NS 10000000 /* well below the quiet time in open_writers.c */

enum { SEEK_TO_HOLE = 4 };
/* The numbers of a CHANGE frame. Those from ZONE on come once for each of the two paths. */
enum { THREAD = 1, TICKET, TIME, ACTION, FLAGS, AGAIN, FIRST_PLACE };
enum { ZONE, MODE, INODE, LINKS, SIZE, MTIME, SPOOLED_AT, PLACE_NUMBERS };

/* The change that capture_finish is to report. */
static int64_t numbers[TIME + CHANGE_NUMBERS];
_Static_assert(TIME + CHANGE_NUMBERS == FIRST_PLACE + 2 * PLACE_NUMBERS, "a change has these");
static char *paths[2];
static bool is_due;
static struct {
    char path[PATH_MAX];
    int64_t ticket, until;
} opened; /* the file that was last opened for writing */

static const char *in_parent(const char *path, char *into)
{
    size_t size = (size_t)(strrchr(path, '/') - path);
    memcpy(into, path, size);
    strcpy(into + size, "/.");
    return into;
}

static bool is_denied(const char *path)
{
    return access(path, W_OK) < 0 && errno == EACCES;
}

static bool holds_anything(const char *path)
{
    DIR *folder = opendir(path);
    int count = 0;
    while (folder != NULL && count < 3 && readdir(folder) != NULL)
        count++;
    if (folder != NULL)
        closedir(folder);
    return count == 3; /* two are . and .. */
}

static bool rename_will_fail(const struct change *change)
{
    static char parents[2][PATH_MAX + 2];
    const struct place *from = &change->place, *to = &change->other;
    size_t size = strlen(from->path);
    /* Renaming "." always fails, and with EXDEV if the two folders are on different mounts. */
    if (to->read_only || from->is_mount || to->denied ||
        (rename(in_parent(from->path, parents[0]), in_parent(to->path, parents[1])) < 0 &&
         errno == EXDEV))
        return true;
    if (strncmp(from->path, to->path, size) == 0 && (to->path[size] == '/' || !to->path[size]))
        return true;
    if (change->flags & EXCHANGE)
        return to->mode == 0;
    if (to->mode == 0)
        return false;
    return change->flags & NO_REPLACE || S_ISDIR(from->mode) != S_ISDIR(to->mode) ||
           (S_ISDIR(to->mode) && holds_anything(to->path));
}

/* The usual failures. Waiting for each call's result would double the stops. */
static bool will_fail(const struct change *change)
{
    const struct place *place = &change->place;
    if (place->read_only)
        return true;
    if (change->action == FILE_CHMOD)
        return S_ISLNK(place->mode) || (place->mode & 07777) == (change->mode & 07777);
    if (change->action == FILE_WRITE && place->mode != 0)
        return is_denied(place->path);
    if (place->denied)
        return true;
    if (change->action == FILE_RMDIR)
        return place->is_mount || holds_anything(place->path);
    if (change->action == FILE_LINK)
        return change->other.mode != 0 && S_ISDIR(change->other.mode);
    return change->action == FILE_RENAME && rename_will_fail(change);
}

/* Whether it has holes or a user's extended attributes, for which the spool has no place. */
static bool is_unusual(int file, const char *path, const struct stat *status)
{
    char names[1024];
    bool is_file = S_ISREG(status->st_mode);
    if (is_file && status->st_blocks * 512 < status->st_size &&
        lseek(file, 0, SEEK_TO_HOLE) < status->st_size)
        return true;
    ssize_t size =
        is_file ? flistxattr(file, names, sizeof names) : llistxattr(path, names, sizeof names);
    for (ssize_t at = 0; at < size; at += (ssize_t)strlen(names + at) + 1)
        if (strncmp(names + at, "user.", 5) == 0)
            return true;
    return size < 0 && errno == ERANGE;
}

/* Fill in the numbers for what is at a place. False if the broker must look for itself. */
static bool describe(const struct place *place, bool is_lost, int64_t *row)
{
    row[SPOOLED_AT] = -1;
    if (place->mode == 0 || row[ZONE] != ZONE_SAVED)
        return true;
    bool is_read = is_lost && S_ISREG(place->mode);
    int file = open_real(place->path, O_NOFOLLOW | (is_read ? O_NONBLOCK | O_NOCTTY : O_PATH));
    struct stat status;
    bool done = file >= 0 && fstat(file, &status) == 0 && !watch_may_be_hidden(place->path, &status);
    if (done) {
        row[MODE] = status.st_mode;
        row[INODE] = (int64_t)(status.st_ino & INT64_MAX);
        row[LINKS] = (int64_t)status.st_nlink;
        row[SIZE] = status.st_size;
        row[MTIME] = (int64_t)((uint64_t)status.st_mtim.tv_sec * 1000000000 +
                                   (uint64_t)status.st_mtim.tv_nsec);
    }
    done = done && !(is_lost && is_unusual(file, place->path, &status));
    if (done && ((is_lost && S_ISREG(status.st_mode)) || S_ISLNK(status.st_mode)))
        done = (row[SPOOLED_AT] = spool_add(file, &status)) >= 0;
    if (file >= 0)
        close(file);
    return done;
}

/* Whether this may be SQLite's open. The broker must be watching the file for other writers before
 * that goes on (see undo/sharing.py). */
static bool is_database(const struct change *change, const int64_t *row)
{
    return change->action == FILE_WRITE && (change->flags & (O_RDWR | O_TRUNC)) == O_RDWR &&
           row[SIZE] > 0 && row[SIZE] % 512 == 0;
}

/* Whether one program goes on with the file that it has just opened, as a loop with >> does, or
 * tar when it sets the mode. */
static bool is_soon(const struct call *call, int64_t now)
{
    return now < opened.until && opened.ticket == call->ticket && trace_tickets() == call->ticket;
}

static bool is_again(const struct call *call, const struct change *change, int64_t now)
{
    bool writes = change->action == FILE_WRITE;
    bool again = (writes || change->action == FILE_CHMOD) && change->place.mode != 0 &&
                 is_soon(call, now) && strcmp(opened.path, change->place.path) == 0;
    if (writes)
        strcpy(opened.path, change->place.path);
    opened.ticket = call->ticket;
    opened.until = writes || again ? now + AGAIN_NS : 0;
    return again;
}

bool capture_covers(const struct call *call, const struct change *change)
{
    return change->form == FORM_FCHMOD && is_soon(call, capture_clock()) &&
           strcmp(change->place.path, opened.path) == 0;
}

void capture_interrupt(void)
{
    opened.until = 0;
}

static struct frame make_frame(void)
{
    return (struct frame){.kind = FRAME_CHANGE,
                          .numbers = numbers,
                          .number_count = sizeof numbers / sizeof *numbers,
                          .strings = paths,
                          .string_count = 2};
}

bool capture_change(struct call *call, const struct change *change,
                    void (*hold)(struct call *, struct frame *))
{
    int64_t *first = numbers + FIRST_PLACE, *second = first + PLACE_NUMBERS;
    bool renames = change->action == FILE_RENAME;
    if (change->action >= FILE_LOOK || change->is_futile || change->place.is_stray)
        return false;
    memset(numbers, 0, sizeof numbers);
    paths[0] = place_path(&change->place);
    paths[1] = renames ? place_path(&change->other) : "";
    first[ZONE] = watch_zone(paths[0]);
    second[ZONE] = renames ? watch_zone(paths[1]) : ZONE_OUTSIDE;
    bool is_deep = change->place.deep != NULL || change->other.deep != NULL;
    if ((first[ZONE] == ZONE_OUTSIDE && second[ZONE] == ZONE_OUTSIDE) ||
        (!is_deep && will_fail(change)))
        return false;
    if (change->place.is_vague || (renames && change->other.is_vague)) {
        call_fail(call, ENAMETOOLONG); /* what has no name could be neither saved nor logged */
        return true;
    }
    numbers[THREAD] = call->pid;
    numbers[TICKET] = call->ticket;
    numbers[TIME] = capture_clock();
    numbers[ACTION] = change->action;
    numbers[FLAGS] = (uint32_t)change->flags;
    if (is_deep)
        capture_interrupt();
    else
        numbers[AGAIN] = is_again(call, change, numbers[TIME]);
    writers_expect();

    /* A rename that leaves the saved folders loses its source, and only the broker walks one. */
    bool is_simple = !renames || first[ZONE] == second[ZONE];
    bool loses_first = !renames && change->action != FILE_CHMOD && !numbers[AGAIN];
    bool is_spooled = first[ZONE] == ZONE_SAVED && !numbers[AGAIN];
    bool is_ready = !is_spooled || (spool_begin() && !is_deep);
    is_due = is_simple && is_ready && describe(&change->place, loses_first, first) &&
             describe(&change->other, !(change->flags & EXCHANGE), second) &&
             (!is_spooled || (!is_database(change, first) && spool_commit(numbers + TIME, paths)));
    if (is_due)
        return false;
    first[SPOOLED_AT] = spool_used_up();
    struct frame question = make_frame();
    hold(call, &question);
    return true;
}

void capture_finish(void)
{
    struct frame frame = make_frame();
    if (is_due)
        report_joined(&frame, TIME);
    is_due = false;
}
