/* Tracing a process again after LeakSanitizer's check.
 *
 * With no tracer, the filter fails every call that would stop, such as an open for writing. So the
 * keeper watches the helper that makes the check. The process waits for that helper to end, and is
 * seized while the helper is stopped at its exit. */
#include "gate.h"

#include <sys/ptrace.h>

void rejoin_watch(struct tracee *parent, pid_t helper)
{
    /* Without PTRACE_O_TRACESECCOMP, the helper can do no more than if it were untraced. */
    uintptr_t options = PTRACE_O_TRACEEXIT | PTRACE_O_EXITKILL | PTRACE_O_TRACESYSGOOD;
    pid_t process = inspect_process(parent);
    /* The id may be that of another pid namespace, and mean a stranger here. */
    if (tracee_find(helper) != NULL || inspect_parent_of(helper) != process ||
        ptrace(PTRACE_SEIZE, helper, NULL, (void *)options) < 0)
        return;
    struct tracee *tracee = tracee_add(helper);
    tracee->checks = process;
    tracee_set_lineage(tracee, parent->lineage);
}

static bool seize_threads(const struct tracee *helper)
{
    bool found = false;
    DIR *threads = proc_threads(helper->checks);
    for (pid_t thread; (thread = proc_next_thread(threads)) != 0;) {
        if (tracee_find(thread) == NULL && trace_seize(thread) == 0) {
            tracee_set_lineage(tracee_add(thread), helper->lineage);
            found = true;
        }
    }
    return found;
}

void rejoin(const struct tracee *helper)
{
    /* A thread can start another until it is seized. */
    while (inspect_parent_of(helper->pid) == helper->checks && seize_threads(helper))
        continue;
}
