/* The keeper's part in the network by host name. A sandbox has only loopback, so nothing here can
 * let a connection out: it can only lead one to the broker's listener inside the sandbox. */
#pragma once

#include <netinet/in.h>
#include <sys/un.h>

#include "../tracee/call.h"

union endpoint {
    sa_family_t family;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

/* The notes of a call. The destination fills those from NOTE_ENDPOINT on. */
enum { NOTE_INODE, NOTE_ROOM, NOTE_ENDPOINT = NOTE_ROOM };
_Static_assert(sizeof(int64_t) + sizeof(union endpoint) <= sizeof((struct call *)0)->notes,
               "the notes hold an inode and an endpoint");

/* stops.c and ports.c: the handlers of call_table. */
void network_connect(struct call *call);
void network_peer(struct call *call);
void network_bind(struct call *call);
void network_listen(struct call *call);

/* stops.c */

/* Whether the call's first argument is a TCP socket. */
bool network_is_tcp(const struct call *call);
/* That socket's name in a folder of the caller's /proc, such as "fd/". */
const char *network_descriptor(const struct call *call, const char *folder);
/* Note the socket's inode, which is 0 if it is not known. */
void network_note_inode(struct call *call);
/* The call's address. False for any other family, and for one that the kernel will refuse. */
bool endpoint_read(const struct call *call, union endpoint *to);
/* With an IPv4 address unmapped, and the unspecified one as a connect takes it. */
union endpoint endpoint_plain(union endpoint to);
void endpoint_spell(const union endpoint *at, char text[INET6_ADDRSTRLEN]);

/* socketcall.c */
void network_unpack_socket(struct call *call);

/* unix.c: whether a server outside the sandbox has this address. False if there is no telling. */
bool unix_file_is_foreign(const char *path, bool own_network);
bool unix_name_is_foreign(const char *name, size_t size);

/* sockets.c */

/* The answers are 1 and 0, or -1 if this kernel cannot tell. */
int sockets_has_listener(const union endpoint *at);
/* Answer a SOCKET frame on a root keeper's line. */
enum frame_status sockets_lend(int line, const struct frame *request);
