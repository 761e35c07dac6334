/* What only a process inside a sandbox's network can do for the broker.
 *
 * A socket belongs to the network in which it was made, whoever uses it later. So the keeper makes
 * sockets, which takes no privilege, and the broker binds, connects and configures through them. */
#include "network.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { LEND_UDP, LEND_TCP, LEND_TCP6, LEND_ROUTES, LEND_TABLE, LEND_TABLE6 };

static int make(int64_t what)
{
    switch (what) {
    case LEND_UDP:
        return socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    case LEND_TCP:
        return socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    case LEND_TCP6:
        return socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    case LEND_ROUTES:
        return socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
    case LEND_TABLE:
        return open("/proc/self/net/tcp", O_RDONLY | O_CLOEXEC);
    case LEND_TABLE6:
        return open("/proc/self/net/tcp6", O_RDONLY | O_CLOEXEC);
    default:
        errno = EINVAL;
        return -1;
    }
}

enum frame_status sockets_lend(int line, const struct frame *request)
{
    int fd = make(request->number_count == 1 ? request->numbers[0] : -1);
    struct frame *answer = FRAME_OF(FRAME_SOCKET, fd < 0 ? errno : 0);
    answer->fds = &fd;
    answer->fd_count = fd >= 0;
    enum frame_status status = frame_send(line, answer);
    if (fd >= 0)
        close(fd);
    return status;
}

/* Returns the type of the kernel's first message in answer, and its errno if it is an error. */
static int diagnose(int kernel, uint16_t flags, struct inet_diag_req_v2 body, int *error)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | flags, 0, 0}, body};
    struct {
        struct nlmsghdr header;
        int error;
    } answer;
    if (send(kernel, &request, sizeof request, 0) < 0 ||
        recv(kernel, &answer, sizeof answer, MSG_DONTWAIT) != sizeof answer)
        return -1;
    *error = -answer.error;
    return answer.header.nlmsg_type;
}

/* A kernel without tcp_diag answers as if nothing listened. A listing of no sockets tells. */
static int open_diagnosis(void)
{
    int error, kernel = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    struct inet_diag_req_v2 none = {.sdiag_family = AF_INET, .sdiag_protocol = IPPROTO_TCP};
    if (kernel >= 0 && (diagnose(kernel, NLM_F_DUMP, none, &error) != NLMSG_DONE || error != 0)) {
        close(kernel);
        return -1;
    }
    return kernel;
}

/* The kernel looks the address up as it would for a packet, so a wildcard listener counts. */
int sockets_has_listener(const union endpoint *at)
{
    static int kernel = -2;
    if (kernel == -2)
        kernel = open_diagnosis();
    struct inet_diag_req_v2 body = {
        .sdiag_family = (uint8_t)at->family,
        .sdiag_protocol = IPPROTO_TCP,
        .id = {.idiag_sport = at->v4.sin_port,
               .idiag_if = 1, /* loopback, in case the listener is bound to it */
               .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
    if (at->family == AF_INET)
        memcpy(body.id.idiag_src, &at->v4.sin_addr, sizeof at->v4.sin_addr);
    else
        memcpy(body.id.idiag_src, &at->v6.sin6_addr, sizeof at->v6.sin6_addr);
    int error = 0, type = kernel >= 0 ? diagnose(kernel, 0, body, &error) : -1;
    return type == SOCK_DIAG_BY_FAMILY ? 1 : type == NLMSG_ERROR && error == ENOENT ? 0 : -1;
}
