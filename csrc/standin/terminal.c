/* Relaying between the caller's terminal and an escalated command's own pty.
 *
 * Keystrokes cannot be put back once they are read, and another process in the pipeline may want
 * them. So unless the command clearly has the terminal to itself, it starts in the background of
 * its pty. It gets the keyboard when it stops with SIGTTIN or SIGTTOU. */
#include "standin.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#define FOREGROUND_POLL_MS 100 /* `fg` sends no signal to a job that is running */

static int outer = -1, master = -1;
static int wanted; /* the command is in the foreground of its pty */
static int owned;  /* the outer terminal is raw, and `saved` has its modes */
static int suspend_typed;
static struct termios saved;
static char keys[4096];
static size_t key_count;

static int in_foreground(void)
{
    return tcgetpgrp(outer) == getpgrp();
}

/* While SIGTTIN and SIGTTOU are blocked, a call on the terminal cannot stop this process. */
static void job_control_signals(int how)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGTTIN);
    sigaddset(&set, SIGTTOU);
    sigprocmask(how, &set, NULL);
}

static void set_outer(const struct termios *modes)
{
    job_control_signals(SIG_BLOCK);
    if (in_foreground())
        tcsetattr(outer, TCSANOW, modes);
    job_control_signals(SIG_UNBLOCK);
}

static void copy_modes(void)
{
    struct termios modes;
    if (tcgetattr(outer, &modes) == 0)
        tcsetattr(master, TCSANOW, &modes);
}

int terminal_find(int *foreground)
{
    if ((outer = own(open("/dev/tty", O_RDWR | O_NOCTTY))) < 0)
        return 0;
    *foreground = wanted =
        terminal_is(STDIN_FILENO) && terminal_is(STDOUT_FILENO) && in_foreground();
    return 1;
}

int terminal_is(int fd)
{
    return outer >= 0 && tcgetsid(fd) == getsid(0);
}

void terminal_begin(int pty_master)
{
    master = pty_master;
    fcntl(master, F_SETFL, O_NONBLOCK);
    copy_modes();
    terminal_resize();
}

int terminal_resize(void)
{
    struct winsize size;
    if (master >= 0 && ioctl(outer, TIOCGWINSZ, &size) == 0)
        ioctl(master, TIOCSWINSZ, &size);
    return master >= 0 && wanted;
}

int terminal_want(void)
{
    if (master < 0 || wanted || !in_foreground())
        return 0;
    copy_modes(); /* the modes at start-up may have been those of a line editor */
    return wanted = 1;
}

int terminal_withheld(void)
{
    return master >= 0 && !wanted;
}

static void take(void)
{
    if (tcgetattr(outer, &saved) < 0)
        return;
    struct termios raw = saved;
    cfmakeraw(&raw);
    raw.c_oflag = saved.c_oflag; /* other processes may be writing too */
    set_outer(&raw);
    owned = 1;
    terminal_resize();
}

static void put(const char *data, size_t size)
{
    job_control_signals(SIG_BLOCK);
    for (size_t at = 0; at < size;) {
        ssize_t written = write(outer, data + at, size - at);
        if (written < 0 && errno != EINTR)
            break;
        at += written > 0 ? (size_t)written : 0;
    }
    job_control_signals(SIG_UNBLOCK);
}

/* The pty has turned each newline into CRLF, and the outer terminal would do so again. This looks
 * at the bytes and not at the pty's modes, which may have changed since the bytes were written. */
static void put_exactly(char *data, size_t size)
{
    struct termios modes;
    if (tcgetattr(outer, &modes) < 0 || (modes.c_oflag & (OPOST | ONLCR)) != (OPOST | ONLCR)) {
        put(data, size);
        return;
    }
    int bare = 0; /* a newline from a raw-mode program */
    for (size_t i = 0; i < size; i++)
        bare |= data[i] == '\n' && (i == 0 || data[i - 1] != '\r');
    if (bare && owned) {
        struct termios plain = modes;
        plain.c_oflag &= ~(tcflag_t)OPOST;
        set_outer(&plain);
        put(data, size);
        set_outer(&modes);
        return;
    }
    size_t kept = 0;
    for (size_t i = 0; i < size; i++)
        if (data[i] != '\r' || i + 1 == size || data[i + 1] != '\n')
            data[kept++] = data[i];
    put(data, kept);
}

static void hang_up(void)
{
    close(master);
    master = -1;
}

/* Returns whether there was anything to show. */
static int show(void)
{
    char data[4096];
    ssize_t got = master >= 0 ? read(master, data, sizeof data - 1) : 0;
    if (master >= 0 && (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR)))
        hang_up();
    if (got <= 0)
        return 0;
    if (data[got - 1] == '\r' && read(master, data + got, 1) == 1)
        got++; /* a read may end inside a line's ending */
    put_exactly(data, (size_t)got);
    return 1;
}

/* Ctrl-C must also reach the script or `make` that is waiting for the command. */
static void echo_signals(void)
{
    struct termios inner;
    if (tcgetattr(master, &inner) < 0 || !(inner.c_lflag & ISIG))
        return;
    for (size_t i = 0; i < key_count; i++) {
        cc_t key = (cc_t)keys[i];
        if (key == _POSIX_VDISABLE)
            continue;
        if (key == inner.c_cc[VLNEXT] && inner.c_lflag & ICANON)
            i++;
        else if (key == inner.c_cc[VINTR] || key == inner.c_cc[VQUIT])
            kill(0, key == inner.c_cc[VINTR] ? SIGINT : SIGQUIT);
        else if (key == inner.c_cc[VSUSP])
            suspend_typed = 1;
    }
}

static void read_keys(void)
{
    job_control_signals(SIG_BLOCK);
    ssize_t got = read(outer, keys, sizeof keys);
    job_control_signals(SIG_UNBLOCK);
    if (got > 0) {
        key_count = (size_t)got;
        echo_signals();
    } else if (got == 0 || errno == EIO) {
        owned = 0; /* hung up, or no longer in the foreground */
    }
}

int terminal_watch(struct pollfd watch[2])
{
    if (master >= 0 && wanted && !owned && in_foreground())
        take();
    watch[0] = (struct pollfd){master, (short)(POLLIN | (key_count > 0 ? POLLOUT : 0)), 0};
    watch[1] = (struct pollfd){master >= 0 ? outer : -1, owned && key_count == 0 ? POLLIN : 0, 0};
    return master >= 0 && wanted && !owned ? FOREGROUND_POLL_MS : -1;
}

void terminal_relay(const struct pollfd watch[2])
{
    if (watch[1].revents & (POLLHUP | POLLERR))
        hang_up();
    else if (watch[1].revents)
        read_keys();
    ssize_t written = master >= 0 && key_count > 0 ? write(master, keys, key_count) : 0;
    if (written > 0)
        memmove(keys, keys + written, key_count -= (size_t)written);
    if (watch[0].revents & ~POLLOUT)
        show();
}

int terminal_release(void)
{
    /* Bounded, since something in the background may never stop writing. */
    for (int chunks = 0; chunks < 64 && show(); chunks++)
        continue;
    if (owned)
        set_outer(&saved);
    int typed = suspend_typed;
    owned = suspend_typed = 0;
    return typed;
}
