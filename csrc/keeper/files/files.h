/* Stops at the system calls that change files. Writes to an open file make no stop.
 *
 * With CALLS_MADE the keeper makes each of these calls itself, on the very folder and name that it
 * has checked. Otherwise it lets the thread go on, and a hostile program can race the check.
 *
 * While the broker has staged changes for a job, the job is stepped: every call stops, so that
 * execs, exits and looks at a protected path can be held too. */
#pragma once

#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

#include "../tracee/call.h"

/* These flags have the same values in every ABI of the table. */
#define OPEN_WRITING (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC)
enum { NO_REPLACE = 1, EXCHANGE = 2 }; /* the flags of renameat2 */

/* What a call does, as a FILE frame names it. The last three occur only while a job is stepped. */
enum file_action {
    FILE_WRITE,
    FILE_UNLINK,
    FILE_RMDIR,
    FILE_RENAME,
    FILE_LINK,
    FILE_SYMLINK,
    FILE_MKDIR,
    FILE_MKNOD,
    FILE_CHMOD,
    FILE_LOOK,
    FILE_EXEC,
    FILE_EXIT
};

/* How a call takes its arguments. This is the `detail` of its row in call_table.c. */
enum file_form {
    FORM_OPEN, FORM_OPENAT, FORM_OPENAT2, FORM_CREAT, FORM_TRUNCATE,
    FORM_UNLINK, FORM_UNLINKAT, FORM_RMDIR, FORM_RENAME, FORM_RENAMEAT, FORM_RENAMEAT2,
    FORM_LINK, FORM_LINKAT, FORM_SYMLINK, FORM_SYMLINKAT, FORM_MKDIR, FORM_MKDIRAT,
    FORM_MKNOD, FORM_MKNODAT, FORM_CHMOD, FORM_FCHMOD, FORM_FCHMODAT, FORM_FCHMODAT2,
    FORM_LOOK, FORM_LOOKAT, FORM_READ, FORM_READAT, FORM_EXEC, FORM_EXIT
};

/* A name in the file system, with no link in the folders that lead to it. */
struct place {
    char path[PATH_MAX];
    mode_t mode;    /* of what is there now, or 0 */
    uint32_t links; /* how many names that has */
    bool read_only; /* a read-only mount keeps it from being changed */
    bool denied;    /* its folder may not be written */
    bool is_mount;  /* known only for a folder */
    bool is_vague;  /* some names in `deep` could not be found */
    bool is_nameless; /* it was not found, only because its path is too long to spell */
    bool is_stray;  /* a descriptor has led to a file that is not at `path`, which may be "" */
    int error;      /* why `mode` is 0 */
    int parent;     /* its folder, opened with O_PATH, or -1 */
    int file;       /* what is there, opened likewise unless only the name was wanted, or -1 */
    bool has_dots;  /* the path ended with "..", for which `name` is "." */
    bool has_slash; /* the path ended with one, which `name` then keeps */
    char name[PATH_MAX + 1]; /* if a folder on the way is closed, this is all that follows it */
    char *deep;     /* the whole path if it is too long for `path`, and otherwise NULL */
};

struct change {
    pid_t thread;
    enum file_action action;
    uint64_t flags, mode;
    uint64_t extra; /* the length for truncate, or the device for mknod */
    enum file_form form;
    unsigned path_argument;
    bool is_futile; /* it would fail or change nothing */
    bool is_blind;  /* one of its places is stray */
    /* `other` is where a rename goes or what a hard link is made from. For a symbolic link, its
     * `path` is the link's text. */
    struct place place, other;
};

/* stops.c */

void files_stop(struct call *call);
void files_refuse(struct call *call);

/* setters.c */

/* How such a call takes its arguments. This is the `detail` of its row. */
enum file_setter {
    SET_PATH, SET_LINK, SET_DESCRIPTOR, SET_EXTENDED_AT,
    SET_OWNER, SET_OWNER_LINK, SET_OWNER_DESCRIPTOR, SET_OWNER_AT,
    SET_TIMES, SET_TIMES_IN, SET_TIMES_AT
};
void setters_stop(struct call *call);

/* ids.c */

/* True if the call is now held, because the sandbox has no such user or group. `ids` are the
 * call's arguments for the two. */
bool ids_stop_chown(struct call *call, const struct change *change, const uint64_t ids[2]);
/* True if the call is now followed, because the extended attribute at `name` is an access list. */
bool ids_follow_acl(struct call *call, uint64_t name);
void ids_stop_getgroups(struct call *call);
void ids_stop_namespace(struct call *call);

/* outside.c */

extern bool files_in_sandbox;
/* True if the call has been failed or held. Once it is let go, its handler starts afresh. */
bool outside_stop(struct call *call, struct change *change);
bool outside_stop_setter(struct call *call, const struct change *change, bool sets_times);

/* connect.c */

bool connect_is_checked(void);
void connect_stop(struct call *call);

/* arguments.c */

/* Returns 0, or the errno with which the call must fail, or -1 if it can change no file. */
int change_read(const struct call *call, struct change *change);

/* paths.c */

