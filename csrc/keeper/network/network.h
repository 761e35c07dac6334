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

/* stops.c: the handlers of call_table. */
void network_connect(struct call *call);
void network_peer(struct call *call);
void network_listen(struct call *call);
/* Whether the call's first argument is a TCP socket. */
bool network_is_tcp(const struct call *call);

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
