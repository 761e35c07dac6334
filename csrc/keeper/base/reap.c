/* Ending a tree. A subreaper inherits every orphan, so killing its children again and again
 * reaches all descendants, whatever their session. A child's pid cannot be reused before it is
 * reaped, so no stranger is ever signalled. */
#include "base.h"

#include <dirent.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

int reap_prepare(void)
{
    sigset_t set;
    sigfillset(&set);
    sigprocmask(SIG_SETMASK, &set, NULL);
    signal(SIGCHLD, SIG_DFL); /* if SIGCHLD stayed ignored, exit statuses would be discarded */
    if (prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) < 0)
        return -1;
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    return signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK);
}

pid_t reap_acknowledge(int events)
{
    struct signalfd_siginfo info;
    return read(events, &info, sizeof info) == sizeof info ? (pid_t)info.ssi_pid : 0;
}

bool reap_is_child(pid_t pid)
{
    siginfo_t info;
    return waitid(P_PID, (id_t)pid, &info, WEXITED | WNOHANG | WNOWAIT | __WALL) == 0;
}

static size_t kill_child(pid_t pid, bool (*spare)(pid_t), size_t *refused)
{
    if (pid <= 0 || (spare != NULL && spare(pid)) || !reap_is_child(pid))
        return 0;
    if (kill(pid, SIGKILL) == 0)
        return 1;
    *refused += errno == EPERM;
    return 0;
}

size_t reap_kill_children(bool (*spare)(pid_t), size_t *refused)
{
    size_t killed = 0;
    *refused = 0;
    FILE *list = fopen("/proc/thread-self/children", "re");
    if (list != NULL) {
        for (int pid; fscanf(list, "%d", &pid) == 1;)
            killed += kill_child(pid, spare, refused);
        fclose(list);
        return killed;
    }
    /* A kernel built without that list: try every process. */
    DIR *proc = opendir("/proc");
    if (proc == NULL)
        return 0;
    for (struct dirent *entry; (entry = readdir(proc)) != NULL;)
        killed += kill_child(atoi(entry->d_name), spare, refused);
    closedir(proc);
    return killed;
}

/* A debugger can have asked that a thread stop at its exit, where no signal reaches it. */
static pid_t reap_one(int options)
{
    int status;
    pid_t pid = waitpid(-1, &status, options | __WALL);
    if (pid > 0 && status >> 16 == PTRACE_EVENT_EXIT)
        ptrace(PTRACE_CONT, pid, NULL, NULL);
    return pid;
}

size_t reap_everything(void)
{
    size_t refused = 0;
    for (bool idle = false;;) {
        pid_t pid;
        while ((pid = reap_one(WNOHANG)) > 0)
            idle = false;
        if (pid < 0)
            return 0;
        if (idle)
            return refused;
        idle = reap_kill_children(NULL, &refused) == 0;
        if (!idle)
            reap_one(0);
    }
}
