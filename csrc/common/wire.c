/* Frames and descriptors on a Unix socket. */
#include "frame.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

union control {
    struct cmsghdr align;
    char bytes[CMSG_SPACE(FRAME_MAX_FDS * sizeof(int))];
};

struct arrivals {
    int fds[FRAME_MAX_FDS];
    size_t count;
};

/* Any process that shares the socket can make it non-blocking, so wait with poll. */
static int may_retry(int line, short event)
{
    if (errno == EAGAIN)
        return poll(&(struct pollfd){line, event, 0}, 1, -1) >= 0 || errno == EINTR;
    return errno == EINTR;
}

int wire_send(int line, const void *data, size_t size, const int *fds, size_t fd_count)
{
    union control control;
    struct iovec rest = {(void *)data, size};
    struct msghdr message = {.msg_iov = &rest, .msg_iovlen = 1};
    if (fd_count > FRAME_MAX_FDS) {
        errno = EINVAL;
        return -1;
    }
    if (fd_count > 0) {
        message.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
        message.msg_control = memset(&control, 0, message.msg_controllen);
        control.align.cmsg_level = SOL_SOCKET;
        control.align.cmsg_type = SCM_RIGHTS;
        control.align.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
        memcpy(CMSG_DATA(&control.align), fds, fd_count * sizeof(int));
    }
    while (rest.iov_len > 0) {
        ssize_t sent = sendmsg(line, &message, MSG_NOSIGNAL);
        if (sent < 0 && !may_retry(line, POLLOUT))
            return -1;
        if (sent > 0) {
            rest = (struct iovec){(char *)rest.iov_base + sent, rest.iov_len - (size_t)sent};
            message.msg_control = NULL;
            message.msg_controllen = 0;
        }
    }
    return 0;
}

enum frame_status frame_send(int line, const struct frame *frame)
{
    uint8_t *data;
    size_t size;
    enum frame_status status = frame_encode(frame, &data, &size);
    if (status != FRAME_OK)
        return status;
    if (wire_send(line, data, size, frame->fds, frame->fd_count) < 0)
        status = errno == EPIPE || errno == ECONNRESET ? FRAME_CLOSED : FRAME_SYSTEM;
    free(data);
    return status;
}

/* Take the descriptors of one message. False if any was lost or is one too many. */
static int collect(struct msghdr *message, struct arrivals *arrivals)
{
    int whole = !(message->msg_flags & MSG_CTRUNC);
    /* The kernel merges all of a message's descriptors into one control header. */
    struct cmsghdr *header = CMSG_FIRSTHDR(message);
    if (header == NULL || header->cmsg_level != SOL_SOCKET || header->cmsg_type != SCM_RIGHTS)
        return whole;
    for (size_t at = 0; CMSG_LEN(at) < header->cmsg_len; at += sizeof(int)) {
        int fd;
        memcpy(&fd, CMSG_DATA(header) + at, sizeof fd);
        if (arrivals->count < FRAME_MAX_FDS) {
            arrivals->fds[arrivals->count++] = fd;
        } else {
            close(fd);
            whole = 0;
        }
    }
    return whole;
}

/* Fill data[have..size). */
static enum frame_status fill(int line, uint8_t *data, size_t have, size_t size,
                              struct arrivals *arrivals)
{
    while (have < size) {
        union control control;
        struct msghdr message = {.msg_iov = &(struct iovec){data + have, size - have},
                                 .msg_iovlen = 1,
                                 .msg_control = &control,
                                 .msg_controllen = sizeof control};
        ssize_t got = recvmsg(line, &message, MSG_CMSG_CLOEXEC);
        if (got == 0 || (got < 0 && errno == ECONNRESET))
            return have == 0 ? FRAME_CLOSED : FRAME_TRUNCATED;
        if (got < 0 && !may_retry(line, POLLIN))
            return FRAME_SYSTEM;
        if (got > 0 && !collect(&message, arrivals))
            return FRAME_BAD_FDS;
        have += got > 0 ? (size_t)got : 0;
    }
    return FRAME_OK;
}

static enum frame_status read_frame(int line, struct frame *frame, struct arrivals *arrivals)
{
    uint8_t header[FRAME_HEADER_SIZE];
    size_t size;
    enum frame_status status = fill(line, header, 0, sizeof header, arrivals);
    if (status != FRAME_OK || (status = frame_measure(header, &size)) != FRAME_OK)
        return status;
    uint8_t *data = malloc(size);
    if (data == NULL)
        return FRAME_SYSTEM;
    memcpy(data, header, sizeof header);
    if ((status = fill(line, data, sizeof header, size, arrivals)) == FRAME_OK)
        status = frame_decode(data, size, frame);
    free(data);
    return status;
}

enum frame_status frame_receive(int line, struct frame *frame)
{
    struct arrivals arrivals;
    arrivals.count = 0;
    enum frame_status status = read_frame(line, frame, &arrivals);
    if (status == FRAME_OK && frame->fd_count != arrivals.count) {
        frame_free(frame);
        status = FRAME_BAD_FDS;
    }
    for (size_t i = 0; i < arrivals.count; i++) {
        if (status == FRAME_OK)
            frame->fds[i] = arrivals.fds[i];
        else
            close(arrivals.fds[i]);
    }
    return status;
}
