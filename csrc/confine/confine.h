/* The parts of execbroker-confine. main.c describes the options. */
#pragma once

#include <stdbool.h>

/* The Landlock version that brought each right. */
enum { ABI_REFER = 2, ABI_TRUNCATE = 3, ABI_IOCTL = 5, ABI_SCOPES = 6, ABI_RESOLVE_UNIX = 9 };

/* A list ends with NULL. */
struct options {
    long abi;
    bool scope, sandbox, network;
    char **read, **write, **device, **hide, **socket;
};

_Noreturn void fail(const char *what);

long landlock_abi(void);
void landlock_apply(const struct options *options);
void filter_apply(const struct options *options);
