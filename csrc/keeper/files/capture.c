/* Saving what a call is about to destroy, without waiting for the broker.
 *
 * A small file is copied to a spool in memory, which the broker reads later. Keeping the file open
 * instead would be no snapshot, since another link or an open descriptor could still change it. */
#include "files.h"
#include "kernel.h"

#include <dirent.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SMALL_FILE (256 << 10)
#define SPOOL_SIZE (1 << 20)
#define AGAIN_NS 10000000 /* well below the quiet time in open_writers.c */

enum { CLOSE_SPOOL_ON_EXEC = 1 };
enum { NO_REPLACE = 1, EXCHANGE = 2 }; /* the flags of renameat2 */
/* The numbers of a CHANGE frame. Those from ZONE on come once for each of the two paths. */
enum { THREAD = 1, TICKET, TIME, ACTION, FLAGS, AGAIN, FIRST_PLACE };
enum { ZONE, MODE, INODE, LINKS, SIZE, MTIME, SPOOLED_AT, PLACE_NUMBERS };

static int spool = -1;
static bool spool_is_sent;
static int64_t spooled;
/* The change that capture_finish is to report, and the contents that it is to add to the spool. */
static int64_t numbers[FIRST_PLACE + 2 * PLACE_NUMBERS];
static char *paths[2], contents[2 * SMALL_FILE];
static size_t content_size;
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

static bool make_room(void)
{
    if (spool >= 0 && spooled < SPOOL_SIZE)
        return true;
    if (spool >= 0)
        close(spool);
    spool = (int)syscall(SYS_memfd_create, "spool", CLOSE_SPOOL_ON_EXEC);
    spool_is_sent = false;
    spooled = 0;
    return spool >= 0;
}

static bool copy(int file, const struct stat *status)
{
    char *into = contents + content_size;
    if (status->st_size > SMALL_FILE)
        return false;
    ssize_t copied = S_ISREG(status->st_mode) ? read(file, into, (size_t)status->st_size)
                                              : readlinkat(file, "", into, PATH_MAX);
    content_size += copied > 0 ? (size_t)copied : 0;
    return copied == status->st_size;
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
    bool done = file >= 0 && fstat(file, &status) == 0;
    if (done) {
        row[MODE] = status.st_mode;
        row[INODE] = (int64_t)(status.st_ino & INT64_MAX);
        row[LINKS] = (int64_t)status.st_nlink;
        row[SIZE] = status.st_size;
        row[MTIME] = (int64_t)((uint64_t)status.st_mtim.tv_sec * 1000000000 +
                                   (uint64_t)status.st_mtim.tv_nsec);
    }
    if (done && ((is_lost && S_ISREG(status.st_mode)) || S_ISLNK(status.st_mode))) {
        row[SPOOLED_AT] = spooled + (int64_t)content_size;
        done = copy(file, &status);
    }
    if (file >= 0)
        close(file);
    return done;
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

bool capture_covers(const struct call *call)
{
    static char path[PATH_MAX];
    char link[16];
    if (call->kind->detail != FORM_FCHMOD || !is_soon(call, capture_clock()))
        return false;
    proc_spell(link, "fd/", (int)call->arguments[0]);
    ssize_t size = readlinkat(proc_folder(call->pid), link, path, sizeof path - 1);
    path[size > 0 ? size : 0] = '\0';
    return strcmp(path, opened.path) == 0;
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
                          .string_count = 2,
                          .fds = &spool};
}

bool capture_change(struct call *call, const struct change *change)
{
    int64_t *first = numbers + FIRST_PLACE, *second = first + PLACE_NUMBERS;
    bool renames = change->action == FILE_RENAME;
    if (change->action >= FILE_LOOK || change->is_futile)
        return false;
    memset(numbers, 0, sizeof numbers);
    first[ZONE] = watch_zone(change->place.path);
    second[ZONE] = renames ? watch_zone(change->other.path) : ZONE_OUTSIDE;
    if ((first[ZONE] == ZONE_OUTSIDE && second[ZONE] == ZONE_OUTSIDE) || will_fail(change))
        return false;
    numbers[THREAD] = call->pid;
    numbers[TICKET] = call->ticket;
    numbers[TIME] = capture_clock();
    numbers[ACTION] = change->action;
    numbers[FLAGS] = (uint32_t)change->flags;
    numbers[AGAIN] = is_again(call, change, numbers[TIME]);
    writers_expect();

    /* A rename that leaves the saved folders loses its source, and only the broker walks one. */
    bool is_simple = !renames || first[ZONE] == second[ZONE];
    bool loses_first = !renames && change->action != FILE_CHMOD && !numbers[AGAIN];
    paths[0] = (char *)change->place.path;
    paths[1] = renames ? (char *)change->other.path : "";
    content_size = 0;
    is_due = is_simple && make_room() && describe(&change->place, loses_first, first) &&
             describe(&change->other, !(change->flags & EXCHANGE), second);
    if (is_due)
        return false;
    struct frame question = make_frame();
    call_hold(call, &question, NULL);
    return true;
}

void capture_finish(void)
{
    struct frame frame = make_frame();
    if (!is_due)
        return;
    is_due = false;
    /* If this falls short, the broker finds too few bytes, and records the file as unsaved. */
    if (content_size > 0 && write(spool, contents, content_size) < (ssize_t)content_size)
        spooled = SPOOL_SIZE;
    spooled += (int64_t)content_size;
    frame.fd_count = spooled > 0 && !spool_is_sent;
    spool_is_sent |= frame.fd_count > 0;
    report_joined(&frame, TIME);
}
