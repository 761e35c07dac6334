/* The frames that the wrapper, the keeper and the broker exchange: see docs/internals/protocol.md.
 *
 * The header has the version (1 byte), the kind (1), the counts of descriptors (2) and of numbers
 * (4), and the size of the text (4), in the machine's byte order. Signed 8-byte numbers follow, and
 * then the text, which is strings that each end in a NUL. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define FRAME_VERSION 1
#define FRAME_HEADER_SIZE 12
#define FRAME_MAX_FDS 250 /* Linux passes at most 253 in one message */
#define FRAME_MAX_NUMBERS 1024
#define FRAME_MAX_TEXT 8388608 /* Linux allows an exec at most 6 MiB of strings */

/* Each kind has its direction, between Wrapper, Keeper and Broker, and then its numbers; strings;
 * descriptors. A job is one command with all its descendants. A ticket names an exec: both ends
 * count a job's EXEC frames from 1. Targets are the numbers that descriptors get in the command. */
enum frame_kind {
    FRAME_EXEC = 1,   /* W>B, K>B: pid, parent's ticket, count of #! words; path as called, file,
                       * directory ("" if deleted), interpreter ("" if none), #! words, argv */
    FRAME_RUN,        /* B>W, B>K: for a keeper, pid and ticket */
    FRAME_DENY,       /* B>W: the reason, as a string */
    FRAME_ESCALATE,   /* B>W */
    FRAME_CONTEXT,    /* W>B: attributes, targets; environment; one for each target, directory */
    FRAME_SIGNAL,     /* W>B>K: signal, whether it is for the group */
    FRAME_STOPPED,    /* K>B>W: signal, count of SIGCONTs passed on */
    FRAME_EXITED,     /* K>B>W: status, fatal signal or 0 */
    FRAME_NOTICE,     /* B>W: a line for stderr */
    FRAME_READY,      /* K>B: a root keeper has started */
    FRAME_JOB,        /* B>K: a descriptor, which is the line of a new job keeper */
    FRAME_SPAWN,      /* B>K: flags, argc, device, inode, attributes, targets; file, directory,
                       * argv, environment; one for each target, and the directory if pinned */
    FRAME_FAILED,     /* K>B: step, errno */
    FRAME_SURVIVORS,  /* K>B: count of processes that could not be killed */
    FRAME_TERMINAL,   /* W>B>K, before CONTEXT and SPAWN: whether to start in the foreground */
    FRAME_PTY,        /* K>B>W: the master's and the slave's descriptors */
    FRAME_FOREGROUND, /* W>B>K: give the pty to a command that started in the background */
    FRAME_DIVERT,     /* B>K: pid, ticket */
    FRAME_CALL,       /* K>B: pid; a descriptor, which is a line to that diverted process.
                       * K>W: the other end of that line */
    FRAME_ENDED,      /* K>B: pid, status, signal, CLOCK_MONOTONIC in ns, a ticket to forget or 0 */
    FRAME_FORGET,     /* K>B: the ticket of an exec that has no descendant left */
    FRAME_DEBUG,      /* K>B>K: the pid of a job keeper; a descriptor, which is a link to the sender */
    FRAME_HALTED,     /* K>B: the pid of a process that SIGSTOP has stopped */
    FRAME_TROUBLE,    /* K>B: pid, ticket, cause */
    FRAME_REPLY,      /* B>K: serial, errno or 0, and more. For CONNECT, an IPv4 address and port
                       * steer the call. For FILE, see keeper/files/stops.c. */
    FRAME_ABANDONED,  /* K>B: the serial of a question whose thread died or got a signal */
    FRAME_CONNECT,    /* K>B: serial, pid, ticket, port, blocking, surely no listener; address */
    FRAME_PORT,       /* K>B: serial or 0, pid, ticket, step, port, the inodes of the socket and of
                       * its network; address; the socket as O_PATH. See keeper/network/ports.c. */
    FRAME_SOCKET,     /* B>K: what to open. K>B: errno or 0; the descriptor */
    FRAME_WATCH,      /* B>K, before SPAWN and later: strings that each begin with a letter */
    FRAME_FILE,       /* K>B: serial or 0, pid, ticket, action, flags, mode, each path's st_mode,
                       * refused by a mount, futile, maybe protected; path, other path */
    FRAME_CHANGE,     /* K>B: serial or 0, pid, ticket, and for each change its time, action, flags,
                       * whether it repeats, and for both paths the zone, st_mode, inode, links,
                       * size, mtime and place in the spool or -1; both paths */
    FRAME_WRITERS,    /* K>B: 0, 0, 0, time, count of live threads, inodes open for writing */
    FRAME_LIMITS,     /* B>K, before WATCH: most processes and bytes; cgroup.procs files to join */
    FRAME_USAGE,      /* K>B: the job's processes and bytes */
    FRAME_SPOOL,      /* B>K: the mark, where to start and to stop; as in WATCH; the spool */
    FRAME_LINKS,      /* K>B: serial, pid, ticket; a file with several names that is to change.
                       * With the serial 0, both names of a link that is being made. */
    FRAME_IDS,        /* K>B: serial or 0, pid, ticket, what is asked, user, group; a path; the file
                       * and those that the caller reads. See keeper/files/ids.c. */
    FRAME_PIDS,       /* K>B: serial, pid, ticket, what is asked, two numbers; a path; for
                       * PostgreSQL, its lock file and folder. See keeper/files/pids.c. */
    FRAME_KIND_END
};

enum frame_status {
    FRAME_OK,
    FRAME_CLOSED, /* the line ended between two frames */
    FRAME_TRUNCATED,
    FRAME_BAD_VERSION,
    FRAME_TOO_LARGE,
    FRAME_MALFORMED,
    FRAME_BAD_FDS,
    FRAME_SYSTEM /* errno says why */
};

struct frame {
    unsigned kind;
    size_t number_count, string_count, fd_count;
    int64_t *numbers;
    char **strings; /* in a decoded frame, a NULL follows the last */
    int *fds;
};

/* A frame of numbers alone. */
#define FRAME_OF(kind_, ...)                                                                       \
    (&(struct frame){.kind = (kind_),                                                              \
                     .numbers = (int64_t[]){__VA_ARGS__},                                          \
                     .number_count = sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)})

/* frame.c: no I/O. */

/* Check a header against the limits, and give the size of the whole frame. */
enum frame_status frame_measure(const uint8_t *header, size_t *size);
/* Decode exactly one frame, with every descriptor -1. On success the caller frees it. */
enum frame_status frame_decode(const uint8_t *data, size_t size, struct frame *frame);
/* On success the caller frees *data. */
enum frame_status frame_encode(const struct frame *frame, uint8_t **data, size_t *size);
/* Free a decoded frame. Its descriptors stay open. */
void frame_free(struct frame *frame);
const char *frame_describe(enum frame_status status);

/* wire.c: whole frames on a stream socket. Both calls block. */

enum frame_status frame_send(int line, const struct frame *frame);
/* Descriptors arrive close-on-exec. None stays open after a failure. */
enum frame_status frame_receive(int line, struct frame *frame);
/* Send all of `data`, with the descriptors attached to its first byte. -1 and errno on failure. */
int wire_send(int line, const void *data, size_t size, const int *fds, size_t fd_count);
