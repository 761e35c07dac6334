/* The parts of execbroker-confine. main.c describes the options. */
#pragma once

#include <err.h>
#include <stdbool.h>

#define FAILED 125

/* The Landlock version that brought each right. */
enum { ABI_REFER = 2, ABI_TRUNCATE = 3, ABI_IOCTL = 5, ABI_SCOPES = 6, ABI_RESOLVE_UNIX = 9 };

/* A list ends with NULL. */
struct options {
    long abi;
    bool scope, sandbox, network, traced;
    char **read, **write, **device, **hide, **socket;
};

long landlock_abi(void);
void landlock_apply(const struct options *options);
void filter_apply(const struct options *options);
void machine_filter_apply(const struct options *options);
