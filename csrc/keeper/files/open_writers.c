/* Which files the job still has open for writing.
 *
 * Writes make no stop, so a file's resulting state can be taken only once it is closed. It must be
 * taken soon after, or an edit from outside would pass for the job's own. */
#include "files.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define QUIET_NS (25 * MS)            /* a report follows this long after the last change */
#define PATIENCE_NS (250 * MS)        /* or up to this much later, while a thread waits */
#define LONGEST_NS (1000 * (int64_t)MS) /* and at least this often while changes go on */
#define LAST_NS (4 * LONGEST_NS)      /* reports stop this long after it, unless a file is open */
#define THRIFT 100                    /* the keeper spends at most one part in this many here */

/* The numbers of a WRITERS frame. The inodes follow. */
enum { TIME = 3, PROCESSES, FIRST_INODE };

static int64_t numbers[FRAME_MAX_NUMBERS];
static size_t count;
static int64_t due, changed_at, reported_at, rest_until;

static void note(uint64_t inode)
{
    int64_t number = (int64_t)(inode & INT64_MAX);
    for (size_t i = FIRST_INODE; i < count; i++)
        if (numbers[i] == number)
            return;
    if (count < FRAME_MAX_NUMBERS)
        numbers[count++] = number;
}

static void note_descriptors(pid_t pid)
{
    char path[32];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *fds = opendir(path);
    if (fds == NULL)
        return;
    /* The mode of each link says how its descriptor was opened. */
    for (struct dirent *entry; (entry = readdir(fds)) != NULL;)
        if (entry->d_name[0] != '.' &&
            fstatat(dirfd(fds), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0 &&
            status.st_mode & S_IWUSR && fstatat(dirfd(fds), entry->d_name, &status, 0) == 0 &&
            S_ISREG(status.st_mode))
            note(status.st_ino);
    closedir(fds);
}

static void note_mappings(pid_t pid)
{
    static char line[PATH_MAX + 128];
    char access[5];
    unsigned long long inode;
    snprintf(line, sizeof line, "/proc/%d/maps", pid);
    FILE *maps = fopen(line, "re");
    if (maps == NULL)
        return;
    while (fgets(line, sizeof line, maps) != NULL)
        if (strstr(line, "s ") && sscanf(line, "%*s %4s %*s %*s %llu", access, &inode) == 2 &&
            access[1] == 'w' && access[3] == 's')
            note(inode);
    fclose(maps);
}

static void note_process(struct tracee *tracee)
{
    numbers[PROCESSES]++;
    if (inspect_process(tracee) == tracee->pid) {
        note_descriptors(tracee->pid);
        note_mappings(tracee->pid);
    }
}

void writers_expect(void)
{
    changed_at = capture_clock();
    if (due == 0)
        reported_at = changed_at;
    due = changed_at + QUIET_NS;
    if (due > reported_at + LONGEST_NS)
        due = reported_at + LONGEST_NS;
}

void writers_report(void)
{
    if (due == 0)
        return;
    int64_t began = clock_read(CLOCK_THREAD_CPUTIME_ID);
    count = FIRST_INODE;
    numbers[TIME] = reported_at = capture_clock();
    numbers[PROCESSES] = 0;
    tracees_visit(note_process);
    rest_until = reported_at + THRIFT * (clock_read(CLOCK_THREAD_CPUTIME_ID) - began);
    report(&(struct frame){.kind = FRAME_WRITERS, .numbers = numbers, .number_count = count});

    int64_t quiet = reported_at - changed_at;
    due = reported_at + (quiet < QUIET_NS ? QUIET_NS : quiet < LONGEST_NS ? quiet : LONGEST_NS);
    if (quiet > LAST_NS && count == FIRST_INODE)
        due = 0;
}

int writers_tick(int timeout)
{
    if (due == 0)
        return timeout;
    int64_t now = capture_clock();
    /* A job that waits for the broker is not quiet, and a report would only keep it waiting. */
    if (trace_is_waiting() && due < now + QUIET_NS && now < changed_at + PATIENCE_NS &&
        now < reported_at + LONGEST_NS)
        due = now + QUIET_NS;
    int64_t left = (due > rest_until ? due : rest_until) - now;
    if (left <= 0) {
        writers_report();
        return 0;
    }
    int wait = (int)((left < LONGEST_NS ? left : LONGEST_NS) / MS) + 1;
    return timeout < 0 || wait < timeout ? wait : timeout;
}
