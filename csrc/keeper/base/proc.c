/* Reaching a thread's entries in /proc, which most stops need, with as little work as may be. */
#include "base.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SLOTS 8

static struct slot {
    pid_t pid;
    int fd;
} slots[SLOTS];

char *proc_spell(char *into, const char *prefix, int number)
{
    char digits[10];
    size_t count = 0;
    into = stpcpy(into, prefix);
    for (unsigned rest = (unsigned)number; count == 0 || rest > 0; rest /= 10)
        digits[count++] = (char)('0' + rest % 10);
    while (count > 0)
        *into++ = digits[--count];
    *into = '\0';
    return into;
}

int proc_folder(pid_t pid)
{
    struct slot *slot = &slots[(unsigned)pid % SLOTS];
    char path[32];
    if (slot->pid == pid)
        return slot->fd;
    proc_forget(slot->pid);
    proc_spell(path, "/proc/", pid);
    slot->fd = openat(AT_FDCWD, path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    slot->pid = slot->fd >= 0 ? pid : 0;
    return slot->fd;
}

void proc_forget(pid_t pid)
{
    struct slot *slot = &slots[(unsigned)pid % SLOTS];
    if (pid != 0 && slot->pid == pid) {
        close(slot->fd);
        slot->pid = 0;
    }
}

DIR *proc_threads(pid_t pid)
{
    char path[32];
    strcpy(proc_spell(path, "/proc/", pid), "/task");
    return opendir(path);
}

pid_t proc_next_thread(DIR *threads)
{
    if (threads == NULL)
        return 0;
    for (struct dirent *entry; (entry = readdir(threads)) != NULL;)
        if (entry->d_name[0] != '.')
            return atoi(entry->d_name);
    closedir(threads);
    return 0;
}
