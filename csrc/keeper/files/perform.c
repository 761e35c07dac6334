/* Making a change in a thread's place. The kernel gets only the keeper's own descriptors and
 * names, so the change that is made is the one that was checked.
 *
 * The keeper has the thread's user, mounts and Landlock rules, since the sandbox allows no new user
 * namespace. What else belongs to the thread is handled here: its umask, limits and terminal. */
#include "files.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/wait.h>
#include <unistd.h>

#define PTY_MAJOR 136

enum { NOTE_OPENS, NOTE_CLOSES_ON_EXEC };

static char subject[32]; /* a path to the existing file that is to be opened, changed or linked */
static int open_flags;

static bool opens(const struct change *change)
{
    return change->action == FILE_WRITE && change->form != FORM_TRUNCATE;
}

static int act(const struct change *change)
{
    const struct place *place = &change->place, *other = &change->other;
    mode_t mode = (mode_t)change->mode;
    switch (change->action) {
    case FILE_WRITE:
        if (!opens(change))
            return truncate(subject, (off_t)change->extra);
        if (place->mode == 0)
            return openat(place->parent, place->name, open_flags | O_EXCL, mode);
        return openat(AT_FDCWD, subject, open_flags & ~O_NOFOLLOW, mode);
    case FILE_UNLINK:
    case FILE_RMDIR:
        return unlinkat(place->parent, place->name,
                        (int)change->flags | (change->action == FILE_RMDIR ? AT_REMOVEDIR : 0));
    case FILE_RENAME:
        return (int)syscall(SYS_renameat2, place->parent, place->name, other->parent, other->name,
                            (unsigned)change->flags);
    case FILE_LINK:
        return linkat(AT_FDCWD, subject, place->parent, place->name, AT_SYMLINK_FOLLOW);
    case FILE_SYMLINK:
        return symlinkat(other->path, place->parent, place->name);
    case FILE_MKDIR:
        return mkdirat(place->parent, place->name, mode);
    case FILE_MKNOD:
        return mknodat(place->parent, place->name, mode, (dev_t)change->extra);
    default:
        return chmod(subject, mode);
    }
}

/* A call that was going to fail has not been checked, so it must not be tried. */
static int foreseen_error(const struct change *change)
{
    const struct place *place = &change->place;
    bool may_create = change->action == FILE_WRITE && change->flags & O_CREAT;
    bool has_other = change->action == FILE_LINK || change->action == FILE_RENAME;
    if (place->mode == 0 && place->error != ENOENT)
        return place->error;
    if (has_other && change->other.mode == 0 &&
        (change->action == FILE_LINK || change->other.error != ENOENT))
        return change->other.error;
    if ((change->action >= FILE_LINK && change->action <= FILE_MKNOD) ||
        (may_create && change->flags & O_EXCL))
        return place->mode != 0 ? EEXIST : 0;
    if (place->mode == 0)
        return may_create ? 0 : place->error;
    if (change->action == FILE_UNLINK && S_ISDIR(place->mode))
        return EISDIR;
    if (change->action == FILE_RMDIR && !S_ISDIR(place->mode))
        return ENOTDIR;
    if (change->action == FILE_RMDIR && place->has_dots)
        return ENOTEMPTY;
    return change->action == FILE_CHMOD && S_ISLNK(place->mode) ? EOPNOTSUPP : 0;
}

/* Returns the call's value, or minus its errno. */
static int act_for(const struct call *call, const struct change *change)
{
    int result, status;
    if (tracee_find(call->pid)->domain == NULL)
        return (result = act(change)) < 0 ? -errno : result;
    int slot = opens(change) ? open_folder(AT_FDCWD, "/") : -1;
    pid_t deputy = opens(change) && slot < 0 ? -1 : deputy_start(call, act, change, slot);
    int error = deputy < 0 || waitpid(deputy, &status, 0) < 0 ? errno : deputy_error(status);
    if (error != 0 && slot >= 0)
        close(slot);
    return error != 0 ? -error : slot >= 0 ? slot : 0;
}

