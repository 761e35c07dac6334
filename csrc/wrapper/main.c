/* execve-wrapper PATH ARGV0 [ARG...]: runs in place of a program, and carries out the broker's
 * verdict on it. Anything but a clear Run or Escalate is a denial. */
#include "../standin/standin.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SHEBANG_MAX 256 /* as much as Linux reads */
#define HEAD_START 4096 /* fits the buffer of any new socket */

const struct role role = {"cannot escalate", "cannot escalate from this directory",
                          "lost the escalated command", 126};

static _Noreturn void deny(const char *reason, const char *detail)
{
    say("Execution denied: ", reason, detail ? ": " : NULL, detail, NULL);
    _exit(1);
}

/* Split a `#!` line as the kernel does: the interpreter, then all the rest as one argument. */
static size_t read_shebang(const char *path, char **words)
{
    static char head[SHEBANG_MAX];
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return 0;
    ssize_t size = read(fd, head, sizeof head - 1);
    close(fd);
    if (size < 2 || head[0] != '#' || head[1] != '!')
        return 0;
    char *end = head + strcspn(head, "\n");
    while (end[-1] == ' ' || end[-1] == '\t')
        end--;
    *end = '\0';
    words[0] = head + 2 + strspn(head + 2, " \t");
    char *gap = words[0] + strcspn(words[0], " \t");
    if (*gap == '\0')
        return gap > words[0];
    words[1] = gap + strspn(gap, " \t");
    *gap = '\0';
    return 2;
}

static char *resolve(char *path, char *buffer)
{
    return realpath(path, buffer) != NULL ? buffer : path;
}

static void describe(char *path, char **argv, uint8_t **data, size_t *size)
{
    static char program[PATH_MAX], directory[PATH_MAX], interpreter[PATH_MAX];
    size_t argc = 0;
    while (argv[argc] != NULL)
        argc++;
    char **strings = malloc((6 + argc) * sizeof *strings);
    if (strings == NULL)
        deny("cannot ask the broker", strerror(errno));
    size_t words = read_shebang(path, strings + 4);
    strings[0] = path;
    strings[1] = resolve(path, program);
    strings[2] = getcwd(directory, sizeof directory) != NULL ? directory : ""; /* deleted */
    strings[3] = words > 0 ? resolve(strings[4], interpreter) : "";
    memcpy(strings + 4 + words, argv, argc * sizeof *argv);

    struct frame *frame = FRAME_OF(FRAME_EXEC, getpid(), 0, (int64_t)words);
    frame->strings = strings;
    frame->string_count = 4 + words + argc;
    enum frame_status status = frame_encode(frame, data, size);
    if (status != FRAME_OK)
        deny("cannot ask the broker", frame_describe(status));
}

/* Put an exec to the broker over the inherited socket. Return the line for the answer. */
static int ask(int gate, char *path, char **argv)
{
    uint8_t *data;
    size_t size;
    int pair[2];
    describe(path, argv, &data, &size);
    if (fcntl(gate, F_GETFD) < 0)
        deny("there is no broker to ask", "the descriptor in ESCALATE_SOCKET is closed");
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair) < 0 || (pair[0] = own(pair[0])) < 0 ||
        (pair[1] = own(pair[1])) < 0)
        deny("cannot ask the broker", strerror(errno));

    /* The start of the frame goes first, so that the broker mostly finds all of it waiting. */
    size_t first = size < HEAD_START ? size : HEAD_START;
    if (wire_send(pair[0], data, first, NULL, 0) < 0)
        deny("cannot reach the broker", strerror(errno));
    while (wire_send(gate, &(uint8_t){FRAME_VERSION}, 1, &pair[1], 1) < 0)
        if (!wait_for_room())
            deny("cannot reach the broker", strerror(errno));
    close(pair[1]);
    /* If this fails the broker has hung up, and may have left its reason to be read. */
    wire_send(pair[0], data + first, size - first, NULL, 0);
    return pair[0];
}

/* The line to the broker, by way of the keeper that diverted this process. -1 on failure. */
static int call_keeper(const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX}; /* a leading NUL makes it abstract */
    size_t size = strnlen(name, sizeof address.sun_path - 1);
    memcpy(address.sun_path + 1, name, size);
    size += offsetof(struct sockaddr_un, sun_path) + 1;
    int call = own(socket(AF_UNIX, SOCK_SEQPACKET, 0));
    while (call >= 0 && connect(call, (struct sockaddr *)&address, (socklen_t)size) < 0)
        if (errno != EINTR)
            return -1;
    if (call < 0)
        return -1;
    struct frame answer;
    enum frame_status status = frame_receive(call, &answer);
    if (status != FRAME_OK || answer.kind != FRAME_CALL || answer.fd_count != 1) {
        errno = status == FRAME_BAD_FDS ? EMFILE : ECONNREFUSED;
        return -1;
    }
    close(call);
    return own(answer.fds[0]);
}

static const char *after(const char *prefix, const char *text)
{
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

/* The patched shell repeats the variable as argv[0], where `unset` and `exec -c` cannot reach. */
static int find_gate(const char *self)
{
    const char *value = after("ESCALATE_SOCKET=", self);
    if (value == NULL)
        value = getenv("ESCALATE_SOCKET");
    if (value == NULL || *value == '\0')
        deny("there is no broker to ask", "ESCALATE_SOCKET is not set");
    char *end;
    long number = strtol(value, &end, 10);
    if (*end != '\0' || number < 0 || number > INT_MAX)
        deny("there is no broker to ask", "ESCALATE_SOCKET is not a descriptor number");
    return (int)number;
}

static _Noreturn void run(const char *path, char **argv)
{
    execve(path, argv, environ);
    int error = errno;
    say("execve-wrapper: ", path, error == ENOEXEC ? ": cannot execute binary file: " : ": ",
        strerror(error), NULL);
    _exit(error == ENOENT ? 127 : 126);
}

int main(int argc, char **argv)
{
    /* Under the trace gate the keeper has asked already, and there is no Run to carry out. */
    const char *keeper = argc > 0 ? after("ESCALATE_KEEPER=", argv[0]) : NULL;
    if (keeper == NULL && argc < 3)
        deny("usage", "execve-wrapper PATH ARGV0 [ARG...]");
    int gate = keeper != NULL ? -1 : find_gate(argv[0]);
    int line = keeper != NULL ? call_keeper(keeper) : ask(gate, argv[1], argv + 2);
    if (line < 0)
        deny("cannot reach the keeper", strerror(errno));

    struct frame verdict;
    enum frame_status status = frame_receive(line, &verdict);
    if (status == FRAME_CLOSED)
        deny("the broker ended the request without a verdict", NULL);
    if (status == FRAME_OK && verdict.number_count == 0 && verdict.fd_count == 0) {
        if (verdict.kind == FRAME_RUN && verdict.string_count == 0 && keeper == NULL)
            run(argv[1], argv + 2);
        if (verdict.kind == FRAME_ESCALATE && verdict.string_count == 0)
            stand_in(line, gate);
        if (verdict.kind == FRAME_DENY && verdict.string_count == 1)
            deny(verdict.strings[0], NULL);
    }
    deny("bad reply from the broker", frame_describe(status));
}
