/* Debuggers. A thread has only one tracer, and that must stay the keeper. So the keeper plays the
 * kernel's part: it answers a debugger's calls of ptrace and wait, and shows it the stops of the
 * threads that it has attached to. Their execs, connections and file changes are judged as ever.
 *
 * The debugger and its debuggee may belong to different jobs of one sandbox. requests.c and waits.c
 * run in the debugger's keeper, and debuggee.c in the debuggee's. They exchange messages over a
 * link, even when both are the same keeper. */
#pragma once

#include "../tracee/call.h"

#include <signal.h>

#define EVENT_STOP 128 /* PTRACE_EVENT_STOP, which not every C library names */
#define CALL_STOP (SIGTRAP | 0x80)

struct message;

/* receive.c */

/* Deal with the messages that have arrived. */
void debug_receive(void);

/* requests.c */

/* Whether the job is in a sandbox, where a debugger gets only what a keeper traces. */
extern bool requests_are_confined;
void requests_stop(struct call *call);
void requests_answered(const struct message *message);
/* The link has closed, so no answer will come. */
void requests_abandon(int link);

/* waits.c */

enum wait_form { WAIT_PID, WAIT_4, WAIT_ID };
void waits_stop(struct call *call);
/* Let a WAITING thread take a signal. */
void waits_interrupt(struct tracee *tracee);
/* Take a JOINED, STATUS or LEFT message. */
void waits_learn(int link, const struct message *message);
/* The link to the keeper of a thread that `debugger` has attached to, or -1. */
int waits_link_to(pid_t debugger, pid_t thread);
/* The thread has been resumed, so its last stop is no longer to be reported. */
void waits_resumed(pid_t debugger, pid_t thread);
void waits_debugger_ended(pid_t debugger);
void waits_abandon(int link);

/* debuggee.c */

/* Carry out a REQUEST, and answer it. */
void debuggee_serve(int link, struct message *message);
/* Detach a debugger from all its threads. If `debugger` is 0, detach all on this link. */
void debuggees_release(int link, pid_t debugger);
/* The rest are for a thread that has a debugger. This comes first at each of its stops. */
void debuggee_stopped(struct tracee *tracee, int status);
/* Show the start of a system call, and call `then` once the debugger has resumed the thread. False
 * if this is no such stop, or the debugger has not asked for it. */
bool debuggee_shows_entry(struct tracee *tracee, void (*then)(struct tracee *));
/* False if the keeper must leave the thread in its group stop itself. */
bool debuggee_shows_group_stop(struct tracee *tracee);
void debuggee_forked(struct tracee *parent, struct tracee *child);
/* `former` has made an exec, and so has taken the id of `first`. Either may have no debugger. */
void debuggee_replaces(struct tracee *former, struct tracee *first);
void debuggee_ended(struct tracee *tracee, int status);

/* transfers.c */

/* The memory of the debugger that a request of ptrace reads or fills. */
struct transfer {
    enum { NO_BYTES, BYTES_IN, BYTES_OUT } direction; /* as the kernel sees it */
    size_t size;
    bool is_vector; /* `data` is an iovec, which has the size */
};
/* False unless the request only reads or changes a stopped thread, and the keeper knows how. */
bool transfer_of(int64_t request, uint64_t address, struct transfer *transfer);

/* links.c */

#define MOST_BYTES 16384 /* the largest set of registers is smaller */

struct message {
    enum {
        REQUEST, /* a call of ptrace, by the thread `caller` */
        RELEASE, /* the debugger has ended */
        ANSWER,  /* a REQUEST comes back with its `result` */
        JOINED,  /* the debugger has a new debuggee; `result` says if that is its child */
        STATUS,  /* `result` is a wait status, and the bytes are a struct rusage */
        LEFT     /* the thread is no longer a debuggee */
    } kind;
    pid_t debugger, thread, caller;
    bool is_refused; /* by the keeper, where the kernel would have allowed it */
    int64_t serial, request, result;
    uint64_t address, data;
    size_t size;
    unsigned char bytes[];
};

/* Readable when a link is, or -1 until there is one. */
extern int links_events;
/* The link to a job keeper, which the broker passes on if that is another. -1 on failure. */
int link_to(pid_t keeper);
/* Take the far end of another keeper's link from a DEBUG frame, if it is meant for this one. */
void link_accept(const struct frame *frame);
/* This never waits, since two keepers can be sending to each other. */
void link_send(int link, const struct message *message);
void links_send_to_all(const struct message *message);
/* An empty message with room for MOST_BYTES, valid until the next call. */
struct message *message_blank(void);
/* Returns a link that has a message, or -1. If the link has closed, `*message` is NULL. */
int link_receive(struct message **message);
/* Sends what had to wait, and shortens a timeout for poll if some still does. */
int links_tick(int timeout);
