/* A job keeper: starts one command, reports on it, and outlives every descendant of it. */
#include "debug/debug.h"
#include "files/files.h"
#include "gate/gate.h"
#include "keeper.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define EVENTS_PER_TURN 64 /* then the broker's line gets a turn */

static bool traced;
/* Counts SIGCONTs passed on, so that a stale STOPPED frame can be recognised. */
static int64_t continues;
static uint64_t passed_on;  /* signals that went to the leader alone */

static _Noreturn void fail(enum step step)
{
    report(FRAME_OF(FRAME_FAILED, step, errno));
    job_finish();
}

static void leader_ended(int status)
{
    int failure[2], signal_number = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    /* The wrapper cannot tell a signal to itself from one to its group, as `timeout` sends. If
     * one was fatal to the command, the rest of the command's group gets it too. */
    if (signal_number > 0 && passed_on >> (signal_number - 1) & 1)
        kill(-job_leader.pid, signal_number);
    job_leader.pid = 0;
    writers_report();
    if (recv(job_leader.outcome, failure, sizeof failure, MSG_DONTWAIT) == sizeof failure)
        report(FRAME_OF(FRAME_FAILED, failure[0], failure[1]));
    else
        report(FRAME_OF(FRAME_EXITED, WIFEXITED(status) ? WEXITSTATUS(status) : 0, signal_number));
}

/* Handle a batch of wait statuses. Returns whether more may be waiting. */
static bool reap(void)
{
    for (int turn = 0; turn < EVENTS_PER_TURN; turn++) {
        int status;
        pid_t pid = statuses_next(&status, tracees_count());
        if (pid < 0 && errno == ECHILD)
            job_finish();
        if (pid <= 0)
            return false;
        int stop = traced ? trace_event(pid, status) : WIFSTOPPED(status) ? WSTOPSIG(status) : 0;
        if (pid == job_leader.pid && stop != 0)
            report(FRAME_OF(FRAME_STOPPED, stop, continues));
        else if (pid == job_leader.pid && !WIFSTOPPED(status))
            leader_ended(status);
    }
    return true;
}

static void pass_on(int64_t signal_number, bool to_group)
{
    if (job_leader.pid == 0 || signal_number < 1 || signal_number > ATTRIBUTE_LAST_SIGNAL)
        return;
    continues += signal_number == SIGCONT;
    if (!to_group)
        passed_on |= (uint64_t)1 << (signal_number - 1);
    /* A shell with job control may have left the group that it began in. */
    if (!to_group || kill(-job_leader.pid, (int)signal_number) < 0)
        kill(job_leader.pid, (int)signal_number);
}

static void receive(struct frame *frame)
{
    if (frame_receive(job_line, frame) != FRAME_OK)
        job_finish();
}

static void obey(void)
{
    struct frame frame;
    receive(&frame);
    bool is_verdict = frame.kind == FRAME_RUN || frame.kind == FRAME_DIVERT;
    if (is_verdict && frame.number_count == 2)
        trace_verdict((pid_t)frame.numbers[0], frame.numbers[1], frame.kind == FRAME_RUN);
    else if (frame.kind == FRAME_REPLY && frame.number_count >= 2)
        calls_reply(&frame);
    else if (frame.kind == FRAME_SIGNAL && frame.number_count == 2)
        pass_on(frame.numbers[0], frame.numbers[1]);
    else if (frame.kind == FRAME_SPOOL && frame.number_count == 3 && frame.fd_count == 1)
        spool_take(&frame);
    else if (frame.kind == FRAME_DEBUG && frame.number_count == 1 && frame.fd_count == 1)
        link_accept(&frame);
    else if (frame.kind == FRAME_WATCH)
        watch_set(&frame);
    else if (frame.kind == FRAME_FOREGROUND)
        terminal_give(job_leader.pid);
    else
        job_finish();
    frame_free(&frame);
}

static void open_terminal(void)
{
    int ends[2];
    if (terminal_open(ends) < 0)
        fail(STEP_SETUP);
    report(&(struct frame){.kind = FRAME_PTY, .fds = ends, .fd_count = 2});
    close(ends[0]);
}

static void start(void)
{
    struct frame frame;
    bool foreground = false;
    receive(&frame);
    if (frame.kind == FRAME_TERMINAL && frame.number_count == 1) {
        foreground = frame.numbers[0];
        frame_free(&frame);
        open_terminal();
        receive(&frame);
    }
    if (frame.kind == FRAME_LIMITS) {
        usage_set(&frame);
        receive(&frame);
    }
    if (frame.kind == FRAME_WATCH) {
        watch_set(&frame);
        frame_free(&frame);
        receive(&frame);
    }
    if (!spawn_is_valid(&frame))
        job_finish();
    traced = frame.numbers[SPAWN_FLAGS] & SPAWN_TRACED;
    call_groups = (unsigned)(frame.numbers[SPAWN_FLAGS] >> SPAWN_CALLS_SHIFT);
    files_in_sandbox = requests_are_confined = call_groups & CALLS_SANDBOX;
    if (files_in_sandbox && connect_is_checked())
        call_groups |= CALLS_UNIX;
    if (!ARCH_NOTIFIES)
        call_groups &= ~(unsigned)CALLS_MADE;
    if (spawn_start(&frame, foreground, &job_leader) < 0)
        fail(job_leader.pid > 0 ? STEP_TRACE : STEP_SETUP);
    if (traced)
        trace_begin(job_leader.pid, frame.numbers[SPAWN_FLAGS] & SPAWN_JUDGED);
    frame_free(&frame);
}

void job_serve(int line, pid_t root)
{
    job_line = line;
    /* This process leads the session, so the command's group is not orphaned: the kernel would
     * discard a SIGTSTP to one that is. */
    int events = reap_prepare();
    if (events < 0 || setsid() < 0 || turns_join() < 0)
        fail(STEP_SETUP);
    /* Without the root keeper, nothing would end the tree if this process were killed. */
    if (prctl(PR_SET_PDEATHSIG, SIGCHLD, 0, 0, 0) < 0)
        fail(STEP_SETUP);
    if (getppid() != root)
        job_finish();
    start();

    for (bool busy = false, is_listening = true;;) {
        struct pollfd watch[] = {{line, POLLIN, 0},
                                 {events, POLLIN, 0},
                                 {divert_listener, POLLIN, 0},
                                 {is_listening ? listener : -1, POLLIN, 0},
                                 {links_events, POLLIN, 0}};
        int trace_wait = trace_tick(), report_wait = report_tick();
        int timeout = busy ? 0 : report_wait >= 0 ? report_wait : trace_wait;
        timeout = statuses_tick(usage_tick(writers_tick(links_tick(timeout))));
        if (poll(watch, 5, timeout) < 0 && errno != EINTR)
            job_finish();
        if (watch[1].revents)
            statuses_expect(reap_acknowledge(events));
        if (getppid() != root)
            job_finish();
        if (watch[0].revents)
            obey();
        if (watch[2].revents)
            trace_answer_call();
        if (watch[3].revents & POLLIN)
            calls_notified();
        is_listening &= !(watch[3].revents & POLLHUP);
        if (watch[4].revents)
            debug_receive();
        if (watch[1].revents || busy || statuses_due())
            busy = reap();
    }
}
