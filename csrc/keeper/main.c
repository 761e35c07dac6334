/* The root keeper: forks a job keeper for each line that the broker sends. */
#include "keeper.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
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

/* A stopped keeper could not see its line close. Have the kernel continue it whenever the line
 * stirs, which needs no living broker. SIGCONT does that even while it is blocked. */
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
        wake_by(its_line);
        job_serve(its_line, root);
    }
    if (pid > 0)
        jobs[job_count++] = pid;
    else
        frame_send(its_line, FRAME_OF(FRAME_FAILED, STEP_SETUP, errno));
    close(its_line);
}

/* A job keeper that was killed leaves its tree to this process, which ends it. One that was
 * stopped could not do its duty when its line closes, so it is killed. */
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

int main(int argc, char **argv)
{
    if (argc == 2 && strcmp(argv[1], "--probe") == 0)
        return signal(SIGCHLD, SIG_DFL) == SIG_ERR ? errno : spawn_probe();
    if (argc != 3 || strcmp(argv[1], "--fd") != 0) {
        fputs("execbroker-keeper is started by execbroker, not by hand.\n", stderr);
        return 125;
    }
    int line = atoi(argv[2]);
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
    wake_by(line);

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
            if (frame.kind != FRAME_JOB || frame.fd_count != 1)
                break;
            start_job(frame.fds[0], line, events);
            frame_free(&frame);
        }
    }
    reap_everything();
    return 0;
}
