/* The job keepers of one sandbox take turns. From the check of a change until it is made, no other
 * command can then rename a folder on its path, or swap what it renames. */
#include "files.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

#define MOVES 16

static struct {
    pthread_mutex_t turn;
    int64_t count, arrivals;
    char moves[MOVES][PATH_MAX]; /* the folders that the broker looks at, or "" once changed */
} *shared;
static bool has_turn;

int turns_prepare(void)
{
    pthread_mutexattr_t kind;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (shared == MAP_FAILED)
        return -1;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
    return (errno = pthread_mutex_init(&shared->turn, &kind)) == 0 ? 0 : -1;
}

int turns_join(void)
{
    return madvise(shared, sizeof *shared, MADV_DONTFORK);
}

void turn_begin(void)
{
    if (!has_turn && pthread_mutex_lock(&shared->turn) == EOWNERDEAD)
        pthread_mutex_consistent(&shared->turn);
    has_turn = true;
}

void turn_end(void)
{
    if (has_turn)
        pthread_mutex_unlock(&shared->turn);
    has_turn = false;
}

int64_t turns_watch(const char *folder)
{
    strcpy(shared->moves[++shared->count % MOVES], folder);
    return shared->count;
}

static bool is_within(const char *path, const char *folder)
{
    size_t size = strlen(folder);
    return size > 0 && strncmp(path, folder, size) == 0 && (path[size] == '/' || !path[size]);
}

void turns_note(const char *path)
{
    for (size_t i = 0; i < MOVES && shared->count > 0; i++)
        if (is_within(path, shared->moves[i]) || is_within(shared->moves[i], path))
            shared->moves[i][0] = '\0';
}

bool turns_untouched(int64_t watch)
{
    return shared->count - watch < MOVES && shared->moves[watch % MOVES][0] != '\0';
}

int64_t *turns_arrivals(void)
{
    return &shared->arrivals;
}
