/* execve-wrapper PATH ARGV0 [ARG...]. Anything but a clear Run or Escalate is a denial. */
#include "wrapper.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const struct role role = {"cannot escalate", "cannot escalate from this directory",
                          "lost the escalated command", 126};

void deny(const char *reason, const char *detail)
{
    say("Execution denied: ", reason, detail ? ": " : NULL, detail, NULL);
    _exit(1);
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
