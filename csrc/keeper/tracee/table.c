/* The table of traced threads: the state of each, and the exec that it descends from. */
#include "tracee.h"

#include <stdlib.h>
#include <sys/ptrace.h>
#include <unistd.h>

#define BUCKETS 2048

static struct tracee *table[BUCKETS];
static size_t count;
static size_t waiting; /* those that are NEWBORN, ASKING, HELD, BLOCKED or WAITING */
static int64_t tickets, umask_age = 1, umask_setters;
bool calls_stepping;
void (*trace_continue_debuggee)(struct tracee *, int, int);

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
    proc_forget(pid); /* the gate may have looked at an untraced process with this id */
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

void tracee_set_domain(struct tracee *tracee, struct domain *domain)
{
    if (domain != NULL)
        domain->holders++;
    for (struct domain *old = tracee->domain, *outer; old && --old->holders == 0; old = outer) {
        outer = old->outer;
        close(old->rules);
        free(old);
    }
    tracee->domain = domain;
}

void tracee_sets_umask(struct tracee *tracee, bool sets)
{
    umask_setters += sets - tracee->sets_umask;
    umask_age += sets;
    tracee->sets_umask = sets;
}

int64_t tracees_umask_age(void)
{
    return umask_setters > 0 ? 0 : umask_age;
}

void tracee_remove(struct tracee *tracee)
{
    tracee_sets_umask(tracee, false);
    tracee_set_domain(tracee, NULL);
    free(tracee->adoption);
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

bool state_waits(enum state state)
{
    return state == NEWBORN || state == ASKING || state == HELD || state == BLOCKED ||
           state == WAITING;
}

void trace_enter(struct tracee *tracee, enum state state)
{
    waiting = waiting + state_waits(state) - state_waits(tracee->state);
    tracee->state = state;
    tracee->ticks = 0;
}

bool trace_is_waiting(void)
{
    return waiting > 0;
}

int64_t trace_tickets(void)
{
    return tickets;
}

int64_t tracee_ticket(const struct tracee *tracee)
{
    return tracee->lineage != NULL ? tracee->lineage->ticket : 0;
}

void tracee_begin_lineage(struct tracee *tracee)
{
    struct lineage *lineage = job_allocate(NULL, sizeof *lineage);
    *lineage = (struct lineage){.ticket = ++tickets};
    tracee_set_lineage(tracee, lineage);
}

void trace_continue(struct tracee *tracee, int signal_number)
{
    tracee->stepped = calls_stepping;
    int request = calls_stepping || tracee->adoption != NULL || tracee->debugs ? PTRACE_SYSCALL : PTRACE_CONT;
    if (tracee->debuggee != NULL)
        trace_continue_debuggee(tracee, request, signal_number);
    else
        ptrace(request, tracee->pid, NULL, (void *)(intptr_t)signal_number);
}

void trace_resume(struct tracee *tracee)
{
    trace_continue(tracee, 0);
}

int trace_seize(pid_t pid)
{
    return (int)ptrace(PTRACE_SEIZE, pid, NULL, (void *)(uintptr_t)TRACE_OPTIONS);
}