/* What a call wants of the last part of its path. */
enum want { WANT_NAME, WANT_FILE, WANT_TARGET /* it follows a link */ };
/* Resolve `path` as the thread would, from its descriptor `folder` or AT_FDCWD. A NULL path stands
 * for that descriptor itself. Returns 0 or an errno. */
int place_find(pid_t pid, int folder, const char *path, enum want want, struct place *place);
/* Close and free what it holds. */
void place_clear(struct place *place);
#define NO_PLACE {.parent = -1, .file = -1}
/* Its path, however long. */
char *place_path(const struct place *place);

/* walk.c: following a thread's path, in which /proc/self is not the keeper's. */

#define MOST_LINKS 40 /* the kernel's limit */
int open_folder(int from, const char *path);
/* The path of what the keeper has open. Returns its size, or -1. */
ssize_t walk_spell(int fd, char into[PATH_MAX]);
/* Whether it is the keeper's own part of /proc, to which the keeper has rights that no thread has. */
bool walk_is_barred(int fd);
enum link { LINK_FAILED = -1, LINK_NONE, LINK_TEXT, LINK_MAGIC /* as in /proc/PID/fd */ };
enum link walk_link(pid_t pid, int folder, const char *name, char text[PATH_MAX]);
/* Open a folder. This spoils `path`, and counts the links on the way. */
int walk_to(pid_t pid, int from, char *path, int *links);

/* perform.c */

/* Make a notified call for its thread, and answer it. */
void perform(struct call *call, const struct change *change);
/* A child of the keeper's has ended, which may be a deputy. */
void perform_deputy_ended(pid_t pid, int status);

/* deputy.c */

/* Run `work` in a child that shares the keeper's descriptors, and has the thread's Landlock rules.
 * The descriptor that it opens, if `slot` is not -1, replaces that one. Returns the child, or -1. */
pid_t deputy_start(const struct call *call, int (*work)(const struct change *),
                   const struct change *change, int slot);
/* The errno of its work, or 0, given its wait status. */
int deputy_error(int status);
void deputy_interrupt(pid_t deputy);
void deputy_learn_rules(struct call *call);

/* locks.c */

/* The keeper has created this file. */
void locks_note(const struct place *place);
/* The lock of another git's that the change would touch, or NULL. */
const struct place *locks_foreign(const struct change *change);
/* Whether a failed open has met a config's lock that is about to go. The broker waits for that. */
bool locks_busy(const struct change *change);

/* turns.c */

/* These two are for the root keeper and for a job keeper. They return -1 on failure. */
int turns_prepare(void);
int turns_join(void);
void turn_begin(void);
void turn_end(void);
/* The rest need the turn. The broker is about to look into a folder, for a rename. */
int64_t turns_watch(const char *folder);
/* This path is about to change. */
void turns_note(const char *path);
/* Whether nothing in that folder or above it has changed since. */
bool turns_untouched(int64_t watch);
/* How many names have been made with the broker's leave. */
int64_t *turns_arrivals(void);

/* watch.c */

enum interest { INTEREST_NONE, INTEREST_REPORT, INTEREST_GUARD };
/* Add the strings of a WATCH frame. */
void watch_set(const struct frame *frame);
bool watch_guards(const char *path);
enum interest watch_interest(const struct change *change);
enum zone { ZONE_OUTSIDE, ZONE_SAVED, ZONE_SKIPPED };
enum zone watch_zone(const char *path);
/* Whether the file is hidden, holds one that is, or has another name that could be. */
bool watch_may_be_hidden(const char *path, const struct stat *status);

/* spool.c: a file in the undo store, which has each change before its call goes on. */

#define SMALL_FILE (256 << 10) /* the broker saves a larger file itself */
#define CHANGE_NUMBERS 18
/* Take a SPOOL frame. */
void spool_take(const struct frame *frame);
/* Start an entry. False if there is no spool with room for it. */
bool spool_begin(void);
/* Add the content of a file or link. Returns its place in the spool, or -1. */
int64_t spool_add(int file, const struct stat *status);
/* Write the entry. False if it is not all in the spool. */
bool spool_commit(const int64_t *numbers, char *const paths[2]);
/* How many spools have been used up, or -1 while there is one. */
int64_t spool_used_up(void);

/* capture.c: what undo needs. It does not wait for a call's result: it leaves out the calls that it
 * can tell will fail, and undo copes with the rest. */

/* Nanoseconds of the clock that orders changes. */
#define capture_clock() clock_read(CLOCK_BOOTTIME)
/* Copy what a change is about to destroy. True if the call is now held, so that the broker can,
 * or has been failed. */
bool capture_change(struct call *call, const struct change *change,
                    void (*hold)(struct call *, struct frame *));
/* Tell the broker of that change, if there was one. The thread need not wait for this. */
void capture_finish(void);
/* Whether the call only sets the mode of an open file, and the last capture stands for it too. */
bool capture_covers(const struct call *call, const struct change *change);
/* The broker is to hear of a change in another way, so the last capture stands for no more. */
void capture_interrupt(void);

/* open_writers.c */

/* A file is about to change, so a WRITERS frame will be due. */
void writers_expect(void);
/* Send that frame now, if one is due at all. */
void writers_report(void);
/* Does what is due, and returns the sooner of `timeout` and the milliseconds until more is. */
int writers_tick(int timeout);
