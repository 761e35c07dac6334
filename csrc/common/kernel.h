/* From linux/mount.h, openat2.h, stat.h and nsfs.h, which clash with the C libraries' headers. */
#pragma once

#include <fcntl.h>
#include <stdint.h>
#include <unistd.h>

enum { OPEN_TREE = 428, MOVE_MOUNT = 429, FSOPEN = 430, FSCONFIG = 431, FSMOUNT = 432 };
enum { OPENAT2 = 437, MOUNT_SETATTR = 442 };
enum { NO_SYMLINKS = 4, TREE_CLONE = 1, RECURSIVE = 0x8000, READ_ONLY = 1, CREATE = 6 };
enum { FROM_FD = 0x04, TO_FD = 0x40, MOUNT_ROOT = 0x2000 };
enum { NO_SETUID = 2, NO_DEVICES = 4, SET_STRING = 1 };
#define GET_USERNS _IO(0xb7, 1)

/* Open a path that had no symbolic link in it. One that a sandbox has planted since gives ELOOP. */
static inline int open_real(const char *path, uint64_t flags)
{
    uint64_t how[3] = {flags | O_CLOEXEC, 0, NO_SYMLINKS};
    return (int)syscall(OPENAT2, AT_FDCWD, path, how, sizeof how);
}
