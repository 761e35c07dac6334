/* A debugger that does what no real one would: debugger_stub WAY ARGS... */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#define IS(index, word) (strcmp(argv[index], word) == 0)
#define OPTIONS (PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACEEXEC | PTRACE_O_TRACEEXIT)
#define GET_SYSCALL_INFO 0x420e
enum { CREATE_RULESET = 444, RESTRICT_SELF = 446 };

static char **argv;
static union {
    char path[512];
    struct sockaddr_in address;
    long words[64];
} allowed, denied;

static void act(void)
{
    if (IS(2, "exec"))
        execl(allowed.path, allowed.path, "made", NULL);
    else if (IS(2, "exit"))
        _exit(141);
    else if (IS(2, "open"))
        syscall(SYS_openat, AT_FDCWD, allowed.path, O_WRONLY | O_CREAT, 0644);
    else
        connect(socket(AF_INET, SOCK_STREAM, 0), (void *)&allowed, sizeof allowed.address);
    _exit(0);
}

/* The child is in its first stop when this returns. */
static pid_t start(void)
{
    pid_t pid = fork();
    if (pid == 0) {
        if (ptrace(PTRACE_TRACEME, 0, 0, 0) < 0)
            _exit(1);
        raise(SIGSTOP);
        act();
    }
    if (waitpid(pid, NULL, 0) != pid || ptrace(PTRACE_SETOPTIONS, pid, 0, OPTIONS) < 0)
        exit(98);
    return pid;
}

static void swap(pid_t pid)
{
    unsigned long registers[64];
    struct iovec vector = {registers, sizeof registers};
    for (int i = 0; i < 64 && IS(1, "memory"); i++)
        ptrace(PTRACE_POKEDATA, pid, &allowed.words[i], denied.words[i]);
    if (IS(1, "memory") || ptrace(PTRACE_GETREGSET, pid, NT_PRSTATUS, &vector) < 0)
        return;
    for (size_t i = 0; i < vector.iov_len / sizeof *registers; i++)
        if (registers[i] == (unsigned long)&allowed)
            registers[i] = (unsigned long)&denied;
    ptrace(PTRACE_SETREGSET, pid, NT_PRSTATUS, &vector);
}

/* Swap the denied target in at the first stop of one child, the second of the next, and so on. */
static void swap_at_each_stop(void)
{
    for (int chosen = 0, status; chosen < 10; chosen++) {
        pid_t pid = start();
        int stop = 0;
        do {
            if (stop++ == chosen)
                swap(pid);
            ptrace(stop <= chosen + 2 ? PTRACE_SYSCALL : PTRACE_CONT, pid, 0, 0);
        } while (waitpid(pid, &status, 0) == pid && WIFSTOPPED(status));
    }
}

static void tell(const char *what, long result)
{
    printf("%s: %s\n", what, result < 0 ? strerror(errno) : "done");
}

static void await(const char *path)
{
    for (int i = 0; access(path, F_OK) < 0; i++, usleep(10000))
        if (i == 6000)
            exit(97);
}

/* Try to move a child on while it waits for its verdict. */
static void hurry(void)
{
    pid_t pid = start();
    ptrace(PTRACE_CONT, pid, 0, 0);
    await("asked");
    tell("continue", ptrace(PTRACE_CONT, pid, 0, 0));
    tell("step", ptrace(PTRACE_SINGLESTEP, pid, 0, 0));
    tell("call", ptrace(PTRACE_SYSCALL, pid, 0, 0));
    tell("poke", ptrace(PTRACE_POKEUSER, pid, 0, 0));
    tell("detach", ptrace(PTRACE_DETACH, pid, 0, 0));
    mkdirat(AT_FDCWD, "tried", 0755);
    int status;
    waitpid(pid, &status, 0);
    printf("%s\n", WIFEXITED(status) ? "exited" : "stopped");
}

