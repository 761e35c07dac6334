/* The stops at connect and getpeername.
 *
 * A connection that the broker takes is steered: its connect goes to the broker's listener, at a
 * loopback address that stands for this one connection. getpeername then hides the detour. */
#include "network.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define STEERED_SLOTS 65536

/* Sockets by inode. A newer one can take an older one's slot, which then shows its true peer. */
static struct steered {
    uint64_t inode;
    union endpoint peer;
} *steered;

const char *network_descriptor(const struct call *call, const char *folder)
{
    static char path[32];
    proc_spell(path, folder, (int)call->arguments[0]);
    return path;
}

bool network_is_tcp(const struct call *call)
{
    char path[64], name[32] = "";
    strcpy(proc_spell(path, "/proc/", call->pid), network_descriptor(call, "/fd/"));
    getxattr(path, "system.sockprotoname", name, sizeof name - 1);
    return strncmp(name, "TCP", 3) == 0 || strncmp(name, "MPTCP", 5) == 0;
}

static bool blocks(const struct call *call)
{
    char text[128] = "";
    int fd = openat(proc_folder(call->pid), network_descriptor(call, "fdinfo/"), O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    const char *flags = read(fd, text, sizeof text - 1) > 0 ? strstr(text, "flags:") : NULL;
    close(fd);
    return flags != NULL && !(strtoul(flags + strlen("flags:"), NULL, 8) & O_NONBLOCK);
}

void network_note_inode(struct call *call)
{
    struct stat status;
    bool found = fstatat(proc_folder(call->pid), network_descriptor(call, "fd/"), &status, 0) == 0;
    call->notes[NOTE_INODE] = found ? (int64_t)status.st_ino : 0;
}

static const struct steered *find_steered(const struct call *call)
{
    uint64_t inode = (uint64_t)call->notes[NOTE_INODE];
    if (steered == NULL || inode == 0 || steered[inode % STEERED_SLOTS].inode != inode)
        return NULL;
    return &steered[inode % STEERED_SLOTS];
}

static size_t size_of(const union endpoint *endpoint)
{
    return endpoint->family == AF_INET ? sizeof endpoint->v4 : sizeof endpoint->v6;
}

bool endpoint_read(const struct call *call, union endpoint *to)
{
    size_t given = (uint32_t)call->arguments[2];
    memset(to, 0, sizeof *to);
    if (given < sizeof to->v4 || given > sizeof(struct sockaddr_storage) ||
        !memory_read(call->pid, call->arguments[1], to, 8))
        return false;
    if (to->family != AF_INET6)
        return to->family == AF_INET;
    size_t needed = offsetof(struct sockaddr_in6, sin6_scope_id);
    return given >= needed && memory_read(call->pid, call->arguments[1], to, needed);
}

union endpoint endpoint_plain(union endpoint to)
{
    if (to.family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&to.v6.sin6_addr)) {
        struct sockaddr_in v4 = {.sin_family = AF_INET, .sin_port = to.v6.sin6_port};
        memcpy(&v4.sin_addr, to.v6.sin6_addr.s6_addr + 12, sizeof v4.sin_addr);
        to.v4 = v4;
    }
    if (to.family == AF_INET && to.v4.sin_addr.s_addr == INADDR_ANY)
        to.v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    else if (to.family == AF_INET6 && IN6_IS_ADDR_UNSPECIFIED(&to.v6.sin6_addr))
        to.v6.sin6_addr = in6addr_loopback;
    return to;
}

void endpoint_spell(const union endpoint *at, char text[INET6_ADDRSTRLEN])
{
    inet_ntop(at->family, at->family == AF_INET ? (const void *)&at->v4.sin_addr : &at->v6.sin6_addr,
              text, INET6_ADDRSTRLEN);
}

static bool is_loopback(const union endpoint *to)
{
    return to->family == AF_INET ? ntohl(to->v4.sin_addr.s_addr) >> 24 == 127
                                 : IN6_IS_ADDR_LOOPBACK(&to->v6.sin6_addr);
}

