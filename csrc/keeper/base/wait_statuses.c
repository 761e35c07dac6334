/* Collecting a job's wait statuses.
 *
 * A wait for any child makes the kernel walk every traced thread, while a wait for one id takes
 * constant time. So in a large job the keeper first asks for the threads that were active last, and
 * for the one that SIGCHLD names. Signals merge, so those may not be all: a wait for any child
 * always follows, and is due after SWEEP_MS. */
#include "base.h"

#include <string.h>
#include <sys/wait.h>

#define MANY 256 /* with fewer threads than this, the walk is cheaper than guessing */
#define LIKELY 4
#define SWEEP_MS 2
#define OPTIONS (WNOHANG | WUNTRACED | __WALL)

static pid_t likely[LIKELY]; /* the latest comes first, and 0 is a free place */
static int64_t sweep_at;     /* when a wait for any child is due, or 0 if none is owed */

struct rusage statuses_usage;
bool statuses_measure;

static pid_t collect(pid_t pid, int *status)
{
    return wait4(pid, status, OPTIONS, statuses_measure ? &statuses_usage : NULL);
}

void statuses_expect(pid_t pid)
{
    size_t at = 0;
    while (at < LIKELY - 1 && likely[at] != pid && likely[at] != 0)
        at++;
    memmove(likely + 1, likely, at * sizeof *likely);
    likely[0] = pid;
}

static pid_t guess(int *status)
{
    for (size_t i = 0; i < LIKELY; i++) {
        pid_t pid = likely[i] > 0 ? collect(likely[i], status) : 0;
        if (pid > 0)
            return pid;
        if (pid < 0)
            likely[i] = 0;
    }
    return 0;
}

bool statuses_due(void)
{
    return sweep_at != 0 && report_clock() >= sweep_at;
}

pid_t statuses_next(int *status, size_t threads)
{
    pid_t pid;
    if (threads >= MANY && !statuses_due()) {
        if (sweep_at == 0)
            sweep_at = report_clock() + SWEEP_MS * MS;
        pid = guess(status);
    } else if ((pid = collect(-1, status)) <= 0) {
        sweep_at = 0;
    }
    if (pid > 0)
        statuses_expect(pid);
    return pid;
}

int statuses_tick(int timeout)
{
    return sweep_at != 0 && (timeout < 0 || timeout > SWEEP_MS) ? SWEEP_MS : timeout;
}
