/* The frames that the wrapper, the keeper and the broker exchange: see docs/internals/protocol.md. */
#ifndef EXECBROKER_FRAME_H
#define EXECBROKER_FRAME_H

#include <stddef.h>
#include <stdint.h>

#define FRAME_VERSION 1
#define FRAME_HEADER_SIZE 12
#define FRAME_MAX_FDS 250 /* Linux passes at most 253 in one message */
#define FRAME_MAX_NUMBERS 1024
#define FRAME_MAX_TEXT 8388608 /* Linux allows an exec at most 6 MiB of strings */

enum frame_kind {
    FRAME_EXEC = 1,
    FRAME_RUN,
    FRAME_DENY,
    FRAME_ESCALATE,
    FRAME_CONTEXT,
    FRAME_SIGNAL,
    FRAME_STOPPED,
    FRAME_EXITED,
    FRAME_NOTICE,
    FRAME_READY,
    FRAME_JOB,
    FRAME_SPAWN,
    FRAME_FAILED,
    FRAME_SURVIVORS,
    FRAME_TERMINAL,
    FRAME_PTY,
    FRAME_FOREGROUND,
    FRAME_DIVERT,
    FRAME_CALL,
    FRAME_ENDED,
    FRAME_FORGET,
    FRAME_DETACHED,
    FRAME_HALTED,
    FRAME_TROUBLE,
    FRAME_REPLY,
    FRAME_ABANDONED,
    FRAME_CONNECT,
    FRAME_LISTEN,
    FRAME_SOCKET,
    FRAME_WATCH,
    FRAME_FILE,
    FRAME_CHANGE,
    FRAME_WRITERS,
    FRAME_LIMITS,
    FRAME_USAGE,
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

#endif