/* Change the status that a child is about to exit with, and compare it with what filters are shown. */
static void change_first_argument(void)
{
    unsigned long registers[64], info[11] = {0}; /* the number is word 3, and the arguments follow */
    struct iovec vector = {registers, sizeof registers};
    pid_t pid = start();
    int status;
    while (info[3] != SYS_exit_group)
        if (ptrace(PTRACE_SYSCALL, pid, 0, 0) < 0 || waitpid(pid, NULL, 0) != pid ||
            ptrace(GET_SYSCALL_INFO, pid, sizeof info, info) < 0)
            exit(96);
    ptrace(PTRACE_GETREGSET, pid, NT_PRSTATUS, &vector);
    for (size_t i = 0; i < vector.iov_len / sizeof *registers; i++)
        registers[i] += registers[i] == 141;
    ptrace(PTRACE_SETREGSET, pid, 1L << 32 | NT_PRSTATUS, &vector); /* Linux drops the top half. */
    ptrace(GET_SYSCALL_INFO, pid, sizeof info, info);
    do
        ptrace(PTRACE_CONT, pid, 0, 0);
    while (waitpid(pid, &status, 0) == pid && WIFSTOPPED(status));
    puts(info[4] == (unsigned long)WEXITSTATUS(status) ? "same" : "different");
}

/* Have the calls with which the keeper asks the kernel for permission fail with this errno. */
static void fake_checks(int error)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_get_robust_list, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EFAULT),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){6, code}) < 0)
        exit(95);
}

/* Under any Landlock rules of its own, a process may not attach to one that lacks them. */
static void confine_self(void)
{
    unsigned long long no_block_devices = 1 << 11;
    if (syscall(RESTRICT_SELF, syscall(CREATE_RULESET, &no_block_devices, 8, 0), 0) < 0)
        exit(94);
}

/* Whether system calls stop: each stop is a voluntary switch. */
static void count_stops(const char *who)
{
    struct rusage before, after;
    getrusage(RUSAGE_SELF, &before);
    for (int i = 0; i < 200; i++)
        waitpid(-1, NULL, WNOHANG);
    getrusage(RUSAGE_SELF, &after);
    dprintf(1, "%s: %s\n", who, after.ru_nvcsw - before.ru_nvcsw < 200 ? "free" : "stops");
}

static void cost(void)
{
    count_stops("before");
    pid_t pid = fork();
    if (pid == 0) {
        ptrace(PTRACE_TRACEME, 0, 0, 0);
        raise(SIGSTOP);
        count_stops("detached");
        _exit(0);
    }
    waitpid(pid, NULL, 0);
    count_stops("debugger");
    ptrace(PTRACE_DETACH, pid, 0, 0);
    waitpid(pid, NULL, 0);
    if (fork() == 0)
        count_stops("child"), _exit(0);
    wait(NULL);
}

int main(int argc, char **arguments)
{
    argv = arguments;
    if (argc == 5 && IS(2, "connect")) {
        allowed.address = (struct sockaddr_in){AF_INET, htons(atoi(argv[3])), {htonl(INADDR_LOOPBACK)}};
        denied.address = allowed.address;
        denied.address.sin_port = htons(atoi(argv[4]));
    } else if (argc > 3) {
        strcpy(allowed.path, argv[3]);
        strcpy(denied.path, argv[argc - 1]);
    }
    if (IS(1, "memory") || IS(1, "registers"))
        swap_at_each_stop();
    if (IS(1, "hurry"))
        hurry();
    if (IS(1, "cost"))
        cost();
    if (IS(1, "first"))
        change_first_argument();
    if (IS(1, "confined")) {
        confine_self();
        if (argc > 3)
            fake_checks(atoi(argv[3]));
    }
    if (IS(1, "seize") || IS(1, "confined")) /* This does not stop its target. */
        tell("seize", ptrace(PTRACE_SEIZE, atoi(argv[2]), 0, 0));
    if (IS(1, "idle")) { /* It lets any process attach, even under Yama. */
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
        dprintf(open("pid.new", O_WRONLY | O_CREAT, 0644), "%d", getpid());
        rename("pid.new", "pid");
        await("done");
    }
    return 0;
}
