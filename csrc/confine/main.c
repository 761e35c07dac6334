/* execbroker-confine: apply Landlock rules and a seccomp filter, then become a program.
 *
 *   execbroker-confine [OPTION]... -- PROGRAM [ARG]...
 *   execbroker-confine [--max-abi N] --abi
 *
 * --scope        Signals and Unix sockets reach only the processes that descend from this one, and
 *                the system calls that reach the machine from inside namespaces are refused.
 * --traced       PROGRAM is a keeper that traces every command.
 * --socket PATH  The socket at PATH, or those under it, can be reached all the same.
 * --abi          Print the kernel's Landlock version, or 0 if it has none.
 * --max-abi N    Act as on a kernel whose version is at most N.
 * --sandbox      Be the whole sandbox: --scope, no capabilities, a seccomp filter, no survivors,
 *                and no file or network but what the following allow.
 * --read PATH    Read and run what is under PATH, except under a --hide PATH inside it.
 * --write PATH   Read, run and change what is under PATH.
 * --device PATH  Use the device at PATH, or those under it.
 * --network      Open IP sockets.
 *
 * What the kernel is too old for is left out, and `execbroker doctor` lists it. Any other
 * failure ends with status 125 before PROGRAM starts.
 */
#include "confine.h"

#include "../keeper/base/base.h"

#include <dirent.h>
#include <linux/capability.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define USAGE "usage: [OPTION]... -- PROGRAM [ARG]..."

/* The broker learns of the keeper's death when its line closes, so no copy may stay open here. */
static void close_inherited(void)
{
    DIR *fds = opendir("/proc/self/fd");
    if (fds == NULL)
        return;
    for (struct dirent *entry; (entry = readdir(fds)) != NULL;) {
        int fd = atoi(entry->d_name);
        if (fd > STDERR_FILENO && fd != dirfd(fds))
            close(fd);
    }
    closedir(fds);
}

/* Fork, and return in the child. The parent does what a pid namespace would: when the child ends,
 * it kills every descendant. The parent stays outside the Landlock domain, where a command that
 * kills the keepers cannot reach it. */
static void stand_guard(void)
{
    sigset_t mask;
    sigprocmask(SIG_SETMASK, NULL, &mask);
    /* /proc is needed for the list of children, and for all that the keeper reads of a command. */
    if (access("/proc/self/fd", R_OK) < 0)
        err(FAILED, "/proc is needed");
    pid_t child = reap_prepare() < 0 ? -1 : fork();
    if (child < 0)
        err(FAILED, "cannot start the sandbox");
    if (child == 0) {
        sigprocmask(SIG_SETMASK, &mask, NULL);
        return;
    }
    close_inherited();
    int status = 0;
    for (pid_t pid = 0; pid != child && pid >= 0;)
        pid = waitpid(-1, &status, __WALL);
    reap_everything();
    exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
}

static void drop_capabilities(void)
{
    /* Only root may shrink the bounding set. No-new-privs keeps an exec from drawing on it. */
    for (int capability = 0; prctl(PR_CAPBSET_DROP, capability, 0, 0, 0) == 0;)
        capability++;
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {{0}};
    if (syscall(SYS_capset, &header, none) < 0)
        err(FAILED, "cannot drop capabilities");
}

/* Without Landlock's help, the keeper checks each connect: see keeper/files/connect.c. */
static void leave_sockets_to_keeper(char **granted)
{
    char *lines = "";
    for (; *granted != NULL; granted++)
        if (strchr(*granted, '\n') == NULL && asprintf(&lines, "%s%s\n", lines, *granted) < 0)
            err(FAILED, "asprintf");
    if (setenv("EXECBROKER_SOCKETS", lines, 1) < 0)
        err(FAILED, "setenv");
}

static char **new_list(int room)
{
    char **list = calloc((size_t)room, sizeof *list);
    if (list == NULL)
        err(FAILED, "calloc");
    return list;
}

static void append(char **list, char *path)
{
    while (*list != NULL)
        list++;
    *list = path;
}

static long capped(long abi, const char *text)
{
    char *end;
    long most = strtol(text, &end, 10);
    if (end == text || *end != '\0' || most < 0)
        errx(FAILED, USAGE);
    return most < abi ? most : abi;
}

int main(int argc, char **argv)
{
    struct options options = {
        .abi = landlock_abi(),
        .read = new_list(argc),
        .write = new_list(argc),
        .device = new_list(argc),
        .hide = new_list(argc),
        .socket = new_list(argc),
    };
    int at = 1;
    for (; at < argc && strcmp(argv[at], "--"); at++) {
        const char *option = argv[at];
        if (!strcmp(option, "--abi") && at + 1 == argc)
            return printf("%ld\n", options.abi) < 0;
        if (!strcmp(option, "--scope"))
            options.scope = true;
        else if (!strcmp(option, "--sandbox"))
            options.sandbox = true;
        else if (!strcmp(option, "--traced"))
            options.traced = true;
        else if (!strcmp(option, "--network"))
            options.network = true;
        else if (++at == argc)
            errx(FAILED, USAGE);
        else if (!strcmp(option, "--max-abi"))
            options.abi = capped(options.abi, argv[at]);
        else if (!strcmp(option, "--read"))
            append(options.read, argv[at]);
        else if (!strcmp(option, "--write"))
            append(options.write, argv[at]);
        else if (!strcmp(option, "--device"))
            append(options.device, argv[at]);
        else if (!strcmp(option, "--hide"))
            append(options.hide, argv[at]);
        else if (!strcmp(option, "--socket"))
            append(options.socket, argv[at]);
        else
            errx(FAILED, USAGE);
    }
    if (at + 1 >= argc)
        errx(FAILED, USAGE);
    if (options.sandbox) {
        if (options.abi == 0)
            errx(FAILED, "this kernel has no Landlock");
        stand_guard();
        landlock_apply(&options);
        drop_capabilities();
        filter_apply(&options);
    } else if (options.scope) {
        if (options.abi >= ABI_SCOPES)
            landlock_apply(&options);
        if (options.abi < ABI_RESOLVE_UNIX && options.traced)
            leave_sockets_to_keeper(options.socket);
        machine_filter_apply(&options);
    }
    execv(argv[at + 1], argv + at + 1);
    err(FAILED, "%s", argv[at + 1]);
}
