/* Standing in for a command that runs elsewhere: lending it this process's descriptors and
 * terminal, passing signals on, and ending as it ends. execve-wrapper and execbroker-bash do so. */
#pragma once

#include <poll.h>

#include "frame.h"

/* basics.c */

/* Write one line to stderr, in one piece. The list ends with NULL. */
void say(const char *part, ...);
/* Move a descriptor of the wrapper's own above stderr, and make it close-on-exec. */
int own(int fd);
/* After a failure to pass descriptors: if errno says that it will clear, pause and return true. */
int wait_for_room(void);

/* standin.c */

/* The wording and exit status of a failure. Each program that uses this code defines it. */
extern const struct role {
    const char *cannot_start, *cannot_start_here, *lost;
    int status;
} role;

/* Give the terminal back, print `execbroker: <reason>: <detail>`, and exit as `role` says. */
_Noreturn void fail(const char *reason, const char *detail);
/* Hand this process's context to the broker, then end as the escalated command ends. */
_Noreturn void stand_in(int line, int gate);

/* terminal.c. With no controlling terminal, these do nothing. */

/* Returns whether there is a controlling terminal. If so, sets `foreground` to whether the command
 * should start in its pty's foreground. */
int terminal_find(int *foreground);
int terminal_is(int fd);
void terminal_begin(int master);
/* Copy the terminal's size to the pty. Returns whether the pty itself sends SIGWINCH. */
int terminal_resize(void);
/* Call when the command has stopped to use the terminal. Returns whether it may now have it. */
int terminal_want(void);
/* Whether the command is in the background of a pty of its own. */
int terminal_withheld(void);
/* Fill in what to poll, and return the timeout. */
int terminal_watch(struct pollfd watch[2]);
void terminal_relay(const struct pollfd watch[2]);
/* Show what is left and restore the modes. Returns whether Ctrl-Z was typed meanwhile. */
int terminal_release(void);
