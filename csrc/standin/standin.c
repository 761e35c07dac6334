/* Standing in for a command that runs elsewhere: it gets this process's context and signals, and
 * this process stops when it stops and ends as it ends. */
#include "standin.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "attributes.h"

struct caught {
    unsigned char number, to_group;
};

static int line;
static int caught_pipe[2];
static int64_t continues; /* SIGCONTs passed on */

void fail(const char *reason, const char *detail)
{
    terminal_release();
    say("execbroker: ", reason, ": ", detail, NULL);
    _exit(role.status);
}

static void on_signal(int number, siginfo_t *info, void *unused)
{
    (void)unused;
    int saved = errno, from_kernel = info->si_code > 0;
    if (from_kernel && (number == SIGSEGV || number == SIGBUS || number == SIGILL))
        _exit(126); /* a fault of the wrapper's own */
    /* The terminal and job control address whole groups. */
    struct caught caught = {(unsigned char)number,
                            from_kernel || number == SIGCONT || number == SIGTSTP};
    if (from_kernel || info->si_pid != getpid())
        while (write(caught_pipe[1], &caught, sizeof caught) < 0 && errno == EINTR)
            continue;
    errno = saved;
}

/* Give a signal the action of another, even one that the C library keeps for itself. musl refuses
 * to touch signal 34, which is SIGRTMIN to every glibc program. */
static void copy_action(int from, int to)
{
    uint64_t action[8]; /* the kernel's own layout, which varies by architecture */
    if (syscall(SYS_rt_sigaction, from, NULL, action, sizeof(uint64_t)) == 0)
        syscall(SYS_rt_sigaction, to, action, NULL, sizeof(uint64_t));
}

static void catch_signal(int number)
{
    struct sigaction action = {.sa_sigaction = on_signal, .sa_flags = SA_SIGINFO};
    sigfillset(&action.sa_mask);
    if (sigaction(number, &action, NULL) < 0)
        copy_action(SIGHUP, number); /* the first to be caught */
}

/* Even ignored and blocked signals are passed on: the command inherits those settings and may
 * change them. */
