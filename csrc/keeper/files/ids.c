/* Stops at the calls that name users and groups. A sandbox's user namespace has one of each, and
 * the kernel shows all others as the overflow id. Only the broker, outside, can tell them apart. */
#include "files.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MOST_READ 16 /* open files that are shown to the broker */
#define UNCHANGED (-1)
#define ACL "system.posix_acl_" /* "access" or "default" follows */

enum subject { IDS_OWNER, IDS_GROUPS, IDS_NAMESPACE, IDS_ACL };

/* `map` is "uid_map" or "gid_map". If that cannot be read, the call is left to the kernel. */
static bool is_mapped(pid_t pid, const char *map, int64_t id)
{
    int fd = openat(proc_folder(pid), map, O_RDONLY | O_CLOEXEC);
    FILE *lines = fd >= 0 ? fdopen(fd, "r") : NULL;
    bool found = lines == NULL;
    for (long long first, count; !found && fscanf(lines, "%lld %*s %lld", &first, &count) == 2;)
        found = id >= first && id - first < count;
    if (lines != NULL)
        fclose(lines);
    return found;
}

static bool is_foreign(pid_t pid, const char *map, int64_t id, unsigned own)
{
    return id != UNCHANGED && id != own && !is_mapped(pid, map, id);
}

/* The oldest calls of the 32-bit ABIs take ids of 16 bits. */
static int64_t id_in(const struct call *call, uint64_t argument)
{
    bool is_narrow = call->abi == ABI_I386 || call->abi == ABI_ARM;
    uint32_t id = (uint32_t)argument;
    return id == UINT32_MAX || (is_narrow && id == UINT16_MAX) ? UNCHANGED : (int64_t)id;
}

static struct frame *question(enum subject subject, int64_t user, int64_t group, const char *path)
{
    static int64_t numbers[6];
    static char *strings[1];
    static struct frame frame;
    numbers[0] = 0, numbers[3] = subject, numbers[4] = user, numbers[5] = group;
    strings[0] = (char *)path;
    frame = (struct frame){FRAME_IDS, 6, 1, 0, numbers, strings, NULL};
    return &frame;
}

/* Open the files that the thread only reads, and whose group it sees as `group`. */
static size_t files_read(pid_t pid, int64_t group, int into[MOST_READ])
{
    int listed = openat(proc_folder(pid), "fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *fds = listed >= 0 ? fdopendir(listed) : NULL;
    size_t count = 0;
    for (struct dirent *entry; fds != NULL && count < MOST_READ && (entry = readdir(fds)) != NULL;) {
        struct stat link, file;
        if (atoi(entry->d_name) > STDERR_FILENO &&
            fstatat(listed, entry->d_name, &link, AT_SYMLINK_NOFOLLOW) == 0 &&
            !(link.st_mode & S_IWUSR) && fstatat(listed, entry->d_name, &file, 0) == 0 &&
            S_ISREG(file.st_mode) && file.st_gid == group &&
            (into[count] = openat(listed, entry->d_name, O_PATH | O_CLOEXEC)) >= 0)
            count++;
    }
    if (fds != NULL)
        closedir(fds);
    return count;
}

/* The broker has made the call, or says why it must fail. */
static void on_chown(struct call *call, const struct frame *reply)
{
    call_fail(call, (int)reply->numbers[1]);
}

bool ids_stop_chown(struct call *call, const struct change *change, const uint64_t ids[2])
{
    int64_t user = id_in(call, ids[0]), group = id_in(call, ids[1]);
    if (change->place.file < 0 || !(is_foreign(call->pid, "uid_map", user, geteuid()) ||
                                    is_foreign(call->pid, "gid_map", group, getegid())))
        return false;
    int fds[1 + MOST_READ] = {change->place.file};
    struct frame *frame = question(IDS_OWNER, user, group, place_path(&change->place));
    size_t count = files_read(call->pid, group, fds + 1);
    frame->fds = fds, frame->fd_count = 1 + count;
    call_hold(call, frame, on_chown);
    while (count > 0)
        close(fds[count--]);
    return true;
}

/* The groups follow the reply's errno. With none, the kernel's answer stands. */
static void on_groups(struct call *call, const struct frame *reply)
{
    static uint32_t groups[FRAME_MAX_NUMBERS];
    int count = (int)reply->number_count - 2, room = (int)call->arguments[0];
    for (int i = 0; i < count; i++)
        groups[i] = (uint32_t)reply->numbers[2 + i];
    if (count <= 0)
        call_resume(call);
    else if (room != 0 && room < count)
        call_fail(call, EINVAL);
    else if (room != 0 &&
             !memory_write(call->pid, call->arguments[1], groups, (size_t)count * sizeof *groups))
        call_fail(call, EFAULT);
    else
        call_fail(call, -count); /* so it returns `count` */
}

void ids_stop_getgroups(struct call *call)
{
    static gid_t groups[FRAME_MAX_NUMBERS];
    int count = getgroups(FRAME_MAX_NUMBERS, groups);
    while (count > 0 && groups[count - 1] == getegid())
        count--;
    if (count > 0 && !is_mapped(call->pid, "gid_map", groups[count - 1]))
        call_hold(call, question(IDS_GROUPS, UNCHANGED, UNCHANGED, ""), on_groups);
    else
        call_resume(call);
}

static void tell(const struct call *call, enum subject subject)
{
    struct frame *frame = question(subject, UNCHANGED, UNCHANGED, "");
    frame->numbers[1] = call->pid, frame->numbers[2] = call->ticket;
    report_later(frame);
}

/* The broker knows whether the kernel will refuse it. */
void ids_stop_namespace(struct call *call)
{
    tell(call, IDS_NAMESPACE);
    call_resume(call);
}

static void on_acl(struct call *call, int64_t result)
{
    if (result == -EINVAL) /* an entry has an id that is not mapped */
        tell(call, IDS_ACL);
    call_resume(call);
}

bool ids_follow_acl(struct call *call, uint64_t name)
{
    char text[sizeof ACL + sizeof "default"];
    if (!memory_read_string(call->pid, name, text, sizeof text) ||
        strncmp(text, ACL, strlen(ACL)) != 0)
        return false;
    call_follow(call, on_acl);
    return true;
}
