/* The keeper: the parent of every process tree that the broker starts.
 *
 * Each sandbox has one root keeper, and another runs outside the sandbox. For each command, a root
 * keeper forks a job keeper, which has its own line (a socket) to the broker. When a keeper's line
 * closes, every process below that keeper is killed.
 *
 * No files call each other in a circle, and each folder calls only those that follow it here:
 *
 *   .         the root keeper, a job keeper, and the start of a command
 *   gate/     the tracer: its seccomp filter, and what it does at each stop
 *   debug/    ptrace and wait as a debugger sees them, while the keeper stays the tracer
 *   files/    file changes, which the keeper checks, saves for undo, and makes
 *   network/  the stops at connect and listen
 *   tracee/   one traced thread: its state, memory, registers and stopped system call
 *   base/     reports to the broker, waiting, measuring, and the end of a job */
#pragma once

#include "attributes.h"
#include "base/base.h"

/* The numbers of a SPAWN frame. */
enum {
    SPAWN_FLAGS,
    SPAWN_ARGC,
    SPAWN_DEVICE, /* and inode: what the working directory must be, unless both are 0 */
    SPAWN_INODE,
    SPAWN_ATTRIBUTES,
    SPAWN_TARGETS = SPAWN_ATTRIBUTES + ATTRIBUTE_COUNT
};
enum {
    SPAWN_PINNED = 1, /* the last descriptor is the working directory */
    SPAWN_TRACED = 2,
    SPAWN_JUDGED = 4 /* the command itself has its verdict already */
};
#define SPAWN_CALLS_SHIFT 8 /* the flags from this bit up are those of enum call_group */

/* The step of a launch that a FAILED frame names. */
enum step { STEP_SETUP, STEP_DIRECTORY, STEP_EXEC, STEP_TRACE };

/* job.c */
_Noreturn void job_serve(int line, pid_t root);

/* spawn.c */

/* Open a pty, master then slave, as this session's controlling terminal. */
int terminal_open(int ends[2]);
void terminal_give(pid_t group);
bool spawn_is_valid(const struct frame *spawn);
/* Start the command in a process group of its own. -1 and errno on failure. */
int spawn_start(struct frame *spawn, bool foreground, struct child *child);
/* Try out what the trace gate needs. Returns 0, or the errno of what was refused. */
int spawn_probe(void);
