/* The sockets over which job keepers talk about debuggers. Only the broker passes one on, and only
 * within a sandbox, so no command can pose as a keeper. A link is known by its descriptor. */
#include "debug.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

#define ROOM (sizeof(struct message) + MOST_BYTES)

struct letter {
    struct letter *next;
    size_t size;
    unsigned char bytes[];
};

static struct link {
    int fd;
    pid_t keeper; /* 0 if the other end made the link */
    struct letter *first, *last;
    struct link *next;
} *links;

int links_events = -1;

static bool add(int fd, pid_t keeper)
{
    if (links_events < 0)
        links_events = epoll_create1(EPOLL_CLOEXEC);
    struct epoll_event event = {.events = EPOLLIN, .data.fd = fd};
    if (epoll_ctl(links_events, EPOLL_CTL_ADD, fd, &event) < 0) {
        close(fd);
        return false;
    }
    struct link *link = job_allocate(NULL, sizeof *link);
    *link = (struct link){.fd = fd, .keeper = keeper, .next = links};
    links = link;
    return true;
}

static struct link **find(int fd)
{
    struct link **at = &links;
    while (*at != NULL && (*at)->fd != fd)
        at = &(*at)->next;
    return at;
}

int link_to(pid_t keeper)
{
    int ends[2];
    for (struct link *link = links; link != NULL; link = link->next)
        if (link->keeper == keeper)
            return link->fd;
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return -1;
    if (keeper == getpid()) {
        add(ends[1], 0);
    } else {
        struct frame *frame = FRAME_OF(FRAME_DEBUG, keeper);
        frame->fds = &ends[1];
        frame->fd_count = 1;
        report(frame);
        close(ends[1]);
    }
    return add(ends[0], keeper) ? ends[0] : -1;
}

void link_accept(const struct frame *frame)
{
    if (frame->numbers[0] == getpid())
        add(frame->fds[0], 0);
    else
        close(frame->fds[0]);
}

static void drop_first(struct link *link)
{
    struct letter *letter = link->first;
    link->first = letter->next;
    free(letter);
}

/* False if it must be tried again. A link that has failed is shut, so that both ends notice. */
static bool post(int fd, const void *bytes, size_t size)
{
    if (send(fd, bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0)
        return true;
    if (errno == EAGAIN)
        return false;
    shutdown(fd, SHUT_RDWR);
    return true;
}

void link_send(int fd, const struct message *message)
{
    struct link *link = *find(fd);
    size_t size = sizeof *message + message->size;
    if (link == NULL || (link->first == NULL && post(fd, message, size)))
        return;
    struct letter *letter = job_allocate(NULL, sizeof *letter + size);
    *letter = (struct letter){.size = size};
    memcpy(letter->bytes, message, size);
    *(link->first == NULL ? &link->first : &link->last->next) = letter;
    link->last = letter;
}

void links_send_to_all(const struct message *message)
{
    for (struct link *link = links; link != NULL; link = link->next)
        if (link->keeper != 0)
            link_send(link->fd, message);
}

int links_tick(int timeout)
{
    for (struct link *link = links; link != NULL; link = link->next) {
        while (link->first != NULL && post(link->fd, link->first->bytes, link->first->size))
            drop_first(link);
        if (link->first != NULL && timeout != 0)
            timeout = 1;
    }
    return timeout;
}

struct message *message_blank(void)
{
    static struct message *message;
    if (message == NULL)
        message = job_allocate(NULL, ROOM);
    return memset(message, 0, sizeof *message);
}

int link_receive(struct message **message)
{
    static struct message *received;
    struct epoll_event event;
    if (epoll_wait(links_events, &event, 1, 0) != 1)
        return -1;
    if (received == NULL)
        received = job_allocate(NULL, ROOM);
    int fd = event.data.fd;
    ssize_t size = recv(fd, received, ROOM, MSG_DONTWAIT);
    if (size < 0 && errno == EAGAIN)
        return -1;
    *message = received;
    if (size >= (ssize_t)sizeof *received && (size_t)size - sizeof *received == received->size)
        return fd;

    struct link **at = find(fd), *link = *at;
    while (link->first != NULL)
        drop_first(link);
    *at = link->next;
    free(link);
    epoll_ctl(links_events, EPOLL_CTL_DEL, fd, NULL);
    close(fd);
    *message = NULL;
    return fd;
}
