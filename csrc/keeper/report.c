/* A job keeper's reports to the broker. */
#include "keeper.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

#define DELAY_MS 10

static uint8_t queue[8192];
static size_t queued;
static int64_t queued_at;

int64_t report_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void send_bytes(const void *data, size_t size, const int *fds, size_t fd_count)
{
    if (wire_send(job_line, data, size, fds, fd_count) < 0)
        job_finish();
}

void report_flush(void)
{
    size_t size = queued;
    queued = 0;
    send_bytes(queue, size, NULL, 0);
}

void report_later(const struct frame *frame)
{
    uint8_t *data;
    size_t size;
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

void report(const struct frame *frame)
{
    report_later(frame);
    report_flush();
}

int report_tick(void)
{
    if (queued > 0 && report_clock() - queued_at >= DELAY_MS * 1000000)
        report_flush();
    return queued > 0 ? DELAY_MS : -1;
}
