/* execbroker-bash [BASH'S ARGUMENTS]: stands in for a bash that runs in a session's sandbox. */
#include "../standin/standin.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* These names must match those in dropin/listener.py. */
#define FOLDER_PREFIX "execbroker-shell-"
#define DEFAULT_SOCKET "/tmp/execbroker-%u/serve-%016llx"

#define REFUSED 125
#define ADVICE "\nStart one with `execbroker serve` in the project's folder."

const struct role role = {"cannot start the shell", "cannot start the shell in this directory",
                          "lost the broker", REFUSED};

/* The line to the broker at `path`, or -1 and errno. */
static int call(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    if (strlen(path) >= sizeof address.sun_path) {
        errno = ENAMETOOLONG;
        return -1;
    }
    strcpy(address.sun_path, path);
    int line = own(socket(AF_UNIX, SOCK_STREAM, 0));
    if (line < 0)
        fail(role.cannot_start, strerror(errno));
    while (connect(line, (struct sockaddr *)&address, sizeof address) < 0) {
        int error = errno;
        if (error != EINTR) {
            close(line);
            errno = error;
            return -1;
        }
    }
    /* Check who is listening, since it is about to get the caller's variables and descriptors. */
    struct ucred peer;
    if (getsockopt(line, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) < 0 ||
        peer.uid != geteuid())
        fail("the socket is another user's", path);
    return line;
}

/* A socket that was named is the only one tried: another broker may have other rules. */
static int call_named(const char *path)
{
    int line = call(path);
    if (line < 0) {
        say("execbroker: no broker answers at ", path, ": ", strerror(errno), ADVICE, NULL);
        _exit(REFUSED);
    }
    return line;
}

/* If `self` is the link in a drop-in shell's folder, the socket beside it. */
static const char *beside(const char *self)
{
    static char path[PATH_MAX];
    const char *name = self != NULL ? strrchr(self, '/') : NULL, *folder = name;
    if (name == NULL || strcmp(name, "/bash") != 0)
        return NULL;
    while (folder > self && folder[-1] != '/')
        folder--;
    if (strncmp(folder, FOLDER_PREFIX, strlen(FOLDER_PREFIX)) != 0)
        return NULL;
    snprintf(path, sizeof path, "%.*s/socket", (int)(name - self), self);
    return path;
}

/* The broker of the nearest workspace, whose socket is named by the FNV-1a hash of its path. */
static int call_default(const char *directory)
{
    for (size_t size = strlen(directory); size > 0; size--) {
        if (directory[size] != '/' && directory[size] != '\0')
            continue;
        unsigned long long hash = 0xcbf29ce484222325;
        for (size_t i = 0; i < size; i++)
            hash = (hash ^ (unsigned char)directory[i]) * 0x100000001b3;
        char path[64];
        snprintf(path, sizeof path, DEFAULT_SOCKET, (unsigned)getuid(), hash);
        int line = call(path);
        if (line >= 0)
            return line;
    }
    fail("no broker serves this folder", "nothing was run." ADVICE);
}

static int find_broker(const char *name, const char *directory)
{
    /* After a PATH search only AT_EXECFN has the full path. On a `#!` line only argv[0] has it. */
    const char *path = beside((const char *)getauxval(AT_EXECFN));
    if (path == NULL && (path = beside(name)) == NULL)
        path = getenv("EXECBROKER_SOCKET");
    return path != NULL && *path != '\0' ? call_named(path) : call_default(directory);
}

int main(int argc, char **argv)
{
    static char directory[PATH_MAX];
    if (argc < 1)
        fail(role.cannot_start, "there is no argv[0]");
    if (getcwd(directory, sizeof directory) == NULL)
        fail(role.cannot_start_here, errno == ENOENT ? "it has been deleted" : strerror(errno));
    int line = find_broker(argv[0], directory);

    struct frame *frame = FRAME_OF(FRAME_EXEC, getpid(), 0, 0);
    frame->string_count = 4 + (size_t)argc;
    if ((frame->strings = malloc(frame->string_count * sizeof *argv)) == NULL)
        fail(role.cannot_start, strerror(errno));
    memcpy(frame->strings, (char *[]){"", "", directory, ""}, 4 * sizeof *argv);
    memcpy(frame->strings + 4, argv, (size_t)argc * sizeof *argv);
    /* There is no verdict to wait for. A broker that has hung up left its reason to be read. */
    enum frame_status status = frame_send(line, frame);
    if (status != FRAME_OK && status != FRAME_CLOSED)
        fail(role.cannot_start, frame_describe(status));
    stand_in(line, -1);
}
