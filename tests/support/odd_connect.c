/* Connects to 127.0.0.1:80 in an unusual way, checks the peer and an echo, and exits with the errno.
 * Built without PIE, so that its static data has addresses that fit a 32-bit call. */
#include <arpa/inet.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdint.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static struct sockaddr_in to, peer;

/* Stops every call, under the label that the keeper's own filter gives to an exec. */
static int with_own_filter(int fd)
{
    struct sock_filter all = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRACE);
    if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &all}))
        _exit(200);
    return connect(fd, (struct sockaddr *)&to, sizeof to) < 0 ? errno : 0;
}

#ifdef __x86_64__
static char stack[4096] __attribute__((aligned(16)));

/* Runs on a stack below 4 GiB, as a 32-bit program does. */
static int call32(long number, long a, long b, long c)
{
    long kept = b;
    __asm__ volatile("mov %%rsp, %%r12; mov %4, %%rsp; int $0x80; mov %%r12, %%rsp"
                     : "+a"(number), "+c"(kept)
                     : "b"(a), "d"(c), "r"(stack + sizeof stack / 2)
                     : "r8", "r9", "r10", "r11", "r12", "memory");
    return kept == b ? -(int)number : 201;
}

static int narrow(int fd, int packed)
{
    static uint32_t words[3];
    words[0] = fd, words[1] = (uintptr_t)&to, words[2] = sizeof to;
    int error = packed ? call32(102, 3, (long)words, 0) : call32(362, fd, (long)&to, sizeof to);
    return words[1] == (uintptr_t)&to ? error : 202;
}
#else
#define narrow(fd, packed) ENOSYS
#endif

int main(int argc, char **argv)
{
    char byte = 0;
    to = (struct sockaddr_in){AF_INET, htons(80), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    int error = argv[argc - 1][0] == 'o' ? with_own_filter(fd) : narrow(fd, argv[1][0] == 's');
    if (error != 0)
        return error;
    getpeername(fd, (struct sockaddr *)&peer, &(socklen_t){sizeof peer});
    return memcmp(&peer, &to, 8) || write(fd, &byte, 1) != 1 || read(fd, &byte, 1) != 1 ? 203 : 0;
}
