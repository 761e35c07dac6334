/* The spool: a file in the undo store, so what is in it outlasts this process and the broker.
 *
 * An entry has the mark, the sizes of its contents and paths, the numbers of the change, the
 * contents, the paths, and the mark again. The broker gives the same file back with a new mark once
 * it has read it all, so the mark tells an entry from what an earlier one left. */
#include "files.h"

#include <string.h>
#include <unistd.h>

static int spool = -1;
static int64_t offset, end, used_up;
static struct {
    int64_t mark, content_size, text_size, numbers[CHANGE_NUMBERS];
    char rest[2 * SMALL_FILE + 2 * PATH_MAX + sizeof(int64_t)];
} entry;
#define HEAD_SIZE ((3 + CHANGE_NUMBERS) * (int64_t)sizeof(int64_t))

static void give_up(void)
{
    close(spool);
    spool = -1;
    used_up++;
}

void spool_take(const struct frame *frame)
{
    if (spool >= 0)
        close(spool);
    spool = frame->fds[0];
    entry.mark = frame->numbers[0];
    offset = frame->numbers[1];
    end = frame->numbers[2];
    watch_set(frame);
}

int64_t spool_used_up(void)
{
    return spool < 0 ? used_up : -1;
}

bool spool_begin(void)
{
    if (spool >= 0 && offset >= end)
        give_up();
    entry.content_size = 0;
    return spool >= 0;
}

int64_t spool_add(int file, const struct stat *status)
{
    int64_t at = entry.content_size;
    if (status->st_size > SMALL_FILE || at > SMALL_FILE)
        return -1;
    ssize_t copied = S_ISREG(status->st_mode)
                         ? pread(file, entry.rest + at, (size_t)status->st_size, 0)
                         : readlinkat(file, "", entry.rest + at, PATH_MAX);
    if (copied != status->st_size)
        return -1;
    entry.content_size += copied;
    return offset + HEAD_SIZE + at;
}

bool spool_commit(const int64_t *numbers, char *const paths[2])
{
    char *text = entry.rest + entry.content_size;
    char *after = stpcpy(stpcpy(text, paths[0]) + 1, paths[1]) + 1;
    entry.text_size = after - text;
    memcpy(entry.numbers, numbers, sizeof entry.numbers);
    memcpy(after, &entry.mark, sizeof entry.mark);
    ssize_t size = HEAD_SIZE + (after - entry.rest) + (ssize_t)sizeof entry.mark;
    if (pwrite(spool, &entry, (size_t)size, offset) < size) {
        give_up();
        return false;
    }
    offset += size;
    return true;
}
