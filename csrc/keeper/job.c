/* A job keeper: starts one command, reports on it, and outlives every descendant of it. */
#include "keeper.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static int line;
static struct child leader;   /* its pid is 0 once it is reaped */
static int64_t continues;     /* SIGCONTs passed on, so that a stale STOPPED can be told */
static uint64_t passed_on;    /* signals that went to the leader alone */

static _Noreturn void finish(void)
{
    if (leader.pid > 0)
        kill(-leader.pid, SIGKILL);
    size_t survivors = reap_everything();
    if (survivors > 0)
        frame_send(line, FRAME_OF(FRAME_SURVIVORS, (int64_t)survivors));
    _exit(0);
}

static void report(const struct frame *frame)
{
    if (frame_send(line, frame) != FRAME_OK)
        finish();
}

static void leader_ended(int status)
{
    int failure[2], signal_number = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    /* The wrapper cannot tell a signal to itself from one to its group, as `timeout` sends. If
     * one was fatal to the command, the rest of the command's group gets it too. */
    if (signal_number > 0 && passed_on >> (signal_number - 1) & 1)
        kill(-leader.pid, signal_number);
    leader.pid = 0;
    if (recv(leader.report, failure, sizeof failure, MSG_DONTWAIT) == sizeof failure)
        report(FRAME_OF(FRAME_FAILED, failure[0], failure[1]));
    else
        report(FRAME_OF(FRAME_EXITED, WIFEXITED(status) ? WEXITSTATUS(status) : 0, signal_number));
}

static void reap(void)
{
    int status;
    pid_t pid;
    while ((pid = waitpid(-1, &status, WNOHANG | WUNTRACED | __WALL)) > 0) {
        if (pid == leader.pid && WIFSTOPPED(status))
            report(FRAME_OF(FRAME_STOPPED, WSTOPSIG(status), continues));
        else if (pid == leader.pid)
            leader_ended(status);
    }
    if (pid < 0 && errno == ECHILD)
        _exit(0);
}

static void pass_on(int64_t signal_number, bool to_group)
{
    if (leader.pid == 0 || signal_number < 1 || signal_number > ATTRIBUTE_LAST_SIGNAL)
        return;
    continues += signal_number == SIGCONT;
    if (!to_group)
        passed_on |= (uint64_t)1 << (signal_number - 1);
    /* A shell with job control may have left the group that it began in. */
    if (!to_group || kill(-leader.pid, (int)signal_number) < 0)
        kill(leader.pid, (int)signal_number);
}

static void obey(void)
{
    struct frame frame;
    if (frame_receive(line, &frame) != FRAME_OK)
        finish();
    if (frame.kind == FRAME_SIGNAL && frame.number_count == 2)
        pass_on(frame.numbers[0], frame.numbers[1]);
    else
        finish();
    frame_free(&frame);
}

void job_serve(int job_line)
{
    struct frame spawn;
    line = job_line;
    if (frame_receive(line, &spawn) != FRAME_OK || !spawn_is_valid(&spawn))
        finish();
    /* This process leads the session, so the command's group is not orphaned: the kernel would
     * discard a SIGTSTP to one that is. */
    int events = reap_prepare();
    if (events < 0 || setsid() < 0 || spawn_start(&spawn, &leader) < 0) {
        report(FRAME_OF(FRAME_FAILED, STEP_SETUP, errno));
        finish();
    }
    frame_free(&spawn);

    for (;;) {
        struct pollfd watch[] = {{line, POLLIN, 0}, {events, POLLIN, 0}};
        if (poll(watch, 2, -1) < 0 && errno != EINTR)
            finish();
        if (watch[0].revents)
            obey();
        if (watch[1].revents) {
            reap_acknowledge(events);
            reap();
        }
    }
}
