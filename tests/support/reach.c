/* Makes one call for each argument, and prints its errno. An argument is ABI:CALL:NUMBER:NUMBER.
 * Nothing is connected, typed or kept. Built without PIE, so that its data fits a 32-bit call. */
#define _GNU_SOURCE
#include <errno.h>
#include <linux/filter.h>
#include <linux/perf_event.h>
#include <linux/seccomp.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static long make(int narrow, long number, long number32, long a, long b, long c)
{
#ifdef __x86_64__
    if (narrow) {
        long kept[] = {a, b, c};
        __asm__ volatile("int $0x80"
                         : "+a"(number32), "+b"(a), "+c"(b), "+d"(c)
                         : "S"(-1), "D"(0)
                         : "r8", "r9", "r10", "r11", "memory");
        return kept[0] == a && kept[1] == b && (int)kept[2] == (int)c ? (int)number32 : -999;
    }
#endif
    long result = syscall(number, a, b, c, -1L, 0L);
    return result < 0 ? -errno : result;
}

static long call(int narrow, const char *name, long a, long b)
{
    static uint32_t words[3];
    static struct perf_event_attr event;
    event.size = 1; /* no kernel takes this */
    if (!strcmp(name, "socket"))
        return make(narrow, SYS_socket, 359, a, SOCK_DGRAM, b);
    if (!strcmp(name, "socketcall")) {
        words[0] = a, words[1] = SOCK_DGRAM, words[2] = b;
        int family = -1, fd = make(1, 0, 102, 1, (long)words, 77);
        getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family});
        return fd < 0 || family == a ? fd : -998;
    }
    if (!strcmp(name, "relabel")) { /* every later call stops, under the label of an exec */
        struct sock_filter all = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRACE);
        return -prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){1, &all});
    }
    if (!strcmp(name, "undumpable"))
        return prctl(PR_SET_DUMPABLE, 0);
    /* The rest have bad arguments, so the kernel itself would answer with another errno. */
    if (!strcmp(name, "ioctl"))
        return make(narrow, SYS_ioctl, 54, -1, a, 0);
    if (!strcmp(name, "add_key"))
        return make(narrow, SYS_add_key, 286, 0, 0, 0);
    if (!strcmp(name, "request_key"))
        return make(narrow, SYS_request_key, 287, 0, 0, 0);
    if (!strcmp(name, "keyctl"))
        return make(narrow, SYS_keyctl, 288, 9999, 0, 0);
    if (!strcmp(name, "io_uring"))
        return make(narrow, 425, 425, 0, 0, 0);
    if (!strcmp(name, "syslog"))
        return make(narrow, SYS_syslog, 103, 3, 0, -1);
    if (!strcmp(name, "bpf"))
        return make(narrow, SYS_bpf, 357, 9999, 0, 0);
    if (!strcmp(name, "perf"))
        return make(narrow, SYS_perf_event_open, 336, (long)&event, a, 0);
    return -997;
}

int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        char name[32] = "";
        long bits = 0, a = 0, b = 0;
        sscanf(argv[i], "%ld:%31[^:]:%ld:%ld", &bits, name, &a, &b);
        long result = call(bits == 32, name, a, b);
        printf("%s %ld\n", argv[i], result < 0 ? -result : 0);
    }
}
