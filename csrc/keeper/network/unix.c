/* Whether a Unix socket is the sandbox's own. The kernel lists the sockets of the keeper's network.
 * If that is the machine's network, a process of the sandbox must also hold the socket. */
#include "network.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum owner { NOBODY, MACHINE, SANDBOX, UNKNOWN };

struct wanted {
    const struct stat *file; /* or NULL, for an abstract name */
    const char *name;
    size_t size;
    bool own_network;
};

static enum owner holder_in(pid_t pid, const char *link)
{
    char path[32], text[32];
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *fds = opendir(path);
    if (fds == NULL) /* An agent for keys hides its descriptors. So do the other keepers. */
        return errno == EACCES && tracee_find(pid) != NULL ? UNKNOWN : MACHINE;
    bool found = false;
    for (struct dirent *entry; !found && (entry = readdir(fds)) != NULL;) {
        ssize_t size = readlinkat(dirfd(fds), entry->d_name, text, sizeof text);
        found = size == (ssize_t)strlen(link) && memcmp(text, link, (size_t)size) == 0;
    }
    closedir(fds);
    return found ? SANDBOX : MACHINE;
}

static enum owner holder_of(uint32_t socket)
{
    char link[32];
    enum owner owner = MACHINE;
    snprintf(link, sizeof link, "socket:[%u]", socket);
    DIR *processes = socket != 0 ? opendir("/proc") : NULL;
    if (processes == NULL)
        return MACHINE;
    for (struct dirent *entry; owner == MACHINE && (entry = readdir(processes)) != NULL;)
        if (atoi(entry->d_name) > 0)
            owner = holder_in(atoi(entry->d_name), link);
    closedir(processes);
    return owner;
}

static bool is_wanted(const struct rtattr *field, const struct wanted *wanted)
{
    if (wanted->file == NULL)
        return field->rta_type == UNIX_DIAG_NAME && RTA_PAYLOAD(field) == wanted->size &&
               memcmp(RTA_DATA(field), wanted->name, wanted->size) == 0;
    const struct unix_diag_vfs *file = RTA_DATA(field);
    dev_t device = wanted->file->st_dev;
    /* Btrfs and overlays give stat another device than the one that the kernel lists here. */
    return field->rta_type == UNIX_DIAG_VFS &&
           file->udiag_vfs_ino == (uint32_t)wanted->file->st_ino &&
           file->udiag_vfs_dev >> 20 == major(device) &&
           (major(device) == 0 || (file->udiag_vfs_dev & 0xfffff) == minor(device));
}

static enum owner read_listing(int kernel, const struct wanted *wanted)
{
    static uint32_t buffer[8192];
    enum owner owner = NOBODY;
    for (ssize_t size; (size = recv(kernel, buffer, sizeof buffer, MSG_DONTWAIT)) > 0;) {
        struct nlmsghdr *each = (void *)buffer;
        for (; NLMSG_OK(each, size); each = NLMSG_NEXT(each, size)) {
            if (each->nlmsg_type != SOCK_DIAG_BY_FAMILY) /* the end or an error, with an errno */
                return *(int *)NLMSG_DATA(each) == 0 ? owner : UNKNOWN;
            struct unix_diag_msg *socket = NLMSG_DATA(each);
            int left = (int)NLMSG_PAYLOAD(each, sizeof *socket);
            struct rtattr *field = (void *)(socket + 1);
            for (; RTA_OK(field, left); field = RTA_NEXT(field, left))
                if (is_wanted(field, wanted))
                    owner = wanted->own_network ? SANDBOX : holder_of(socket->udiag_ino);
            if (owner > MACHINE)
                return owner;
        }
    }
    return UNKNOWN;
}

static enum owner owner_of(const struct wanted *wanted)
{
    struct {
        struct nlmsghdr header;
        struct unix_diag_req body;
    } request = {{sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP, 0, 0},
                 {.sdiag_family = AF_UNIX,
                  .udiag_states = UINT32_MAX,
                  .udiag_show = wanted->file != NULL ? UDIAG_SHOW_VFS : UDIAG_SHOW_NAME}};
    int kernel = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (kernel < 0)
        return UNKNOWN;
    enum owner owner =
        send(kernel, &request, sizeof request, 0) < 0 ? UNKNOWN : read_listing(kernel, wanted);
    close(kernel);
    return owner;
}

/* A server notices nothing of this: the types differ, or else no datagram is sent. */
static bool has_server(int file)
{
    struct sockaddr_un to = {.sun_family = AF_UNIX};
    proc_spell(to.sun_path, "/proc/self/fd/", file);
    int probe = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    bool is_stale = connect(probe, (struct sockaddr *)&to, sizeof to) < 0 && errno == ECONNREFUSED;
    close(probe);
    return !is_stale;
}

bool unix_file_is_foreign(const char *path, bool own_network)
{
    struct stat status;
    int file = open(path, O_PATH | O_CLOEXEC);
    if (file < 0)
        return false;
    /* Programs remove a stale socket when they get ECONNREFUSED, so they must still get that. */
    bool is_live = fstat(file, &status) == 0 && has_server(file);
    struct statvfs mount;
    bool is_read_only = fstatvfs(file, &mount) != 0 || (mount.f_flag & ST_RDONLY);
    close(file);
    if (!is_live)
        return false;
    struct wanted wanted = {.file = &status, .own_network = own_network};
    enum owner owner = owner_of(&wanted);
    /* A kernel without unix_diag lists nothing. The sandbox made no socket where it cannot write. */
    if (owner == UNKNOWN)
        return is_read_only;
    /* A long listing can pass over a socket while others close, so a miss must happen twice. */
    return owner <= MACHINE && owner_of(&wanted) <= MACHINE;
}

bool unix_name_is_foreign(const char *name, size_t size)
{
    return owner_of(&(struct wanted){.name = name, .size = size}) == MACHINE;
}
