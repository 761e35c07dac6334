/* Stops at the calls that ask after a process, or take over a lock file or a socket.
 * A sandbox has pids of its own, so a server outside would seem to be dead. Only the
 * broker can tell that it lives. No answer of the broker's lets a signal out. */
#include "pids.h"

#include "../network/network.h"

#include <ctype.h>
#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_PIDS (1 << 22)
#define NO_SIGNAL (-1)

enum { NOTE_ASKED = 1 };
enum subject { ABOUT_PROCESS, ABOUT_LOCK, ABOUT_POSTGRES };

static struct frame *question(enum subject subject, int64_t first, int64_t second, const char *path)
{
    static int64_t numbers[6];
    static char *strings[1];
    static struct frame frame;
    numbers[3] = subject, numbers[4] = first, numbers[5] = second;
    strings[0] = (char *)path;
    frame = (struct frame){FRAME_PIDS, 6, 1, 0, numbers, strings, NULL};
    return &frame;
}

static void read_start(int folder, const char *name, char *text, size_t room)
{
    int fd = openat(folder, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
    ssize_t size = fd >= 0 ? read(fd, text, room - 1) : 0;
    text[size > 0 ? size : 0] = '\0';
    if (fd >= 0)
        close(fd);
}

/* False for a process of this sandbox, and for one that has ended since the job began. */
static bool may_be_outside(long pid)
{
    char last[16];
    if (pid <= 1 || pid >= MOST_PIDS || kill((pid_t)pid, 0) == 0)
        return false;
    if (errno == EPERM || pid < getpid()) /* Landlock shares the machine's pids. */
        return true;
    read_start(AT_FDCWD, "/proc/sys/kernel/ns_last_pid", last, sizeof last);
    return pid > atol(last);
}

/* With a third number, the reply's errno is the call's result even if it is 0. */
static void on_process(struct call *call, const struct frame *reply)
{
    if (reply->number_count > 2)
        call_fail(call, (int)reply->numbers[1]);
    else
        call_resume(call);
}

static void stop_process(struct call *call, long pid, int signal)
{
    if (pid > -MOST_PIDS && may_be_outside(labs(pid)))
        call_hold(call, question(ABOUT_PROCESS, pid, signal, ""), on_process);
    else
        call_resume(call);
}

/* A group goes by its leader, unless it has members here. */
void pids_stop_kill(struct call *call)
{
    long pid = (int32_t)call->arguments[0];
    int signal = (int32_t)call->arguments[1];
    if (signal < 0 || (pid < 0 && kill((pid_t)pid, 0) == 0))
        call_resume(call);
    else
        stop_process(call, pid, signal);
}

void pids_stop_pidfd(struct call *call)
{
    long pid = (int32_t)call->arguments[0];
    stop_process(call, pid > 0 ? pid : 0, NO_SIGNAL);
}

static bool ends_with(const char *name, const char *end)
{
    return strlen(name) >= strlen(end) && strcasecmp(name + strlen(name) - strlen(end), end) == 0;
}

/* The pid that a lock names, or 0. A file begins with it or has it in JSON. A link ends with it. */
static long named_pid(const struct place *place)
{
    char text[256] = "", *start = text, *end;
    if (!ends_with(place->name, "pid") && !ends_with(place->name, "lock"))
        return 0;
    if (S_ISREG(place->mode)) {
        read_start(place->parent, place->name, text, sizeof text);
        if (text[0] == '{' && (end = strstr(text, "\"pid\":")) != NULL)
            return strtol(end + strlen("\"pid\":"), NULL, 10);
    } else if (S_ISLNK(place->mode) && readlinkat(place->parent, place->name, text, sizeof text - 1) > 0) {
        for (start += strlen(text); start > text && isdigit((unsigned char)start[-1]);)
            start--;
    }
    long pid = strtol(start, &end, 10);
    return *end == '\0' || isspace((unsigned char)*end) ? pid : 0;
}

static void on_lock(struct call *call, const struct frame *reply)
{
    call->notes[NOTE_ASKED] = true;
    if (reply->numbers[1] != 0)
        call_fail(call, (int)reply->numbers[1]);
    else
        call->kind->handle(call);
}

/* A server of this sandbox that is just ending can seem foreign once. */
static bool is_foreign_socket(const struct place *place)
{
    return S_ISSOCK(place->mode) && unix_file_is_foreign(place->path, false) &&
           unix_file_is_foreign(place->path, false);
}

static bool stop_lock(struct call *call, const struct place *place)
{
    struct stat file;
    if (place->mode == 0 || place->read_only || place->deep != NULL)
        return false;
    long pid = named_pid(place);
    if (!(may_be_outside(pid) || is_foreign_socket(place)) ||
        fstatat(place->parent, place->name, &file, AT_SYMLINK_NOFOLLOW) < 0)
        return false;
    call_hold(call, question(ABOUT_LOCK, pid, file.st_ctime, place->path), on_lock);
    return true;
}

/* PostgreSQL is about to add a line to its lock file. */
static bool stop_postgres(struct call *call, const struct change *change)
{
    const struct place *place = &change->place;
    if (strcmp(place->name, "postmaster.pid") != 0 || place->file < 0 || place->read_only ||
        watch_interest(change) == INTEREST_GUARD)
        return false;
    struct frame *frame = question(ABOUT_POSTGRES, 0, 0, "");
    frame->fds = (int[]){place->file, place->parent}, frame->fd_count = 2;
    call_hold(call, frame, on_lock);
    return true;
}

bool pids_stop_lock(struct call *call, const struct change *change)
{
    if (!files_in_sandbox || change->is_futile || change->is_blind || call->notes[NOTE_ASKED])
        return false;
    switch (change->action) {
    case FILE_WRITE:
        return change->flags & O_TRUNC ? stop_lock(call, &change->place) : stop_postgres(call, change);
    case FILE_RENAME:
        return stop_lock(call, &change->other) || stop_lock(call, &change->place);
    default:
        return change->action == FILE_UNLINK && stop_lock(call, &change->place);
    }
}
