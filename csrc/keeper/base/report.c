/* A job keeper's reports to the broker, and its end. Each needs the other: the end sends the last
 * report, and a report that cannot be sent brings the end. */
#include "base.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DELAY_MS 10

int job_line;
struct child job_leader;

static uint8_t queue[8192];
static size_t queued;
static int64_t queued_at;

/* The frame that report_joined is adding to. It comes after those in the queue. */
static int64_t joined_numbers[FRAME_MAX_NUMBERS];
static char joined_text[16384], *joined_strings[FRAME_MAX_NUMBERS];
static size_t joined_size;
static struct frame joined = {.numbers = joined_numbers, .strings = joined_strings};

static void send_bytes(const void *data, size_t size, const int *fds, size_t fd_count)
{
    if (wire_send(job_line, data, size, fds, fd_count) < 0)
        job_finish();
}

static bool is_pending(void)
{
    return queued > 0 || joined.number_count > 0;
}

static void end_joined(void)
{
    struct frame whole = joined;
    int64_t began = queued_at;
    if (whole.number_count == 0)
        return;
    joined.number_count = joined.string_count = 0;
    joined_size = 0;
    report_later(&whole);
    queued_at = began;
}

void report_flush(void)
{
    end_joined();
    size_t size = queued;
    queued = 0;
    send_bytes(queue, size, NULL, 0);
}

void report_later(const struct frame *frame)
{
    uint8_t *data;
    size_t size;
    end_joined();
    if (frame_encode(frame, &data, &size) != FRAME_OK)
        job_finish();
    if (frame->fd_count > 0 || size > sizeof queue - queued) {
        report_flush();
        send_bytes(data, size, frame->fds, frame->fd_count);
    } else {
        if (queued == 0)
            queued_at = report_clock();
        memcpy(queue + queued, data, size);
        queued += size;
    }
    free(data);
}

void report_joined(const struct frame *frame, size_t head)
{
    size_t size = 0, more = frame->number_count - head;
    for (size_t i = 0; i < frame->string_count; i++)
        size += strlen(frame->strings[i]) + 1;
    if (frame->fd_count > 0 || size > sizeof joined_text || frame->string_count > more) {
        report_later(frame);
        return;
    }
    if (frame->kind != joined.kind || joined.number_count + more > FRAME_MAX_NUMBERS ||
        size > sizeof joined_text - joined_size ||
        memcmp(joined_numbers, frame->numbers, head * sizeof(int64_t)) != 0)
        end_joined();
    if (!is_pending())
        queued_at = report_clock();
    size_t from = joined.number_count > 0 ? head : 0;
    joined.kind = frame->kind;
    for (size_t i = from; i < frame->number_count; i++)
        joined_numbers[joined.number_count++] = frame->numbers[i];
    for (size_t i = 0; i < frame->string_count; i++) {
        joined_strings[joined.string_count++] = strcpy(joined_text + joined_size, frame->strings[i]);
        joined_size += strlen(frame->strings[i]) + 1;
    }
}

void report(const struct frame *frame)
{
    report_later(frame);
    report_flush();
}

int report_tick(void)
{
    if (is_pending() && report_clock() - queued_at >= DELAY_MS * MS)
        report_flush();
    return is_pending() ? DELAY_MS : -1;
}

void (*job_before_finish)(void);

void job_finish(void)
{
    static bool finishing; /* a report that fails comes back here */
    if (!finishing) {
        finishing = true;
        if (job_before_finish != NULL)
            job_before_finish();
        if (job_leader.pid > 0)
            kill(-job_leader.pid, SIGKILL);
        size_t survivors = reap_everything();
        if (survivors > 0)
            report_later(FRAME_OF(FRAME_SURVIVORS, (int64_t)survivors));
        report_flush();
    }
    _exit(0);
}

void *job_allocate(void *old, size_t size)
{
    void *block = realloc(old, size);
    if (block == NULL)
        job_finish();
    return block;
}
