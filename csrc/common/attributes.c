#include "attributes.h"

#include <signal.h>
#include <stddef.h>
#include <sys/resource.h>
#include <sys/stat.h>

static uint64_t bit(int signal_number)
{
    return (uint64_t)1 << (signal_number - 1);
}

void attributes_capture(int64_t *row)
{
    mode_t mask = umask(0);
    umask(mask);
    row[ATTRIBUTE_UMASK] = mask;
    row[ATTRIBUTE_NICE] = getpriority(PRIO_PROCESS, 0);

    uint64_t ignored = 0, blocked = 0;
    sigset_t set;
    sigprocmask(SIG_BLOCK, NULL, &set);
    for (int n = 1; n <= ATTRIBUTE_LAST_SIGNAL; n++) {
        struct sigaction action;
        if (sigaction(n, NULL, &action) == 0 && action.sa_handler == SIG_IGN)
            ignored |= bit(n);
        if (sigismember(&set, n) == 1)
            blocked |= bit(n);
    }
    row[ATTRIBUTE_IGNORED] = (int64_t)ignored;
    row[ATTRIBUTE_BLOCKED] = (int64_t)blocked;

    for (int resource = 0; resource < ATTRIBUTE_LIMIT_COUNT; resource++) {
        struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
        int64_t *pair = row + ATTRIBUTE_LIMITS + 2 * resource;
        getrlimit(resource, &limit);
        pair[0] = limit.rlim_cur == RLIM_INFINITY ? -1 : (int64_t)limit.rlim_cur;
        pair[1] = limit.rlim_max == RLIM_INFINITY ? -1 : (int64_t)limit.rlim_max;
    }
}

static rlim_t at_most(int64_t wanted, rlim_t most)
{
    return wanted == -1 || (rlim_t)wanted > most ? most : (rlim_t)wanted;
}

int attributes_apply(const int64_t *row)
{
    umask((mode_t)row[ATTRIBUTE_UMASK] & 0777);
    int64_t nice = row[ATTRIBUTE_NICE] < 19 ? row[ATTRIBUTE_NICE] : 19;
    if (nice > getpriority(PRIO_PROCESS, 0) && setpriority(PRIO_PROCESS, 0, (int)nice) < 0)
        return -1;

    for (int resource = 0; resource < ATTRIBUTE_LIMIT_COUNT; resource++) {
        struct rlimit have, want;
        const int64_t *pair = row + ATTRIBUTE_LIMITS + 2 * resource;
        if (getrlimit(resource, &have) < 0)
            continue;
        want.rlim_max = at_most(pair[1], have.rlim_max);
        want.rlim_cur = at_most(pair[0], want.rlim_max);
        if ((want.rlim_cur != have.rlim_cur || want.rlim_max != have.rlim_max) &&
            setrlimit(resource, &want) < 0)
            return -1;
    }

    sigset_t blocked;
    sigemptyset(&blocked);
    for (int n = 1; n <= ATTRIBUTE_LAST_SIGNAL; n++) {
        signal(n, (uint64_t)row[ATTRIBUTE_IGNORED] & bit(n) ? SIG_IGN : SIG_DFL);
        if ((uint64_t)row[ATTRIBUTE_BLOCKED] & bit(n))
            sigaddset(&blocked, n);
    }
    return sigprocmask(SIG_SETMASK, &blocked, NULL);
}