static bool exceeds_limit(const struct call *call, const struct change *change, off_t size)
{
    struct rlimit limit;
    if ((off_t)change->extra <= size || prlimit(call->pid, RLIMIT_FSIZE, NULL, &limit) < 0 ||
        change->extra <= limit.rlim_cur)
        return false;
    syscall(SYS_tkill, call->pid, SIGXFSZ);
    return true;
}

/* Returns 0, or the errno if the thread could not take the descriptor. The keeper's copy is closed
 * before the thread goes on, or else a lock on the file could outlast the thread's own close. */
static int give(const struct call *call, int fd, bool closes_on_exec)
{
    int given = listener_give(call, fd, closes_on_exec), error = given < 0 ? errno : 0;
    close(fd);
    if (given >= 0)
        listener_answer(call, given);
    return error;
}

static void finish(struct call *call, int error)
{
    if (error != 0)
        call_fail(call, error);
    else
        call_end(call);
}

static void leave_to_deputy(struct call *call, const struct change *change)
{
    open_flags = (int)change->flags | O_NOCTTY | O_CLOEXEC;
    call->notes[NOTE_OPENS] = opens(change);
    call->notes[NOTE_CLOSES_ON_EXEC] = change->flags & O_CLOEXEC;
    call->slot = fcntl(change->place.file, F_DUPFD_CLOEXEC, 0);
    proc_spell(subject, "/proc/self/fd/", call->slot);
    if (call->slot >= 0 &&
        (call->deputy = deputy_start(call, act, change, opens(change) ? call->slot : -1)) > 0) {
        trace_enter(tracee_find(call->pid), BLOCKED);
        return;
    }
    int error = errno;
    close(call->slot);
    call_fail(call, error);
}

static pid_t ended;
static int ended_error;

static void answer_if_ended(struct tracee *tracee)
{
    struct call *call = tracee->call;
    if (tracee->state != BLOCKED || call->deputy != ended)
        return;
    call->deputy = 0;
    trace_enter(tracee, RUNNING);
    bool gives = ended_error == 0 && call->notes[NOTE_OPENS];
    if (!gives)
        close(call->slot);
    if ((tracee->gave_up = ended_error == EINTR))
        call_restart(call, RESTART);
    else if (gives)
        finish(call, give(call, call->slot, call->notes[NOTE_CLOSES_ON_EXEC]));
    else
        call_fail(call, ended_error);
}

void perform_deputy_ended(pid_t pid, int status)
{
    ended = pid;
    ended_error = deputy_error(status);
    if (trace_is_waiting())
        tracees_visit(answer_if_ended);
}

/* Put the terminal `device` at the descriptor `slot`, if the process has it open. */
static bool borrow_terminal(pid_t pid, dev_t device, int slot)
{
    char path[32];
    strcpy(proc_spell(path, "/proc/", pid), "/fd");
    DIR *folder = opendir(path);
    bool found = false;
    for (struct dirent *entry; folder != NULL && !found && (entry = readdir(folder)) != NULL;) {
        struct stat status;
        int file = openat(dirfd(folder), entry->d_name, O_PATH | O_CLOEXEC);
        if (file < 0)
            continue;
        found = fstat(file, &status) == 0 && S_ISCHR(status.st_mode) && status.st_rdev == device &&
                dup3(file, slot, O_CLOEXEC) >= 0;
        close(file);
    }
    if (folder != NULL)
        closedir(folder);
    return found;
}

/* /dev/tty, which is open at `slot`, stands for the terminal of whoever opens it. False if the
 * thread has none. A terminal that was made outside has no name in the sandbox. */
static bool find_terminal(pid_t pid, int slot)
{
    dev_t device = inspect_terminal(pid);
    if (device != 0 && getsid(pid) == getpid())
        return true;
    if (major(device) != PTY_MAJOR)
        return false;
    open_flags &= ~O_CREAT;
    proc_spell(subject, "/dev/pts/", (int)minor(device));
    if (access(subject, F_OK) == 0)
        return true;
    proc_spell(subject, "/proc/self/fd/", slot);
    return borrow_terminal(pid, device, slot) || borrow_terminal(getsid(pid), device, slot);
}

