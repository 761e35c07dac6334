/* A deputy makes a call that the keeper cannot: one that may wait for long, or one for a thread
 * that has confined itself further with Landlock, whose rules must still hold. */
#include "files.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PIDFD_OPEN = 434, PIDFD_GETFD = 438, RESTRICT_SELF = 446, ALL_THREADS = 8 };

static int confine(const struct domain *domain)
{
    if (domain == NULL)
        return 0;
    return confine(domain->outer) < 0 ? -1 : (int)syscall(RESTRICT_SELF, domain->rules, 0);
}

static void wake(int signal_number)
{
    (void)signal_number;
}

pid_t deputy_start(const struct call *call, int (*work)(const struct change *),
                   const struct change *change, int slot)
{
    pid_t keeper = getpid(), deputy = (pid_t)syscall(SYS_clone, CLONE_FILES | SIGCHLD, 0, 0, 0, 0);
    if (deputy != 0)
        return deputy;
    sigset_t others;
    sigfillset(&others);
    sigdelset(&others, SIGUSR1);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = wake}, NULL);
    sigprocmask(SIG_SETMASK, &others, NULL);
    if (prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0) < 0 || getppid() != keeper ||
        prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0 || confine(tracee_find(call->pid)->domain) < 0)
        _exit(EPERM);
    int result = work(change);
    if (result >= 0 && slot >= 0) {
        dup3(result, slot, O_CLOEXEC);
        close(result);
    }
    _exit(result < 0 ? errno : 0);
}

int deputy_error(int status)
{
    return WIFEXITED(status) ? WEXITSTATUS(status) : EIO;
}

void deputy_interrupt(pid_t deputy)
{
    kill(deputy, SIGUSR1);
}

/* Another thread may have swapped the rules' descriptor, but then only the command is misled. */
static void on_restricted(struct call *call, int64_t result)
{
    struct tracee *tracee = tracee_find(call->pid);
    int process = result == 0 ? (int)syscall(PIDFD_OPEN, inspect_process(tracee), 0) : -1;
    if (result == 0 && (int)call->arguments[0] >= 0) {
        /* With rules of -1, each of its changes fails. The new domain takes the thread's hold. */
        struct domain *domain = job_allocate(NULL, sizeof *domain);
        *domain = (struct domain){(int)syscall(PIDFD_GETFD, process, (int)call->arguments[0], 0), 1,
                                  tracee->domain};
        tracee->domain = domain;
        DIR *threads = call->arguments[1] & ALL_THREADS ? proc_threads(call->pid) : NULL;
        for (pid_t id; (id = proc_next_thread(threads)) != 0;)
            if (tracee_find(id) != NULL)
                tracee_set_domain(tracee_find(id), domain);
    }
    if (process >= 0)
        close(process);
    call_resume(call);
}

void deputy_learn_rules(struct call *call)
{
    call_follow(call, on_restricted);
}
