/* A stub program that reports what it inherited. With no arguments it prints its argv[0]. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#define IS(word) (strcmp(argv[1], word) == 0)

static void state(void)
{
    struct rlimit limit;
    struct sigaction action;
    sigset_t blocked;
    printf("umask %o\nnice %d\n", umask(0), getpriority(PRIO_PROCESS, 0));
    getrlimit(RLIMIT_NOFILE, &limit);
    printf("files %ld %ld\n", (long)limit.rlim_cur, (long)limit.rlim_max);
    for (int n = 0; getrlimit(n, &limit) == 0; n++)
        printf("limit %d %ld %ld\n", n, (long)limit.rlim_cur, (long)limit.rlim_max);
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (int n = 1; n <= SIGRTMAX; n++) {
        if (sigaction(n, NULL, &action) == 0 && action.sa_handler == SIG_IGN)
            printf("ignored %d\n", n);
        if (sigismember(&blocked, n) == 1)
            printf("blocked %d\n", n);
    }
}

/* Work, by adding to a file, for a minute at most. */
static int tick(const char *path)
{
    int fd = open(path, O_WRONLY | O_CREAT | O_APPEND, 0666);
    for (int n = 0; n < 12000 && write(fd, ".", 1) == 1; n++)
        usleep(5000);
    return 1;
}

static void on_signal(int number)
{
    _exit(number);
}

int main(int argc, char **argv)
{
    if (argc < 2)
        return puts(argv[0]) < 0;
    if (IS("args")) {
        for (int i = 2; i < argc; i++)
            printf("[%s]", argv[i]);
        puts("");
    } else if (IS("env")) {
        for (int i = 2; i < argc; i++)
            if (getenv(argv[i]))
                printf("%s=%s\n", argv[i], getenv(argv[i]));
    } else if (IS("fds")) { /* to stdout, or to the descriptor given */
        int out = argc > 2 ? atoi(argv[2]) : 1;
        const char *gate = getenv("ESCALATE_SOCKET");
        for (int fd = 0; fd < 1024; fd++)
            if (fcntl(fd, F_GETFD) >= 0 && !(gate && atoi(gate) == fd))
                dprintf(out, "%d ", fd);
        dprintf(out, "\n");
    } else if (IS("write")) {
        for (int i = 2; i < argc; i++)
            if (dprintf(atoi(argv[i]), "%s\n", argv[i]) < 0)
                return 1;
    } else if (IS("cat")) {
        FILE *file = fopen(argv[2], "r");
        for (int c; file && (c = getc(file)) != EOF;)
            putchar(c);
        return !file;
    } else if (IS("touch")) {
        return creat(argv[2], 0666) < 0;
    } else if (IS("yes")) {
        while (puts("y") >= 0)
            continue;
    } else if (IS("exit")) {
        return atoi(argv[2]);
    } else if (IS("raise")) {
        raise(atoi(argv[2]));
    } else if (IS("state")) {
        state();
    } else if (IS("tick")) {
        return tick(argv[2]);
    } else if (IS("catch")) { /* tick until the signal comes, and exit with its number */
        signal(atoi(argv[3]), on_signal);
        return tick(argv[2]);
    } else {
        return 99;
    }
    return 0;
}