static bool gains_terminal(const struct call *call, int flags, const struct stat *status)
{
    return S_ISCHR(status->st_mode) && major(status->st_rdev) == PTY_MAJOR && !(flags & O_NOCTTY) &&
           (flags & O_ACCMODE) == O_RDWR && inspect_terminal(call->pid) == 0 &&
           getsid(call->pid) == inspect_process(tracee_find(call->pid));
}

static void create(struct call *call, const struct change *change)
{
    int fd = act_for(call, change), error = -fd;
    if (fd >= 0)
        locks_note(&change->place);
    turn_end();
    /* It has just come from outside. */
    if (error == EEXIST && (!(change->flags & O_EXCL) || locks_busy(change))) {
        call_restart(call, RESTART_ALWAYS);
        return;
    }
    if (fd >= 0 && (error = give(call, fd, change->flags & O_CLOEXEC)) != 0)
        unlinkat(change->place.parent, change->place.name, 0);
    finish(call, error);
}

/* The keeper must not wait for a reader or a lease. A file is emptied only once the thread has
 * proved to have room for the descriptor. */
static void reopen(struct call *call, const struct change *change, const struct stat *status)
{
    int flags = (int)change->flags;
    bool may_wait = !(flags & O_NONBLOCK), is_pipe = S_ISFIFO(status->st_mode);
    bool writes = (flags & O_ACCMODE) == O_WRONLY || (flags & O_ACCMODE) == O_RDWR;
    bool empties = flags & O_TRUNC && writes && S_ISREG(status->st_mode) &&
                   status->st_size > 0 && tracee_find(call->pid)->domain == NULL;
    open_flags = (open_flags | O_NONBLOCK) & ~(empties ? O_TRUNC : 0);
    turn_end();
    int fd = -EAGAIN;
    if (S_ISCHR(status->st_mode) && status->st_rdev == makedev(5, 0) &&
        !find_terminal(call->pid, change->place.file))
        fd = -ENXIO;
    else if (!(is_pipe && may_wait && (flags & O_ACCMODE) == O_RDONLY))
        fd = act_for(call, change);
    if (may_wait && (fd == -EAGAIN || (is_pipe && fd == -ENXIO))) {
        leave_to_deputy(call, change);
        return;
    }
    if (fd >= 0 && may_wait)
        fcntl(fd, F_SETFL, flags & ~O_ASYNC);
    bool adopts = gains_terminal(call, flags, status);
    if (fd < 0 || !(empties || adopts)) {
        finish(call, fd < 0 ? -fd : give(call, fd, flags & O_CLOEXEC));
        return;
    }
    int given = listener_give(call, fd, flags & O_CLOEXEC);
    if (given < 0 || (empties && ftruncate(fd, 0) < 0))
        given = -errno;
    else if (adopts)
        adoption_begin(call, given);
    close(fd);
    listener_answer(call, given);
    call_end(call);
}

void perform(struct call *call, const struct change *change)
{
    const struct place *place = &change->place;
    struct stat status = {0};
    int error = foreseen_error(change);
    if (error == 0 && change->action == FILE_WRITE && place->mode != 0 && fstat(place->file, &status) < 0)
        error = errno;
    if (error == 0 && change->form == FORM_TRUNCATE && exceeds_limit(call, change, status.st_size))
        error = EFBIG;
    if (error != 0) {
        call_fail(call, error);
        return;
    }
    turns_note(place_path(place));
    if (change->action == FILE_RENAME)
        turns_note(place_path(&change->other));
    proc_spell(subject, "/proc/self/fd/", change->action == FILE_LINK ? change->other.file : place->file);
    /* Opening a folder for writing makes a file with no name. */
    if (opens(change) ? place->mode == 0 || S_ISDIR(place->mode)
                      : change->action == FILE_MKDIR || change->action == FILE_MKNOD)
        umask(inspect_umask(tracee_find(call->pid)));
    open_flags = (int)change->flags | O_NOCTTY | O_CLOEXEC;
    if (change->form == FORM_TRUNCATE) { /* It waits for a lease, and no flag prevents that. */
        turn_end();
        leave_to_deputy(call, change);
    } else if (!opens(change)) {
        error = -act_for(call, change);
        turn_end();
        call_fail(call, error);
    } else if (place->mode == 0) {
        create(call, change);
    } else {
        reopen(call, change, &status);
    }
}
