/* The keeper: parent of every tree that the broker starts.
 *
 * One root keeper stands in each place (a sandbox, or the host). For each command it forks a job
 * keeper, which has a line of its own to the broker. Whichever line closes, all below it dies.
 */
#ifndef EXECBROKER_KEEPER_H
#define EXECBROKER_KEEPER_H

#include <stdbool.h>
#include <sys/types.h>

#include "attributes.h"
#include "frame.h"

/* The numbers of a SPAWN frame. */
enum {
    SPAWN_FLAGS,
    SPAWN_ARGC,
    SPAWN_ATTRIBUTES,
    SPAWN_TARGETS = SPAWN_ATTRIBUTES + ATTRIBUTE_COUNT
};
enum { SPAWN_PINNED = 1 /* the last descriptor is the working directory */ };

/* The step of a launch that a FAILED frame names. */
enum step { STEP_SETUP, STEP_DIRECTORY, STEP_EXEC };

/* job.c */
_Noreturn void job_serve(int line);

/* spawn.c */
struct child {
    pid_t pid;
    int report; /* has the failed step and its errno, if the launch failed */
};
bool spawn_is_valid(const struct frame *spawn);
/* Start the command in a process group of its own. -1 and errno on failure. */
int spawn_start(struct frame *spawn, struct child *child);

/* reap.c */

/* Block every signal, adopt orphans, and return a descriptor that is readable on SIGCHLD. */
int reap_prepare(void);
void reap_acknowledge(int events);
/* SIGKILL each child that `spare` does not claim, and return how many were signalled. */
size_t reap_kill_children(bool (*spare)(pid_t), size_t *refused);
/* Kill and reap every descendant. Return how many children cannot be signalled. */
size_t reap_everything(void);

#endif
