/* The table of traced threads. */
#include "keeper.h"
#include "trace.h"

#include <stdlib.h>

#define BUCKETS 2048

static struct tracee *table[BUCKETS];
static size_t count;

static struct tracee **slot(pid_t pid)
{
    struct tracee **at = &table[(unsigned)pid % BUCKETS];
    while (*at != NULL && (*at)->pid != pid)
        at = &(*at)->next;
    return at;
}

struct tracee *tracee_find(pid_t pid)
{
    return *slot(pid);
}

size_t tracees_count(void)
{
    return count;
}

struct tracee *tracee_add(pid_t pid)
{
    usage_traced(++count);
    statuses_expect(pid);
    proc_forget(pid); /* rejoin.c may have looked at an untraced process with this id */
    struct tracee *tracee = job_allocate(NULL, sizeof *tracee);
    *tracee = (struct tracee){.pid = pid};
    return *slot(pid) = tracee;
}

int64_t tracee_leave_lineage(struct tracee *tracee)
{
    struct lineage *old = tracee->lineage;
    tracee->lineage = NULL;
    if (old == NULL || --old->holders > 0)
        return 0;
    int64_t ticket = old->ticket;
    free(old);
    return ticket;
}

void tracee_set_lineage(struct tracee *tracee, struct lineage *lineage)
{
    if (lineage != NULL)
        lineage->holders++;
    int64_t spent = tracee_leave_lineage(tracee);
    tracee->lineage = lineage;
    if (spent != 0)
        report_later(FRAME_OF(FRAME_FORGET, spent));
}

void tracee_remove(struct tracee *tracee)
{
    tracee_set_lineage(tracee, NULL);
    proc_forget(tracee->pid);
    *slot(tracee->pid) = tracee->next;
    free(tracee);
    count--;
}

void tracees_visit(void (*visit)(struct tracee *))
{
    static unsigned round;
    round++;
    for (size_t i = 0; i < BUCKETS; i++)
        for (struct tracee *tracee = table[i]; tracee != NULL;) {
            if (tracee->visited == round) {
                tracee = tracee->next;
                continue;
            }
            tracee->visited = round;
            visit(tracee);
            tracee = table[i]; /* its neighbour may be gone too */
        }
}
