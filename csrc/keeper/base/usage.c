/* Measuring a job's tree, for a session that has limits. The broker adds up the session's jobs.
 * A job that passes a limit all by itself is ended here, so a busy broker cannot delay that. */
#include "base.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SLOW_NS (50 * MS)
#define FAST_NS (10 * MS) /* while memory grows quickly */
#define REST_FACTOR 10    /* measuring takes at most about a tenth of a processor */
#define SMALL (1 << 20)   /* too little memory to be worth working out how much is shared */
#define MOST_CGROUPS 2
#define KCMP_VM 1 /* from linux/kcmp.h, which musl lacks */

struct usage {
    int64_t processes, memory;
};
struct member {
    pid_t pid, parent;
};

static struct usage limit, reported; /* a limit of 0 is not measured */
static int64_t due, last_memory;
static int cgroups[MOST_CGROUPS];
static size_t cgroup_count;
static struct member *members;
static size_t member_count, member_room;

void usage_set(struct frame *frame)
{
    if (frame->number_count != 2 || frame->fd_count > MOST_CGROUPS)
        job_finish();
    limit = (struct usage){frame->numbers[0], frame->numbers[1]};
    for (; cgroup_count < frame->fd_count; cgroup_count++)
        cgroups[cgroup_count] = frame->fds[cgroup_count];
    due = report_clock() + FAST_NS;
    frame_free(frame);
}

int usage_join_cgroups(void)
{
    int error = 0;
    for (size_t i = 0; i < cgroup_count; i++)
        if (write(cgroups[i], "0", 1) != 1)
            error = errno;
    usage_close_cgroups();
    return error;
}

void usage_close_cgroups(void)
{
    while (cgroup_count > 0)
        close(cgroups[--cgroup_count]);
}

/* Add the children of a process to `members`, and return how many threads it has. */
static int64_t add_children(pid_t parent)
{
    char path[64];
    int64_t count = 0;
    DIR *threads = proc_threads(parent);
    for (pid_t id; (id = proc_next_thread(threads)) != 0;) {
        count++;
        snprintf(path, sizeof path, "/proc/%d/task/%d/children", parent, id);
        FILE *list = fopen(path, "re");
        if (list == NULL)
            continue;
        for (int pid; fscanf(list, "%d", &pid) == 1;) {
            if (member_count == member_room)
                members = job_allocate(members, (member_room += 256) * sizeof *members);
            members[member_count++] = (struct member){pid, parent};
        }
        fclose(list);
    }
    return count;
}

/* The sum of three fields of a file in /proc, in bytes, or -1 if it lacks the first. */
static int64_t sum_of(pid_t pid, const char *name, const char *const fields[3])
{
    char text[256];
    snprintf(text, sizeof text, "/proc/%d/%s", pid, name);
    FILE *file = fopen(text, "re");
    if (file == NULL)
        return -1;
    int64_t sum = 0;
    bool found = false;
    while (fgets(text, sizeof text, file) != NULL)
        for (int i = 0; i < 3; i++)
            if (strncmp(text, fields[i], strlen(fields[i])) == 0) {
                sum += atoll(text + strlen(fields[i])) * 1024;
                found |= i == 0;
            }
    fclose(file);
    return found ? sum : -1;
}

/* The memory that the kernel could not simply drop, with each shared page counted once. */
static int64_t memory_of(struct member member)
{
    static const char *const whole[] = {"RssAnon:", "RssShmem:", "VmSwap:"};
    static const char *const shares[] = {"Pss_Anon:", "Pss_Shmem:", "SwapPss:"};
    int64_t most = sum_of(member.pid, "status", whole);
    if (most < SMALL || member_count == 1)
        return most < 0 ? 0 : most;
    if (syscall(SYS_kcmp, member.pid, member.parent, KCMP_VM, 0, 0) == 0)
        return 0; /* between vfork and exec, it has its parent's memory */
    int64_t share = sum_of(member.pid, "smaps_rollup", shares);
    return share < 0 ? most : share;
}

static bool is_over(struct usage usage)
{
    return (limit.processes > 0 && usage.processes > limit.processes) ||
           (limit.memory > 0 && usage.memory > limit.memory);
}

static void tell(struct usage usage)
{
    if (usage.processes != reported.processes || usage.memory != reported.memory)
        report(FRAME_OF(FRAME_USAGE, usage.processes, usage.memory));
    reported = usage;
    if (is_over(usage))
        job_finish();
}

static struct usage measure(void)
{
    struct usage usage = {0};
    member_count = 0;
    add_children(getpid()); /* this process adopts every orphan of the tree */
    for (size_t i = 0; i < member_count && !is_over(usage); i++)
        usage.processes += add_children(members[i].pid);
    for (size_t i = 0; i < member_count && limit.memory > 0 && !is_over(usage); i++)
        usage.memory += memory_of(members[i]);
    return usage;
}

void usage_traced(size_t threads)
{
    if (limit.processes > 0 && (int64_t)threads > limit.processes)
        tell((struct usage){(int64_t)threads, reported.memory});
}

int usage_tick(int timeout)
{
    if (limit.processes == 0 && limit.memory == 0)
        return timeout;
    int64_t now = report_clock();
    if (now >= due) {
        int64_t began = clock_read(CLOCK_THREAD_CPUTIME_ID);
        struct usage usage = measure();
        int64_t cost = clock_read(CLOCK_THREAD_CPUTIME_ID) - began;
        int64_t memory = usage.memory;
        bool urgent = is_over(usage) || memory - last_memory > limit.memory / 64;
        int64_t pause = urgent ? FAST_NS : SLOW_NS;
        /* A fork in the middle of a pass makes pages count twice, so it takes two to agree. */
        usage.memory = memory < last_memory ? memory : last_memory;
        last_memory = memory;
        tell(usage);
        now = report_clock();
        due = now + (cost * REST_FACTOR > pause ? cost * REST_FACTOR : pause);
    }
    int left = (int)((due - now) / MS) + 1;
    return timeout < 0 || left < timeout ? left : timeout;
}
