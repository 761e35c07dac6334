/* Calls that arrive as seccomp notifications. Unlike a ptrace stop, a notification lets the keeper
 * give the thread a descriptor, so the keeper can open a file in its place. */
#include "call.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <unistd.h>

/* From linux/seccomp.h, which may be older than the kernel. */
struct notice {
    uint64_t id;
    uint32_t pid, flags, number, audit_arch;
    uint64_t instruction, arguments[CALL_ARGUMENTS];
};
struct answer {
    uint64_t id;
    int64_t value;
    int32_t error;
    uint32_t flags;
};
struct gift {
    uint64_t id;
    uint32_t flags, fd, at, at_flags;
};
#define RECEIVE _IOWR('!', 0, struct notice)
#define ANSWER _IOWR('!', 1, struct answer)
#define GIVE _IOW('!', 3, struct gift)
#define SET_FLAGS _IOW('!', 4, uint64_t)
enum { CONTINUE = 1, GIVE_AT = 1, SAME_PROCESSOR = 1 };

int listener = -1;
static bool loses_answers;

static int request(unsigned long number, void *argument)
{
    return (int)syscall(SYS_ioctl, listener, number, argument);
}

void listener_take(int fd)
{
    struct utsname system;
    int major = 0, minor = 0;
    listener = fd;
    request(SET_FLAGS, (void *)SAME_PROCESSOR);
    if (uname(&system) == 0)
        sscanf(system.release, "%d.%d", &major, &minor);
    loses_answers = major * 100 + minor < 617;
}

bool listener_receive(struct call *call, struct syscall_info *info)
{
    struct notice notice = {0};
    if (request(RECEIVE, &notice) < 0)
        return false;
    *call = (struct call){.pid = (pid_t)notice.pid, .is_notified = true, .notice = notice.id};
    *info = (struct syscall_info){.audit_arch = notice.audit_arch, .number = notice.number};
    memcpy(info->arguments, notice.arguments, sizeof info->arguments);
    return true;
}

void listener_answer(const struct call *call, int64_t result)
{
    /* Before Linux 6.17, a thread that a signal has just woken can miss its answer, and make the
     * call again. A gift that fails returns only once the thread is past that point. */
    if (loses_answers)
        request(GIVE, &(struct gift){call->notice, GIVE_AT, (uint32_t)listener, INT32_MAX, 0});
    int32_t error = result < 0 ? (int32_t)result : 0;
    request(ANSWER, &(struct answer){call->notice, error != 0 ? 0 : result, error, 0});
}

void listener_continue(const struct call *call)
{
    request(ANSWER, &(struct answer){.id = call->notice, .flags = CONTINUE});
}

int listener_give(const struct call *call, int fd, bool closes_on_exec)
{
    return request(GIVE, &(struct gift){call->notice, 0, (uint32_t)fd, 0, closes_on_exec ? O_CLOEXEC : 0});
}
