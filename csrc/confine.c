/* execbroker-confine: apply Landlock rules, then become a program.
 *
 *   execbroker-confine [--scope] [--socket PATH]... -- PROGRAM [ARG]...
 *   execbroker-confine --abi
 *
 * --scope        Signals and Unix sockets reach only the processes that descend from this one.
 * --socket PATH  The socket at PATH, or those under it, can be reached all the same.
 * --abi          Print the kernel's Landlock version, or 0 if it has none.
 *
 * What the kernel is too old for is left out, and `execbroker doctor` lists it. Any other
 * failure ends with status 125 before PROGRAM starts.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* From include/uapi/linux/landlock.h, which musl lacks and distributions ship years late. */
enum { CREATE_RULESET = 444, ADD_RULE = 445, RESTRICT_SELF = 446 };
enum { ASK_VERSION = 1, RULE_PATH_BENEATH = 1 };
enum { FS_REFER = 1 << 13, FS_RESOLVE_UNIX = 1 << 16 };
enum { SCOPE_ABSTRACT_UNIX_SOCKET = 1 << 0, SCOPE_SIGNAL = 1 << 1 };
enum { ABI_SCOPES = 6, ABI_RESOLVE_UNIX = 9 };
enum { OPENAT2 = 437, NO_SYMLINKS = 4 }; /* from openat2.h */

struct ruleset {
    uint64_t handled_fs, handled_net, scoped;
};

struct __attribute__((packed)) path_beneath {
    uint64_t allowed;
    int32_t fd;
};

static _Noreturn void fail(const char *what)
{
    fprintf(stderr, "execbroker-confine: %s: %s\n", what, strerror(errno));
    exit(125);
}

static _Noreturn void usage(void)
{
    fputs("usage: execbroker-confine [--scope] [--socket PATH]... -- PROGRAM [ARG]...\n", stderr);
    exit(125);
}

static long abi_version(void)
{
    long abi = syscall(CREATE_RULESET, NULL, 0, ASK_VERSION);
    /* Not built in, switched off at boot, or refused by a container's seccomp filter. */
    if (abi < 0 && errno != ENOSYS && errno != EOPNOTSUPP && errno != EPERM)
        fail("cannot ask for Landlock's version");
    return abi < 0 ? 0 : abi;
}

static void allow(int ruleset, const char *path, uint64_t access)
{
    /* The path was real when it was granted: a link in it now is a sandbox's doing. */
    uint64_t how[3] = {O_PATH | O_CLOEXEC, 0, NO_SYMLINKS};
    struct path_beneath rule = {access, (int)syscall(OPENAT2, AT_FDCWD, path, how, sizeof how)};
    if (rule.fd < 0 || syscall(ADD_RULE, ruleset, RULE_PATH_BENEATH, &rule, 0) < 0)
        fail(path);
    close(rule.fd);
}

static void apply_scope(char **option, char **end)
{
    long abi = abi_version();
    if (abi < ABI_SCOPES)
        return;
    struct ruleset handled = {.scoped = SCOPE_ABSTRACT_UNIX_SOCKET | SCOPE_SIGNAL};
    /* RESOLVE_UNIX spares the sockets made inside the domain, so those need no rule. */
    if (abi >= ABI_RESOLVE_UNIX)
        handled.handled_fs = FS_RESOLVE_UNIX | FS_REFER;
    int ruleset = (int)syscall(CREATE_RULESET, &handled, sizeof handled, 0);
    if (ruleset < 0)
        fail("cannot make a Landlock ruleset");
    if (handled.handled_fs) {
        /* Handling any file right forbids renames and links between folders, unless allowed. */
        allow(ruleset, "/", FS_REFER);
        for (; option < end; option++)
            if (!strcmp(*option, "--socket"))
                allow(ruleset, *++option, FS_RESOLVE_UNIX);
    }
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 || syscall(RESTRICT_SELF, ruleset, 0) < 0)
        fail("cannot apply the Landlock ruleset");
    close(ruleset);
}

int main(int argc, char **argv)
{
    if (argc == 2 && !strcmp(argv[1], "--abi"))
        return printf("%ld\n", abi_version()) < 0;
    int scope = 0, at = 1;
    for (; at < argc && strcmp(argv[at], "--"); at++) {
        if (!strcmp(argv[at], "--scope"))
            scope = 1;
        else if (!strcmp(argv[at], "--socket"))
            at++;
        else
            usage();
    }
    if (at + 1 >= argc)
        usage();
    if (scope)
        apply_scope(argv + 1, argv + at);
    execv(argv[at + 1], argv + at + 1);
    fail(argv[at + 1]);
}
