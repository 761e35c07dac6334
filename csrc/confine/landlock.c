/* The Landlock ruleset. */
#include "confine.h"
#include "kernel.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

/* From include/uapi/linux/landlock.h, which musl lacks and distributions ship years late. */
enum { CREATE_RULESET = 444, ADD_RULE = 445, RESTRICT_SELF = 446 };
enum { ASK_VERSION = 1, RULE_PATH_BENEATH = 1 };
enum { FS_EXECUTE = 1 << 0, FS_WRITE_FILE = 1 << 1, FS_READ_FILE = 1 << 2, FS_READ_DIR = 1 << 3 };
enum { FS_MAKE_CHAR = 1 << 6, FS_MAKE_BLOCK = 1 << 11, FS_REFER = 1 << 13 };
enum { FS_TRUNCATE = 1 << 14, FS_IOCTL_DEV = 1 << 15, FS_RESOLVE_UNIX = 1 << 16 };
enum { SCOPE_ABSTRACT_UNIX_SOCKET = 1 << 0, SCOPE_SIGNAL = 1 << 1 };

enum {
    FIRST_RIGHTS = FS_REFER - 1,
    READ = FS_EXECUTE | FS_READ_FILE,
    WRITE = (FIRST_RIGHTS | FS_REFER | FS_TRUNCATE) & ~(FS_MAKE_CHAR | FS_MAKE_BLOCK),
    DEVICE = FS_READ_FILE | FS_WRITE_FILE | FS_TRUNCATE | FS_IOCTL_DEV,
    FILE_RIGHTS = READ | DEVICE | FS_RESOLVE_UNIX, /* all that a rule on a file may hold */
};

struct ruleset {
    uint64_t handled_fs, handled_net, scoped;
};

struct __attribute__((packed)) path_beneath {
    uint64_t allowed;
    int32_t fd;
};

static struct ruleset handled;
static int ruleset;

long landlock_abi(void)
{
    long abi = syscall(CREATE_RULESET, NULL, 0, ASK_VERSION);
    /* Not built in, switched off at boot, or refused by a container's seccomp filter. */
    if (abi < 0 && errno != ENOSYS && errno != EOPNOTSUPP && errno != EPERM)
        err(FAILED, "cannot ask for Landlock's version");
    return abi < 0 ? 0 : abi;
}

static bool try_allow(const char *path, uint64_t access)
{
    struct stat status;
    struct path_beneath rule = {access & handled.handled_fs, open_real(path, O_PATH)};
    if (rule.fd < 0)
        return false;
    bool done = fstat(rule.fd, &status) == 0;
    if (done && !S_ISDIR(status.st_mode))
        rule.allowed &= FILE_RIGHTS;
    if (done && rule.allowed)
        done = syscall(ADD_RULE, ruleset, RULE_PATH_BENEATH, &rule, 0) == 0;
    close(rule.fd);
    return done;
}

static void allow(const char *path, uint64_t access)
{
    if (!try_allow(path, access))
        err(FAILED, "%s", path);
}

/* A Landlock rule cannot take a right away. So a folder that contains a hidden path gets no rule,
 * and each of its other entries gets its own. An entry that cannot be opened stays unreadable. */
static void allow_reading(const char *path, char **hide, bool named)
{
    size_t length = strcmp(path, "/") ? strlen(path) : 0;
    bool whole = true;
    for (char **hidden = hide; *hidden != NULL; hidden++) {
        if (!named && !strcmp(*hidden, path))
            return;
        whole &= strncmp(*hidden, path, length) || (*hidden)[length] != '/';
    }
    if (whole) {
        try_allow(path, READ);
        return;
    }
    DIR *folder = fdopendir(open_real(path, O_RDONLY | O_DIRECTORY));
    if (folder == NULL)
        return;
    for (struct dirent *entry; (entry = readdir(folder)) != NULL;) {
        char *inner;
        if (!strcmp(entry->d_name, ".") || !strcmp(entry->d_name, ".."))
            continue;
        if (asprintf(&inner, "%.*s/%s", (int)length, path, entry->d_name) < 0)
            err(FAILED, "asprintf");
        allow_reading(inner, hide, false);
        free(inner);
    }
    closedir(folder);
}

static void allow_files(const struct options *options)
{
    /* Allow listing everywhere. Builds list the folders above hidden files, which get no rule. */
    allow("/", FS_READ_DIR);
    for (char **path = options->read; *path != NULL; path++)
        allow_reading(*path, options->hide, true);
    for (char **path = options->write; *path != NULL; path++)
        allow(*path, WRITE);
    for (char **path = options->device; *path != NULL; path++)
        try_allow(*path, DEVICE); /* a machine may lack some of these */
}

void landlock_apply(const struct options *options)
{
    long abi = options->abi;
    if (abi >= ABI_SCOPES)
        handled.scoped = SCOPE_ABSTRACT_UNIX_SOCKET | SCOPE_SIGNAL;
    /* RESOLVE_UNIX spares the sockets made inside the domain, so those need no rule. */
    if (abi >= ABI_RESOLVE_UNIX)
        handled.handled_fs = FS_RESOLVE_UNIX | FS_REFER;
    if (options->sandbox)
        handled.handled_fs |= FIRST_RIGHTS | (abi >= ABI_REFER ? FS_REFER : 0) |
                              (abi >= ABI_TRUNCATE ? FS_TRUNCATE : 0) |
                              (abi >= ABI_IOCTL ? FS_IOCTL_DEV : 0);
    if ((ruleset = (int)syscall(CREATE_RULESET, &handled, sizeof handled, 0)) < 0)
        err(FAILED, "cannot make a Landlock ruleset");
    if (options->sandbox)
        allow_files(options);
    else /* handling any file right forbids renames and links between folders, unless allowed */
        allow("/", FS_REFER);
    for (char **path = options->socket; *path != NULL; path++)
        allow(*path, FS_RESOLVE_UNIX);
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 || syscall(RESTRICT_SELF, ruleset, 0) < 0)
        err(FAILED, "cannot apply the Landlock ruleset");
    close(ruleset);
}
