/* Starts a program in the way that argv[1] names: trace_stub WAY PROGRAM ARGS... */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(word) (strcmp(argv[1], word) == 0)

static char **command, *no_environment[] = {NULL};

static void *start(void *unused)
{
    execve(command[0], command, no_environment);
    printf("exec: %s\n", strerror(errno));
    exit(99);
    return unused;
}

static int status_of(pid_t pid)
{
    int status;
    if (waitpid(pid, &status, 0) != pid)
        exit(98);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

/* A filter of the program's own, which hands execve to the tracer with `data`. */
static long own_filter(unsigned flags, unsigned data)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_execve, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRACE | data),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &(struct sock_fprog){4, code});
}

static void tell(const char *what, long result)
{
    printf("%s: %s\n", what, result < 0 ? strerror(errno) : "done");
    fflush(stdout);
}

static void slip(void)
{
    /* These are clone3's flags and exit signal. The keeper would take the flag out of a clone. */
    unsigned long long arguments[8] = {[0] = CLONE_UNTRACED, [4] = SIGCHLD};
    pid_t pid = (pid_t)syscall(SYS_clone3, arguments, sizeof arguments);
    if (pid != 0)
        exit(status_of(pid));
    if ((pid = fork()) == 0) {
        tell("traceme", ptrace(PTRACE_TRACEME, 0, 0, 0));
        start(NULL);
    }
    status_of(pid);
    if ((pid = fork()) == 0)
        pause();
    tell("seize", ptrace(PTRACE_SEIZE, pid, 0, PTRACE_O_TRACESECCOMP));
    tell("options", ptrace(PTRACE_SETOPTIONS, pid, 0, PTRACE_O_TRACESECCOMP));
    tell("listener", own_filter(SECCOMP_FILTER_FLAG_NEW_LISTENER, 0));
    kill(pid, SIGKILL);
}

/* Kill children at seeded moments. Each runs one of `programs`, in turn. */
static int storm(int count, char **programs, int kinds)
{
    srand(1);
    for (int i = 0; i < count; i += 4) {
        pid_t pids[4];
        for (int j = 0; j < 4; j++) {
            command = (char *[]){programs[(i + j) % kinds], NULL};
            if ((pids[j] = fork()) == 0)
                start(NULL);
        }
        for (int j = 0; j < 4; j++) {
            usleep((unsigned)rand() % (32u << rand() % 9));
            if (pids[j] < 0 || kill(pids[j], rand() % 64 ? SIGKILL : SIGTERM) < 0)
                return 97;
        }
        for (int j = 0; j < 4; j++)
            status_of(pids[j]);
    }
    return 0;
}

int main(int argc, char **argv)
{
    pid_t pid;
    pthread_t thread;
    command = argv + 2;
    if (IS("storm"))
        return storm(atoi(argv[2]), argv + 3, argc - 3);
    if (IS("slip"))
        slip();
    for (int fd = 3; fd < 1024; fd++)
        close(fd);
    if (IS("closed"))
        close(0), close(1), close(2);
    if (strncmp(argv[1], "filter", 6) == 0 && own_filter(0, (unsigned)atoi(argv[1] + 6)) < 0)
        return 96;
    if (IS("fexecve"))
        return fexecve(open(command[0], O_RDONLY), command, no_environment), 99;
    if (IS("thread") && pthread_create(&thread, NULL, start, NULL) == 0)
        pause();
    if (IS("spawn"))
        return posix_spawn(&pid, command[0], NULL, NULL, command, no_environment) ? 99
                                                                                  : status_of(pid);
    if (IS("vfork") && (pid = vfork()) != 0)
        return status_of(pid);
    start(NULL);
}
