/* What happens at the stop for a file change. Most are resumed at once, and the broker hears of
 * them later or never. */
#include "files.h"

#include <errno.h>
#include <string.h>

/* The third number of a REPLY. */
enum outcome { GO_ON, DONE, REDIRECT, EXIT_FAILING };
/* The fourth. */
enum stepping { STEP_OFF, STEP_ON, STEP_REMOVALS_TOO };
enum { NOTE_ARGUMENT, NOTE_SIZE };

/* A move from another mount must not remove its source while the copy may yet be refused. */
static bool holds_removals;

static uint64_t borrowed_at(const struct call *call)
{
    return call->stack - RED_ZONE - (uint64_t)call->notes[NOTE_SIZE];
}

/* A small stack, such as a goroutine's, may have other data just below it. */
static void give_back(struct call *call, int64_t result)
{
    (void)result;
    memory_write(call->pid, borrowed_at(call), call->saved, (size_t)call->notes[NOTE_SIZE]);
    call_resume(call);
}

/* Run the call on another path, which is written below the thread's stack meanwhile. */
static void redirect(struct call *call, const char *path)
{
    size_t size = strlen(path) + 1;
    call->notes[NOTE_SIZE] = (int64_t)size;
    call->saved = job_allocate(NULL, size);
    uint64_t at = borrowed_at(call);
    if (memory_read(call->pid, at, call->saved, size) && memory_write(call->pid, at, path, size) &&
        call_set_argument(call, (unsigned)call->notes[NOTE_ARGUMENT], at))
        call_follow(call, give_back);
    else
        call_fail(call, EROFS);
}

static void on_reply(struct call *call, const struct frame *reply)
{
    int64_t outcome = reply->number_count > 2 ? reply->numbers[2] : GO_ON;
    if (reply->number_count > 3) {
        calls_step(call, reply->numbers[3] != STEP_OFF);
        holds_removals = reply->numbers[3] == STEP_REMOVALS_TOO;
    }
    if (reply->numbers[1] != 0 || outcome == DONE) {
        call_fail(call, (int)reply->numbers[1]);
    } else if (outcome == REDIRECT && reply->string_count == 1 &&
               call->notes[NOTE_ARGUMENT] < CALL_ARGUMENTS) {
        redirect(call, reply->strings[0]);
    } else {
        if (outcome == EXIT_FAILING)
            arch_set_argument(call, 0, 1);
        call_resume(call);
    }
}

/* The broker can be asked only about paths that fit. A change that may need its word is refused. */
static int unaskable(const struct call *call, const struct change *change, bool is_read, bool fits)
{
    if (change->action >= FILE_LOOK || fits)
        return 0;
    if (change->place.is_nameless || change->other.is_nameless)
        return call->kind->detail == FORM_FCHMOD ? 0 : ENAMETOOLONG;
    if (!is_read || change->is_futile || watch_interest(change) != INTEREST_GUARD)
        return 0;
    return change->is_blind ? ENOENT : ENAMETOOLONG;
}

void files_stop(struct call *call)
{
    static struct change change;
    if (!calls_stepping && capture_covers(call)) {
        call_resume(call);
        return;
    }
    bool is_read = change_read(call, &change);
    if (outside_stop(call, &change))
        return;
    bool fits = is_read && !change.is_blind && change.place.deep == NULL && change.other.deep == NULL;
    int error = unaskable(call, &change, is_read, fits);
    if (error != 0) {
        call_fail(call, error);
        return;
    }
    enum interest interest = fits ? watch_interest(&change) : INTEREST_NONE;
    if (fits && holds_removals && (change.action == FILE_UNLINK || change.action == FILE_RMDIR))
        interest = INTEREST_GUARD;
    if (interest == INTEREST_GUARD && watch_zone(change.place.path) == ZONE_SAVED)
        writers_expect(); /* the broker captures this one itself */
    bool is_held = is_read && interest != INTEREST_GUARD && capture_change(call, &change);
    if (interest != INTEREST_GUARD && !is_held) {
        call_resume(call);
        capture_finish();
    }
    if (interest == INTEREST_NONE)
        return;
    capture_interrupt();
    bool read_only = change.place.read_only || (change.action == FILE_RENAME && change.other.read_only);
    struct frame *frame =
        FRAME_OF(FRAME_FILE, 0, call->pid, call->ticket, change.action, (uint32_t)change.flags,
                 (uint32_t)change.mode, change.place.mode, change.other.mode, read_only,
                 change.is_futile, interest == INTEREST_GUARD);
    frame->strings = (char *[]){change.place.path, change.other.path};
    frame->string_count = 2;
    if (interest == INTEREST_GUARD) {
        call->notes[NOTE_ARGUMENT] = change.path_argument;
        call_hold(call, frame, on_reply);
    } else {
        report_later(frame);
    }
}

/* io_uring changes files with no system call for each. Programs fall back when it is missing. */
void files_refuse(struct call *call)
{
    call_fail(call, ENOSYS);
}