static void catch_signals(void)
{
    if (pipe(caught_pipe) < 0)
        fail(role.cannot_start, strerror(errno));
    for (int i = 0; i < 2; i++)
        if ((caught_pipe[i] = own(caught_pipe[i])) < 0 ||
            fcntl(caught_pipe[i], F_SETFL, O_NONBLOCK) < 0)
            fail(role.cannot_start, strerror(errno));
    for (int number = 1; number <= ATTRIBUTE_LAST_SIGNAL; number++)
        if (number != SIGCHLD)
            catch_signal(number);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

/* Every descriptor that the program would have inherited, less the gate. */
static size_t list_descriptors(int *fds, size_t room, int gate)
{
    size_t count = 0;
    DIR *folder = opendir("/proc/self/fd");
    if (folder == NULL)
        fail("cannot list the descriptors to pass on", strerror(errno));
    for (struct dirent *entry; (entry = readdir(folder)) != NULL;) {
        int fd = atoi(entry->d_name);
        if (entry->d_name[0] == '.' || fd == gate || fd == dirfd(folder) || fcntl(fd, F_GETFD) != 0)
            continue;
        if (count == room)
            fail(role.cannot_start, "too many descriptors are open");
        fds[count++] = fd;
    }
    closedir(folder);
    return count;
}

static void obey(struct frame *frame, enum frame_status status);

/* Ask for a pty to replace this process's terminal in the command. Returns its slave, or -1. */
static int swap_terminal(void)
{
    int foreground;
    if (!terminal_find(&foreground))
        return -1;
    frame_send(line, FRAME_OF(FRAME_TERMINAL, foreground));
    for (struct frame frame;;) {
        enum frame_status status = frame_receive(line, &frame);
        if (status == FRAME_OK && frame.kind == FRAME_PTY && frame.fd_count == 2) {
            terminal_begin(own(frame.fds[0]));
            return own(frame.fds[1]);
        }
        obey(&frame, status);
    }
}

static void send_context(int gate)
{
    int fds[FRAME_MAX_FDS];
    int64_t numbers[ATTRIBUTE_COUNT + FRAME_MAX_FDS], *targets = numbers + ATTRIBUTE_COUNT;
    size_t count = list_descriptors(fds, FRAME_MAX_FDS - 1, gate);
    attributes_capture(numbers);
    catch_signals();
    int slave = swap_terminal();
    for (size_t i = 0; i < count; i++) {
        targets[i] = fds[i];
        if (terminal_is(fds[i]))
            fds[i] = slave;
    }
    if ((fds[count] = open(".", O_PATH | O_DIRECTORY | O_CLOEXEC)) < 0)
        fail(role.cannot_start_here, strerror(errno));

    struct frame context = {FRAME_CONTEXT, ATTRIBUTE_COUNT + count, 0, count + 1,
                            numbers,       environ,                 fds};
    while (environ[context.string_count] != NULL)
        context.string_count++;
    enum frame_status status;
    while ((status = frame_send(line, &context)) == FRAME_SYSTEM && wait_for_room())
        continue;
    /* A broker that refuses the command hangs up without reading, but has sent its reason. */
    if (status == FRAME_CLOSED)
        for (struct frame frame;;)
            obey(&frame, frame_receive(line, &frame));
    if (status != FRAME_OK)
        fail(role.cannot_start, frame_describe(status));
    /* When the command closes a pipe, its other end must see that. */
    for (size_t i = 0; i < count; i++)
        if (targets[i] != STDERR_FILENO)
            close((int)targets[i]);
    close(fds[count]);
    if (slave >= 0)
        close(slave);
}

static void pass_on(int number, int to_group)
{
    continues += number == SIGCONT;
    frame_send(line, FRAME_OF(FRAME_SIGNAL, number, to_group)); /* a closed line shows on reading */
}

static void pass_on_caught(void)
{
    for (struct caught caught; read(caught_pipe[0], &caught, sizeof caught) == sizeof caught;)
        if (caught.number != SIGWINCH || !terminal_resize())
            pass_on(caught.number, caught.to_group);
}

static void suffer(pid_t target, int number)
{
    if (signal(number, SIG_DFL) == SIG_ERR)
        copy_action(SIGKILL, number); /* whose action is always the default */
    kill(target, number);
}

static void stop_likewise(int number, int64_t continues_seen)
{
    pass_on_caught();
    if (continues_seen != continues)
        return; /* a SIGCONT is already on its way to the command */
    int for_keys = (number == SIGTTIN || number == SIGTTOU) && terminal_withheld();
    if (for_keys && terminal_want()) {
        frame_send(line, &(struct frame){.kind = FRAME_FOREGROUND});
        pass_on(SIGCONT, 1);
        return;
    }
    /* Ctrl-Z should stop the whole job, and so should a read from the background. Both happened on
     * the pty, so the caller's terminal has sent no signal. */
    suffer(terminal_release() || for_keys ? 0 : getpid(), number);
    catch_signal(number);
    pass_on_caught();
    if (continues_seen == continues)
        pass_on(SIGCONT, 1); /* the kernel discards a stop to an orphaned group */
}

static _Noreturn void end_likewise(int code, int number)
{
    terminal_release();
    if (number != 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}); /* leave no core of the stand-in */
        prctl(PR_SET_DUMPABLE, 0, 0, 0, 0); /* a piped core_pattern ignores the limit */
        suffer(getpid(), number);
    }
    _exit(number != 0 ? 128 + number : code);
}

static void obey(struct frame *frame, enum frame_status status)
{
    if (status == FRAME_OK && frame->kind == FRAME_EXITED && frame->number_count == 2)
        end_likewise((int)frame->numbers[0], (int)frame->numbers[1]);
    else if (status == FRAME_OK && frame->kind == FRAME_STOPPED && frame->number_count == 2)
        stop_likewise((int)frame->numbers[0], frame->numbers[1]);
    else if (status == FRAME_OK && frame->kind == FRAME_NOTICE && frame->string_count == 1)
        say("execbroker: ", frame->strings[0], NULL);
    else
        fail(role.lost, frame_describe(status));
    frame_free(frame);
}

void stand_in(int broker_line, int gate)
{
    line = broker_line;
    send_context(gate);
    for (struct frame frame;;) {
        struct pollfd watch[4] = {{line, POLLIN, 0}, {caught_pipe[0], POLLIN, 0}};
        if (poll(watch, 4, terminal_watch(watch + 2)) < 0 && errno != EINTR)
            fail(role.lost, strerror(errno));
        if (!watch[0].revents) /* a notice goes before the output that followed it */
            terminal_relay(watch + 2);
        if (watch[1].revents)
            pass_on_caught();
        if (watch[0].revents)
            obey(&frame, frame_receive(line, &frame));
    }
}
