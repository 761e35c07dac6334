/* The stops at bind and listen. A sandbox has ports of its own, so only the broker can tell that
 * one is taken. It holds an exposed port on the machine before the call goes on. */
#include "network.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define EXPOSED_SLOTS 1024
#define LIST_MS 100 /* PORT_LIST_SECONDS in the broker */

enum port_step { PORT_BIND, PORT_LISTEN, PORT_UNBOUND };

/* Sockets at exposed ports, by inode. The broker finds by itself one that has lost its slot. */
static struct exposed {
    uint64_t inode;
    union endpoint at;
} exposed[EXPOSED_SLOTS];
static bool any_exposed;

/* For a moment after a reply, only the ports that it listed, as ",80,3000,", need a question. */
static char *listed;
static int64_t listed_at;

static bool needs_question(uint16_t port)
{
    char word[8];
    snprintf(word, sizeof word, ",%u,", port);
    return listed == NULL || report_clock() - listed_at >= LIST_MS * MS ||
           strstr(listed, word) != NULL;
}

static struct exposed *slot_of(const struct call *call)
{
    return &exposed[(uint64_t)call->notes[NOTE_INODE] % EXPOSED_SLOTS];
}

static bool is_exposed(const struct call *call)
{
    return call->notes[NOTE_INODE] != 0 && slot_of(call)->inode == (uint64_t)call->notes[NOTE_INODE];
}

/* An O_PATH descriptor does not keep the socket open, and lets the broker see that it has closed. */
static void ask(struct call *call, enum port_step step, const union endpoint *at,
                void (*on_reply)(struct call *, const struct frame *))
{
    char address[INET6_ADDRSTRLEN];
    struct stat network = {0};
    stat("/proc/self/ns/net", &network);
    struct frame *question = FRAME_OF(FRAME_PORT, 0, 0, 0, step, ntohs(at->v4.sin_port),
                                      call->notes[NOTE_INODE], (int64_t)network.st_ino);
    endpoint_spell(at, address);
    question->strings = (char *[]){address};
    question->string_count = 1;
    int fd = openat(proc_folder(call->pid), network_descriptor(call, "fd/"), O_PATH | O_CLOEXEC);
    question->fds = &fd;
    question->fd_count = fd >= 0;
    call_hold(call, question, on_reply);
    if (fd >= 0)
        close(fd);
}

static void on_bound(struct call *call, int64_t result)
{
    union endpoint at;
    memcpy(&at, call->notes + NOTE_ENDPOINT, sizeof at);
    if (result == 0) {
        *slot_of(call) = (struct exposed){(uint64_t)call->notes[NOTE_INODE], at};
        any_exposed = true;
    } else {
        report(FRAME_OF(FRAME_PORT, 0, 0, 0, PORT_UNBOUND, ntohs(at.v4.sin_port),
                        call->notes[NOTE_INODE], 0));
    }
    call_resume(call);
}

/* The reply has a third number if the port is exposed, and may have a new list. */
static void on_bind_reply(struct call *call, const struct frame *reply)
{
    if (reply->string_count == 1) {
        free(listed);
        listed = strdup(reply->strings[0]);
        listed_at = report_clock();
    }
    if (reply->numbers[1] != 0)
        call_fail(call, (int)reply->numbers[1]);
    else if (reply->number_count > 2)
        call_follow(call, on_bound);
    else
        call_resume(call);
}

void network_bind(struct call *call)
{
    union endpoint at;
    if (!endpoint_read(call, &at) || at.v4.sin_port == 0 ||
        !needs_question(ntohs(at.v4.sin_port)) || !network_is_tcp(call)) {
        call_resume(call);
        return;
    }
    at = endpoint_plain(at);
    network_note_inode(call);
    memcpy(call->notes + NOTE_ENDPOINT, &at, sizeof at);
    if (is_exposed(call)) /* It is bound already, as the kernel will say. */
        call_resume(call);
    else
        ask(call, PORT_BIND, &at, on_bind_reply);
}

/* The machine listens first, so that a server is reachable once it says so. */
void network_listen(struct call *call)
{
    if (any_exposed)
        network_note_inode(call);
    if (is_exposed(call))
        ask(call, PORT_LISTEN, &slot_of(call)->at, NULL);
    else
        call_resume(call);
}
