/* execbroker-file: copy one regular file into or out of a sandbox, with that sandbox's rights.
 *
 *   execbroker-file read PATH MOST > content
 *   execbroker-file write PATH < content
 *
 * "read" fails on a file of more than MOST bytes, and "write" makes any missing folders. The exit
 * status is 0, or the errno of what failed. It starts no other program, so no rule bears on it.
 */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static int copy(int from, int to, unsigned long long most)
{
    static char buffer[1 << 16];
    for (;;) {
        ssize_t got = read(from, buffer, sizeof buffer);
        if (got <= 0)
            return got ? errno : 0;
        if ((unsigned long long)got > most)
            return EFBIG;
        most -= (unsigned long long)got;
        for (ssize_t done = 0, put; done < got; done += put)
            if ((put = write(to, buffer + done, (size_t)(got - done))) < 0)
                return errno;
    }
}

/* Without O_NONBLOCK, a FIFO in the file's place would hold the open for ever. */
static int open_regular(const char *path, int flags)
{
    struct stat status;
    int fd = open(path, flags | O_NONBLOCK | O_NOCTTY, 0666);
    if (fd < 0 || fstat(fd, &status))
        return -1;
    if (S_ISREG(status.st_mode))
        return fd;
    errno = S_ISDIR(status.st_mode) ? EISDIR : ENXIO;
    return -1;
}

static int make_parents(char *path)
{
    for (char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (access(path, F_OK) && mkdir(path, 0777) && errno != EEXIST)
            return errno;
        *slash = '/';
    }
    return 0;
}

int main(int argc, char **argv)
{
    if (argc == 4 && !strcmp(argv[1], "read")) {
        int fd = open_regular(argv[2], O_RDONLY);
        return fd < 0 ? errno : copy(fd, STDOUT_FILENO, strtoull(argv[3], NULL, 10));
    }
    if (argc != 3 || strcmp(argv[1], "write")) {
        fputs("usage: execbroker-file read PATH MOST | write PATH\n", stderr);
        return EINVAL;
    }
    int failure = make_parents(argv[2]);
    if (failure)
        return failure;
    int fd = open_regular(argv[2], O_WRONLY | O_CREAT | O_TRUNC);
    if (fd < 0)
        return errno;
    failure = copy(STDIN_FILENO, fd, ULLONG_MAX);
    return failure ? failure : close(fd) ? errno : 0;
}
