/* A job keeper's wait for its next event.
 *
 * A traced exec stops six times, and each stop wakes the keeper. Waking an idle processor costs
 * more than the keeper's work does, above all in a virtual machine. So while events come in quick
 * succession, the keeper polls instead of sleeping, and yields to any other process. */
#include "keeper.h"

#include <sched.h>

#define SOON_NS 2000000   /* the longest time that the keeper polls */
#define STREAK 32         /* polling starts after this many quick events: about five execs */
#define REST_NS 200000000 /* how long polling stays off after other work needed the processor */
#define PAUSES 20

static unsigned streak = STREAK; /* a job begins with a run of events */

void await_patiently(void)
{
    streak = 0;
}

static bool has_several_processors(void)
{
    static int count;
    cpu_set_t usable;
    if (count == 0)
        count = sched_getaffinity(0, sizeof usable, &usable) == 0 ? CPU_COUNT(&usable) : 1;
    return count > 1;
}

/* Leaves the core to its other hardware thread, and the kernel's locks to the other processors. */
static void relax(void)
{
    for (int i = 0; i < PAUSES; i++) {
#if defined(__x86_64__)
        __asm__ volatile("pause");
#elif defined(__aarch64__)
        __asm__ volatile("yield");
#endif
    }
}

int await_events(struct pollfd *watch, nfds_t count, int timeout)
{
    static int64_t rest_until;
    int64_t now = report_clock(), soon = now + SOON_NS;
    bool eager = timeout != 0 && streak == STREAK && has_several_processors();
    int ready = 0;
    while (eager && now >= rest_until && now < soon && (ready = poll(watch, count, 0)) == 0) {
        int64_t before = now;
        sched_yield();
        relax();
        /* After a yield the keeper waits for its turn, but a sleeping one is woken at once. */
        if ((now = report_clock()) - before > SOON_NS)
            rest_until = now + REST_NS;
    }
    if (ready == 0)
        ready = poll(watch, count, timeout);
    streak = report_clock() < soon ? streak + (streak < STREAK) : 0;
    return ready;
}
