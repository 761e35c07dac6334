/* The seccomp filter for --sandbox. It refuses the ways out that Landlock does not control. */
#include "bpf.h"
#include "confine.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#ifndef ARCH
void filter_apply(const struct options *options)
{
    (void)options;
    errx(FAILED, "there is no seccomp filter for this processor");
}
#else

/* Newer than many C libraries. They have one number on every processor. */
enum { CLONE3 = 435, OPENAT2 = 437 };
enum { FCHMODAT2 = 452, SETXATTRAT = 463, REMOVEXATTRAT = 466, FILE_SETATTR = 469 };
enum { KEEPER_ADDRESS = 8 }; /* the family, a zero byte and five digits */
enum { SOCKET_KIND = 0xf };  /* the rest of a type is flags */

static void refuse_ioctls(int error, const uint32_t *requests, size_t count)
{
    while (count-- > 0)
        when(SYS_ioctl, 1, ALL, *requests++, ERROR(error));
}

static void allow_unix(uint32_t call, uint32_t kind)
{
    rule(call, ALLOW, (struct test[]){{0, ALL, AF_UNIX}, {1, SOCKET_KIND, kind}}, 2);
}

/* Where Landlock cannot check a Unix socket's address, allow only the socket type that the wrapper
 * uses to call the keeper. That type cannot reach a server of another type. This is an allowlist,
 * since SOCK_RAW also gives a datagram socket. */
static void narrow_unix_sockets(const struct options *options)
{
    allow_unix(SYS_socket, SOCK_SEQPACKET);
    /* A stream pair stays connected to its peer, while a datagram pair can send to any address. */
    allow_unix(SYS_socketpair, SOCK_STREAM);
    allow_unix(SYS_socketpair, SOCK_SEQPACKET);
    when(SYS_socket, 0, ALL, AF_UNIX, ERROR(EACCES));
    when(SYS_socketpair, 0, ALL, AF_UNIX, ERROR(EACCES));
    /* A filter can see only the length of an address. That stops ordinary clients of this socket
     * type, but not one that connects through a short symbolic link, so the gap is still
     * reported. */
    if (!options->network) {
        when(SYS_connect, 2, ALL, KEEPER_ADDRESS, ALLOW);
        refuse(EACCES, LIST(SYS_connect));
    }
}

static void filter_sockets(const struct options *options)
{
    if (options->abi < ABI_RESOLVE_UNIX && *options->socket == NULL)
        narrow_unix_sockets(options);
    uint32_t ip = options->network ? ALLOW : ERROR(ENETUNREACH);
    when(SYS_socket, 0, ALL, AF_UNIX, ALLOW);
    when(SYS_socket, 0, ALL, AF_INET, ip);
    when(SYS_socket, 0, ALL, AF_INET6, ip);
    /* getifaddrs needs this socket. Changing anything through it takes a capability. */
    rule(SYS_socket, ALLOW, (struct test[]){{0, ALL, AF_NETLINK}, {2, ALL, NETLINK_ROUTE}}, 2);
    when(SYS_socketpair, 0, ALL, AF_UNIX, ALLOW);
    refuse(EAFNOSUPPORT, LIST(SYS_socket, SYS_socketpair));
}

/* Landlock does not control file modes, so refuse any that makes a program run as the user. */
static void refuse_setuid(uint32_t call, uint32_t mode)
{
    when(call, mode, S_ISUID, S_ISUID, ERROR(EPERM));
}

static void filter_files(const struct options *options)
{
    refuse_setuid(SYS_fchmod, 1);
    refuse_setuid(SYS_fchmodat, 2);
    refuse_setuid(FCHMODAT2, 2);
#ifdef SYS_chmod
    refuse_setuid(SYS_chmod, 1);
#endif
    /* As on a file system that has no attributes, which programs put up with. */
    refuse(EOPNOTSUPP, LIST(SYS_setxattr, SYS_lsetxattr, SYS_fsetxattr, SETXATTRAT, FILE_SETATTR));
    refuse(EOPNOTSUPP, LIST(SYS_removexattr, SYS_lremovexattr, SYS_fremovexattr, REMOVEXATTRAT));
    /* These change a file that is open for reading: FS_IOC_SETFLAGS, SETVERSION (and ext4's own),
     * FSSETXATTR, ENABLE_VERITY and SET_ENCRYPTION_POLICY. */
    refuse_ioctls(EOPNOTSUPP,
                  LIST(0x40086602, 0x40087602, 0x40086604, 0x401c5820, 0x40806685, 0x800c6613));
    if (options->abi >= ABI_TRUNCATE)
        return;
    /* What is left truncates only a file that could be opened for writing. */
    refuse(EACCES, LIST(SYS_truncate));
    refuse(ENOSYS, LIST(OPENAT2));
    for (uint32_t mode = 0; mode <= 3; mode += 3) { /* O_RDONLY, and neither read nor write */
        when(SYS_openat, 2, O_TRUNC | 3, O_TRUNC | mode, ERROR(EACCES));
#ifdef SYS_open
        when(SYS_open, 1, O_TRUNC | 3, O_TRUNC | mode, ERROR(EACCES));
#endif
    }
}

static void filter_processes(const struct options *options)
{
    when(SYS_unshare, 0, CLONE_NEWUSER, CLONE_NEWUSER, ERROR(EPERM));
    when(SYS_clone, 0, CLONE_NEWUSER, CLONE_NEWUSER, ERROR(EPERM));
    refuse(ENOSYS, LIST(CLONE3)); /* its flags cannot be read, and C libraries then use clone */
    /* A limit on another process's time or file size would be a way to send it a signal. */
    when(SYS_prlimit64, 0, ALL, 0, ALLOW);
    refuse(EPERM, LIST(SYS_prlimit64, SYS_setns));
    if (options->abi < ABI_SCOPES)
        when(SYS_kill, 0, ALL, (uint32_t)-1, ERROR(EPERM));
}

void filter_apply(const struct options *options)
{
    abi_begin(ARCH);
    refuse_ioctls(EPERM, LIST(TIOCSTI, TIOCLINUX, TIOCSETD));
    filter_sockets(options);
    filter_files(options);
    filter_processes(options);
    refuse(ENOSYS, LIST(IO_URING_CALLS));
    refuse(ENOSYS, LIST(SYS_add_key, SYS_request_key, SYS_keyctl));
    /* There is no IPC namespace, so these calls would reach objects outside the sandbox. */
    refuse(ENOSYS, LIST(SYS_shmget, SYS_shmat, SYS_shmctl, SYS_mq_open, SYS_mq_unlink));
    refuse(ENOSYS, LIST(SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl));
    refuse(ENOSYS, LIST(SYS_msgget, SYS_msgsnd, SYS_msgrcv, SYS_msgctl));
    refuse(EPERM, LIST(SYS_bpf, SYS_perf_event_open, SYS_userfaultfd, SYS_open_by_handle_at));
    refuse(EPERM, LIST(SYS_syslog));
    abi_end();
    install();
}
#endif
