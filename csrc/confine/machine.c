/* The seccomp filter for --scope. It refuses the calls that reach the machine from inside
 * namespaces. 32-bit programs get the same rules, and keep working. */
#include "bpf.h"
#include "confine.h"

#include <errno.h>
#include <linux/netlink.h>
#include <linux/perf_event.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#ifndef ARCH
void machine_filter_apply(const struct options *options)
{
    (void)options;
}
#else

enum { SOCKETCALL_SOCKET = 1 };

static const struct numbers {
    uint32_t arch, socket, ioctl, add_key, request_key, keyctl, syslog, bpf, perf_event_open;
    uint32_t socketcall; /* or 0 */
} abis[] = {
    {ARCH, SYS_socket, SYS_ioctl, SYS_add_key, SYS_request_key, SYS_keyctl, SYS_syslog, SYS_bpf,
     SYS_perf_event_open, 0},
#if defined __x86_64__
    {AUDIT_ARCH_I386, 359, 54, 286, 287, 288, 103, 357, 336, 102},
#elif defined __aarch64__
    {AUDIT_ARCH_ARM, 281, 54, 309, 310, 311, 103, 386, 364, 0},
#endif
};

/* A network namespace holds these families. It does not hold AF_VSOCK, for one, which leads to the
 * hypervisor, and under WSL2 to Windows. */
static void filter_sockets(const struct numbers *calls, bool traced)
{
    static const uint32_t families[] = {AF_UNIX, AF_INET, AF_INET6};
    /* With these, programs list interfaces, sockets and devices. */
    static const uint32_t netlinks[] = {NETLINK_ROUTE, NETLINK_SOCK_DIAG, NETLINK_KOBJECT_UEVENT,
                                        NETLINK_GENERIC};
    for (size_t i = 0; i < sizeof families / sizeof *families; i++)
        when(calls->socket, 0, ALL, families[i], ALLOW);
    for (size_t i = 0; i < sizeof netlinks / sizeof *netlinks; i++)
        rule(calls->socket, ALLOW, (struct test[]){{0, ALL, AF_NETLINK}, {2, ALL, netlinks[i]}}, 2);
    when(calls->socket, 0, ALL, AF_NETLINK, ERROR(EPROTONOSUPPORT));
    refuse(EAFNOSUPPORT, LIST(calls->socket));
    /* socketcall has the family in memory, which a filter cannot read. The keeper turns it into a
     * plain call of socket, and that meets the rules above. */
    if (calls->socketcall != 0)
        when(calls->socketcall, 0, ALL, SOCKETCALL_SOCKET,
             traced ? SECCOMP_RET_TRACE : ERROR(ENOSYS));
}

void machine_filter_apply(const struct options *options)
{
    for (const struct numbers *calls = abis; calls < abis + sizeof abis / sizeof *abis; calls++) {
        abi_begin(calls->arch);
        /* These type into a terminal, or change how it works. */
        when(calls->ioctl, 1, ALL, TIOCSTI, ERROR(EPERM));
        when(calls->ioctl, 1, ALL, TIOCLINUX, ERROR(EPERM));
        when(calls->ioctl, 1, ALL, TIOCSETD, ERROR(EPERM));
        filter_sockets(calls, options->traced);
        /* As on a kernel that was built without them, which programs put up with. */
        refuse(ENOSYS, LIST(calls->add_key, calls->request_key, calls->keyctl, IO_URING_CALLS));
        refuse(EPERM, LIST(calls->syslog, calls->bpf));
        /* A profiler may watch a process, but not a whole processor or cgroup. */
        when(calls->perf_event_open, 1, ALL, (uint32_t)-1, ERROR(EACCES));
        when(calls->perf_event_open, 4, PERF_FLAG_PID_CGROUP, PERF_FLAG_PID_CGROUP, ERROR(EACCES));
        abi_end();
    }
    install();
}
#endif
