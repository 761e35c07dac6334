/* The stop at connect for a Unix socket, on a kernel whose Landlock cannot tell the machine's
 * sockets from the sandbox's own. execbroker-confine then lists the granted ones in a variable. */
#include "../network/network.h"
#include "files.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static const char *granted_paths(void)
{
    return getenv("EXECBROKER_SOCKETS");
}

bool connect_is_checked(void)
{
    return granted_paths() != NULL;
}

static bool is_granted(const char *path)
{
    const char *line = granted_paths();
    for (const char *end; (end = strchr(line, '\n')) != NULL; line = end + 1) {
        size_t size = (size_t)(end - line);
        if (strncmp(path, line, size) == 0 && (path[size] == '\0' || path[size] == '/'))
            return true;
    }
    return false;
}

/* The errnos are those that Landlock would give. */
static int refusal(const struct call *call, bool own_network)
{
    static struct place place = NO_PLACE;
    const size_t head = offsetof(struct sockaddr_un, sun_path);
    size_t size = (uint32_t)call->arguments[2];
    struct {
        struct sockaddr_un to;
        char end;
    } given = {0};
    const char *name = given.to.sun_path;
    if (size <= head || size > sizeof given.to ||
        !memory_read(call->pid, call->arguments[1], &given.to, size) ||
        given.to.sun_family != AF_UNIX)
        return 0;
    if (name[0] == '\0') /* an abstract name belongs to a network */
        return !own_network && unix_name_is_foreign(name, size - head) ? EPERM : 0;
    if (place_find(call->pid, AT_FDCWD, name, WANT_TARGET, &place) != 0 || !S_ISSOCK(place.mode) ||
        is_granted(place.path))
        return 0;
    return place.deep != NULL || unix_file_is_foreign(place.path, own_network) ? EACCES : 0;
}

void connect_stop(struct call *call)
{
    bool own_network = call->kind->group == CALLS_CONNECT;
    int error = connect_is_checked() ? refusal(call, own_network) : 0;
    if (error != 0)
        call_fail(call, error);
    else if (own_network)
        network_connect(call);
    else
        call_resume(call);
}