/* Like sockets_has_listener, but unsure if the port is taken in the other family only. A client of
 * "localhost" tries both, and must not leave the sandbox on its way to a server inside. */
static int has_local_listener(const union endpoint *to)
{
    union endpoint other = {.v6 = {.sin6_family = to->family == AF_INET ? AF_INET6 : AF_INET,
                                   .sin6_port = to->v4.sin_port}};
    other = endpoint_plain(other);
    int found = sockets_has_listener(to);
    return found == 0 && sockets_has_listener(&other) == 1 ? -1 : found;
}

static void on_steered(struct call *call, int64_t result)
{
    uint64_t inode = result == 0 || result == -EINPROGRESS ? (uint64_t)call->notes[NOTE_INODE] : 0;
    if (inode != 0 && (steered != NULL || (steered = calloc(STEERED_SLOTS, sizeof *steered)))) {
        steered[inode % STEERED_SLOTS].inode = inode;
        memcpy(&steered[inode % STEERED_SLOTS].peer, call->notes + NOTE_ENDPOINT,
               sizeof(union endpoint));
    }
    call_resume(call);
}

/* The new address goes on the stack, since other threads may be reading the caller's own copy. */
static void steer(struct call *call, uint32_t address, uint16_t port)
{
    union endpoint to;
    memcpy(&to, call->notes + NOTE_ENDPOINT, sizeof to);
    if (to.family == AF_INET) {
        to.v4.sin_port = htons(port);
        to.v4.sin_addr.s_addr = htonl(address);
    } else {
        to.v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(port)};
        memcpy(&to.v6.sin6_addr, (uint32_t[]){0, 0, htonl(0xffff), htonl(address)}, 16);
    }
    /* The kernel copies as many bytes as the caller said, and the stack above has that many. */
    uint64_t spare = (call->stack - RED_ZONE - sizeof to) & ~(uint64_t)15;
    if (memory_write(call->pid, spare, &to, size_of(&to)) && call_set_argument(call, 1, spare))
        call_follow(call, on_steered);
    else
        call_fail(call, ENETUNREACH);
}

static void on_verdict(struct call *call, const struct frame *reply)
{
    if (reply->numbers[1] != 0)
        call_fail(call, (int)reply->numbers[1]);
    else if (reply->number_count == 4)
        steer(call, (uint32_t)reply->numbers[2], (uint16_t)reply->numbers[3]);
    else
        call_resume(call);
}

void network_connect(struct call *call)
{
    union endpoint given;
    if (!endpoint_read(call, &given) || given.v4.sin_port == 0) {
        call_resume(call);
        return;
    }
    union endpoint to = endpoint_plain(given);
    int listener = is_loopback(&to) ? has_local_listener(&to) : 0;
    if (listener != 1)
        network_note_inode(call);
    /* Some clients call connect again to learn how the first call went. */
    if (listener == 1 || !network_is_tcp(call) || find_steered(call) != NULL) {
        call_resume(call);
        return;
    }
    char text[INET6_ADDRSTRLEN];
    endpoint_spell(&to, text);
    memcpy(call->notes + NOTE_ENDPOINT, &given, sizeof given);
    struct frame *question =
        FRAME_OF(FRAME_CONNECT, 0, 0, 0, ntohs(to.v4.sin_port), blocks(call), listener == 0);
    question->strings = (char *[]){text};
    question->string_count = 1;
    call_hold(call, question, on_verdict);
}

static void on_peer(struct call *call, int64_t result)
{
    const struct steered *socket = result == 0 ? find_steered(call) : NULL;
    if (socket != NULL) {
        size_t room = (size_t)call->notes[NOTE_ROOM], size = size_of(&socket->peer);
        memory_write(call->pid, call->arguments[1], &socket->peer, room < size ? room : size);
    }
    call_resume(call);
}

void network_peer(struct call *call)
{
    uint32_t room;
    if (steered != NULL)
        network_note_inode(call);
    if (find_steered(call) != NULL && memory_read(call->pid, call->arguments[2], &room, 4)) {
        call->notes[NOTE_ROOM] = room;
        call_follow(call, on_peer);
    } else {
        call_resume(call);
    }
}
