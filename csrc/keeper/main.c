/* The root keeper: forks a job keeper for each line that the broker sends. */
#include "files/files.h"
#include "keeper.h"
#include "network/network.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

static pid_t *jobs;
static size_t job_count;

static _Noreturn void die(const char *what)
{
    fprintf(stderr, "execbroker-keeper: %s: %s\n", what, strerror(errno));
    reap_everything();
    exit(125);
}

static pid_t *find_job(pid_t pid)
{
    for (size_t i = 0; i < job_count; i++)
        if (jobs[i] == pid)
            return &jobs[i];
    return NULL;
}

static bool is_job(pid_t pid)
{
    return find_job(pid) != NULL;
}

/* A stopped keeper would not see its line close. So have the kernel send it SIGCONT on any activity
 * on the line, which works even if the broker has died. SIGCONT resumes a process even while the
 * signal is blocked. */
static void wake_by(int line)
{
    if (fcntl(line, F_SETOWN, getpid()) == 0 && fcntl(line, F_SETSIG, SIGCONT) == 0)
        fcntl(line, F_SETFL, fcntl(line, F_GETFL) | O_ASYNC);
}

static void start_job(int its_line, int line, int events)
{
    if ((jobs = realloc(jobs, (job_count + 1) * sizeof *jobs)) == NULL)
        die("realloc");
    pid_t root = getpid(), pid = fork();
    if (pid == 0) {
        close(line);
        close(events);
        sigset_t all; /* as it was before limit_lifetime */
        sigfillset(&all);
        sigprocmask(SIG_SETMASK, &all, NULL);
        wake_by(its_line);
        job_serve(its_line, root);
    }
    if (pid > 0)
        jobs[job_count++] = pid;
    else
        frame_send(its_line, FRAME_OF(FRAME_FAILED, STEP_SETUP, errno));
    close(its_line);
}

/* If a job keeper is killed, this process inherits its tree and ends it. A stopped job keeper could
 * not end its tree when its line closes, so it is killed. */
static void reap_jobs(void)
{
    bool strays = false;
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | WUNTRACED | __WALL)) > 0;) {
        pid_t *job = find_job(pid);
        if (WIFSTOPPED(status))
            kill(pid, SIGKILL);
        else if (job != NULL)
            *job = jobs[--job_count];
        strays |= job == NULL || status != 0;
    }
    size_t refused;
    if (strays)
        reap_kill_children(is_job, &refused);
}

/* Connect to the broker from inside a container. The broker cannot see the image's files, so it is
 * first told where bash is. */
static int call_broker(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char shell[256] = "";
    for (const char *folder = getenv("PATH"); folder != NULL && shell[0] == '\0';) {
        int length = (int)strcspn(folder, ":");
        if (snprintf(shell, sizeof shell, "%.*s/bash", length, folder) >= (int)sizeof shell ||
            folder[0] != '/' || access(shell, X_OK) < 0 || access(shell, W_OK) == 0)
            memset(shell, 0, sizeof shell);
        folder = folder[length] ? folder + length + 1 : NULL;
    }
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    int line = socket(AF_UNIX, SOCK_STREAM, 0);
    if (line < 0 || connect(line, (struct sockaddr *)&address, sizeof address) < 0 ||
        send(line, shell, sizeof shell, MSG_NOSIGNAL) != (ssize_t)sizeof shell) {
        perror("execbroker-keeper: connect");
        exit(125);
    }
    return line;
}

/* This is the container's first process, so the kernel ends all the others with it. */
static void expire(int number, siginfo_t *info, void *context)
{
    (void)number, (void)context;
    if (info->si_code == SI_KERNEL)
        _exit(124);
}

/* The limit is enforced in a signal handler, which runs even if this process is blocked on half a
 * frame from a hung broker. */
static void limit_lifetime(unsigned seconds)
{
    struct sigaction action = {.sa_sigaction = expire, .sa_flags = SA_SIGINFO | SA_RESTART};
    sigemptyset(&action.sa_mask);
    sigaddset(&action.sa_mask, SIGALRM);
    if (sigaction(SIGALRM, &action, NULL) < 0 ||
        sigprocmask(SIG_UNBLOCK, &action.sa_mask, NULL) < 0)
        die("lifetime");
    alarm(seconds);
}

/* In a container, links to this program stand in for programs that exist only outside it. */
static void refuse_as_stand_in(void)
{
    static const char folder[] = "/.execbroker/bin/";
    const char *called = (const char *)getauxval(AT_EXECFN);
    if (called == NULL || strncmp(called, folder, sizeof folder - 1) != 0)
        return;
    fprintf(stderr, "%s: not in the image, and no rule sends this use of it to the machine\n",
            called + sizeof folder - 1);
    exit(127);
}

int main(int argc, char **argv)
{
    refuse_as_stand_in();
    if (argc == 2 && strcmp(argv[1], "--probe") == 0)
        return signal(SIGCHLD, SIG_DFL) == SIG_ERR ? errno : spawn_probe();
    bool calls = argc == 5 && !strcmp(argv[1], "--connect") && !strcmp(argv[3], "--lifetime");
    if (!calls && (argc != 3 || strcmp(argv[1], "--fd") != 0)) {
        fputs("execbroker-keeper is started by execbroker, not by hand.\n", stderr);
        return 125;
    }
    int line = calls ? call_broker(argv[2]) : atoi(argv[2]);
    /* The tree runs as the same user: keep it out of this process's memory and descriptors. */
    if (prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) < 0 || fcntl(line, F_SETFD, FD_CLOEXEC) < 0)
        die("start");
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        fcntl(fd, F_SETFD, FD_CLOEXEC);
    /* A command's descriptors keep their numbers, however high. Its own limit is set later. */
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){files.rlim_max, files.rlim_max});
    int events = reap_prepare();
    if (events < 0)
        die("subreaper");
    if (turns_prepare() < 0)
        die("start");
    wake_by(line);
    if (calls)
        limit_lifetime((unsigned)atoi(argv[4]));

    enum frame_status status = frame_send(line, &(struct frame){.kind = FRAME_READY});
    while (status == FRAME_OK) {
        struct pollfd watch[] = {{line, POLLIN, 0}, {events, POLLIN, 0}};
        struct frame frame;
        if (poll(watch, 2, -1) < 0 && errno != EINTR)
            die("poll");
        if (watch[1].revents) {
            reap_acknowledge(events);
            reap_jobs();
        }
        if (watch[0].revents && (status = frame_receive(line, &frame)) == FRAME_OK) {
            if (frame.kind == FRAME_SOCKET && frame.fd_count == 0)
                status = sockets_lend(line, &frame);
            else if (frame.kind == FRAME_JOB && frame.fd_count == 1)
                start_job(frame.fds[0], line, events);
            else
                break;
            frame_free(&frame);
        }
    }
    reap_everything();
    return 0;
}
