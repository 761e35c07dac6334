/* execve-wrapper: runs in place of a program, and carries out the broker's verdict on it. */
#pragma once

#include "../standin/standin.h"

/* main.c */

/* Print `Execution denied: <reason>[: <detail>]` and exit 1. */
_Noreturn void deny(const char *reason, const char *detail);

/* ask.c */

/* Put an exec to the broker over the inherited socket. Return the line for the answer. */
int ask(int gate, char *path, char **argv);
/* The line to the broker, by way of the keeper that diverted this process. -1 on failure. */
int call_keeper(const char *name);
