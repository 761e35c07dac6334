/* What happens at the stop for a file change. Most are resumed at once, and the broker hears of
 * them later or never. */
#include "files.h"
#include "pids.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The third number of a REPLY. */
enum outcome { GO_ON, DONE, REDIRECT, EXIT_FAILING };
/* The fourth. */
enum stepping { STEP_OFF, STEP_ON, STEP_REMOVALS_TOO };
enum { NOTE_ARGUMENT, NOTE_SIZE, NOTE_WATCH, NOTE_ARRIVALS };

/* A move from another mount must not remove its source while the copy may yet be refused. */
static bool holds_removals;
static struct change change = {.place = NO_PLACE, .other = NO_PLACE};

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

/* All that the broker's answer rests on. The caller frees it. */
static char *summary(void)
{
    const struct place *place = &change.place, *other = &change.other;
    size_t size = strlen(place_path(place)), room = size + strlen(place_path(other)) + 64;
    char *text = job_allocate(NULL, room);
    snprintf(text, room, "%o %o %d%d%d %zu %s%s", place->mode & S_IFMT, other->mode & S_IFMT,
             place->read_only, other->read_only, change.is_blind, size, place_path(place),
             place_path(other));
    return text;
}

static void leave(void)
{
    turn_end();
    place_clear(&change.place);
    place_clear(&change.other);
}

/* False if a link on the way leads elsewhere. */
static bool turn_to_draft(const struct call *call, const char *draft)
{
    return strlen(draft) < PATH_MAX &&
           place_find(call->pid, AT_FDCWD, draft, WANT_FILE, &change.place) == 0 &&
           strcmp(change.place.path, draft) == 0;
}

static bool waits_for_lock(void)
{
    return change.is_futile && S_ISREG(change.place.mode) && locks_busy(&change);
}

/* The broker has let a notified call go on, on `draft` unless that is NULL. The call is read again,
 * and starts afresh unless it is still what the broker was asked about. */
static void perform_as_asked(struct call *call, const char *draft)
{
    turn_begin();
    char *now = change_read(call, &change) == 0 ? summary() : NULL;
    bool is_same = now != NULL && strcmp(now, call->saved) == 0 && !locks_foreign(&change) &&
                   !waits_for_lock() &&
                   (call->notes[NOTE_WATCH] == 0 || turns_untouched(call->notes[NOTE_WATCH]));
    free(now);
    /* Two new names can each be harmless alone, as are those that make a folder a repository. */
    if (is_same && draft == NULL && call->notes[NOTE_ARRIVALS] != 0) {
        is_same = call->notes[NOTE_ARRIVALS] == *turns_arrivals() + 1;
        *turns_arrivals() += is_same;
    }
    if (!is_same)
        call_restart(call, RESTART_ALWAYS);
    else if (draft != NULL && !turn_to_draft(call, draft))
        call_fail(call, EROFS);
    else
        perform(call, &change);
    leave();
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
    } else if (call->is_notified) {
        perform_as_asked(call, outcome == REDIRECT && reply->string_count ? reply->strings[0] : NULL);
    } else if (outcome == REDIRECT && reply->string_count == 1 &&
               call->notes[NOTE_ARGUMENT] < CALL_ARGUMENTS) {
        redirect(call, reply->strings[0]);
    } else {
        if (outcome == EXIT_FAILING)
            arch_set_argument(call, 0, 1);
        call_resume(call);
    }
}

static void hold(struct call *call, struct frame *question)
{
    bool adds_name = change.place.mode == 0 || change.action == FILE_RENAME;
    call->notes[NOTE_ARGUMENT] = change.path_argument;
    if (call->is_notified) {
        call->saved = summary();
        bool counts = adds_name && question->kind == FRAME_FILE;
        call->notes[NOTE_ARRIVALS] = counts ? *turns_arrivals() + 1 : 0;
    }
    call_hold(call, question, on_reply);
}

static void go_on(struct call *call)
{
    if (call->is_notified)
        perform(call, &change);
    else
        call_resume(call);
}

static void judge(struct call *call)
{
    bool fits = !change.is_blind && change.place.deep == NULL && change.other.deep == NULL;
    /* The broker can be asked only about paths that fit. A change that may need it is refused. */
    if (!fits && change.action < FILE_LOOK && !change.is_futile &&
        watch_interest(&change) == INTEREST_GUARD) {
        call_fail(call, change.is_blind ? ENOENT : ENAMETOOLONG);
        return;
    }
    enum interest interest = fits ? watch_interest(&change) : INTEREST_NONE;
    if (fits && holds_removals && (change.action == FILE_UNLINK || change.action == FILE_RMDIR))
        interest = INTEREST_GUARD;
    if (fits && waits_for_lock())
        interest = INTEREST_GUARD;
    if (interest == INTEREST_GUARD && watch_zone(change.place.path) == ZONE_SAVED)
        writers_expect(); /* the broker captures this one itself */
    if (interest != INTEREST_GUARD && !calls_stepping && capture_covers(call, &change)) {
        go_on(call);
        return;
    }
    pid_t pid = call->pid;
    int64_t ticket = call->ticket;
    if (interest != INTEREST_GUARD && !capture_change(call, &change, hold)) {
        go_on(call);
        capture_finish();
    }
    if (interest == INTEREST_NONE)
        return;
    capture_interrupt();
    bool read_only = change.place.read_only || (change.action == FILE_RENAME && change.other.read_only);
    struct frame *frame =
        FRAME_OF(FRAME_FILE, 0, pid, ticket, change.action, (uint32_t)change.flags,
                 (uint32_t)change.mode, change.place.mode, change.other.mode, read_only,
                 change.is_futile, interest == INTEREST_GUARD);
    frame->strings = (char *[]){change.place.path, change.other.path};
    frame->string_count = 2;
    if (interest != INTEREST_GUARD) {
        report_later(frame);
        return;
    }
    if (call->is_notified && change.action == FILE_RENAME && S_ISDIR(change.place.mode))
        call->notes[NOTE_WATCH] = turns_watch(change.place.path);
    hold(call, frame);
}

static bool stop_at_lock(struct call *call)
{
    const struct place *lock = call->is_notified ? locks_foreign(&change) : NULL;
    if (lock == NULL)
        return false;
    struct frame *refusal = FRAME_OF(FRAME_FILE, 0, call->pid, call->ticket, FILE_WRITE, O_WRONLY, 0,
                                     lock->mode, 0, true, false, false);
    refusal->strings = (char *[]){(char *)lock->path, ""};
    refusal->string_count = 2;
    report_later(refusal);
    call_fail(call, EACCES);
    return true;
}

void files_stop(struct call *call)
{
    if (call->is_notified)
        turn_begin();
    int error = change_read(call, &change);
    bool is_nameless = change.place.is_nameless || change.other.is_nameless;
    if (error > 0 && (call->is_notified || (is_nameless && change.action < FILE_LOOK)))
        call_fail(call, error);
    else if (error != 0) /* For a notified call, its registers show that it changes nothing. */
        call_resume(call);
    else if (stop_at_lock(call) || pids_stop_lock(call, &change) || outside_stop(call, &change))
        capture_interrupt();
    else if (change.is_futile && !calls_stepping && !waits_for_lock())
        go_on(call); /* Otherwise a draft or a wait may give it an effect. */
    else
        judge(call);
    leave();
}

/* io_uring changes files with no system call for each. Programs fall back when it is missing. */
void files_refuse(struct call *call)
{
    call_fail(call, ENOSYS);
}
