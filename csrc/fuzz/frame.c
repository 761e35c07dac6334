/* libFuzzer's target for the frame parser: `make fuzz`. */
#include "../common/frame.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), abort()))

#define SOCKET_ROOM 4096 /* fits the buffer of any new socket */

static void encodes_to(const struct frame *frame, const uint8_t *data, size_t size)
{
    uint8_t *again;
    size_t again_size;
    CHECK(frame->strings[frame->string_count] == NULL);
    for (size_t i = 0; i < frame->fd_count; i++)
        CHECK(frame->fds[i] == -1);
    CHECK(frame_encode(frame, &again, &again_size) == FRAME_OK);
    CHECK(again_size == size && memcmp(again, data, size) == 0);
    free(again);
}

static enum frame_status round_trip(const uint8_t *data, size_t size)
{
    struct frame frame;
    enum frame_status status = frame_decode(data, size, &frame);
    CHECK(frame_describe(status) != NULL);
    if (status == FRAME_OK) {
        encodes_to(&frame, data, size);
        frame_free(&frame);
    }
    return status;
}

/* Random bytes seldom give their own length, so also try them under a header that does. */
static void round_trip_mended(const uint8_t *data, size_t size)
{
    uint32_t numbers, text;
    uint8_t *copy = malloc(size);
    CHECK(copy != NULL);
    memcpy(copy, data, size);
    memcpy(&numbers, copy + 4, sizeof numbers);
    numbers %= (size - FRAME_HEADER_SIZE) / sizeof(int64_t) + 1;
    text = (uint32_t)(size - FRAME_HEADER_SIZE - numbers * sizeof(int64_t));
    copy[0] = FRAME_VERSION;
    memcpy(copy + 4, &numbers, sizeof numbers);
    memcpy(copy + 8, &text, sizeof text);
    round_trip(copy, size);
    free(copy);
}

/* Read as a stream, the bytes must give the same frames, one after another. */
static void receive_all(const uint8_t *data, size_t size)
{
    int ends[2];
    size_t at = 0, length;
    struct frame frame;
    enum frame_status status;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    CHECK(wire_send(ends[0], data, size, NULL, 0) == 0);
    close(ends[0]);
    while ((status = frame_receive(ends[1], &frame)) == FRAME_OK) {
        CHECK(frame.fd_count == 0);
        CHECK(frame_measure(data + at, &length) == FRAME_OK && length <= size - at);
        encodes_to(&frame, data + at, length);
        frame_free(&frame);
        at += length;
    }
    CHECK((status == FRAME_CLOSED) == (at == size));
    close(ends[1]);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    round_trip(data, size);
    if (size >= FRAME_HEADER_SIZE)
        round_trip_mended(data, size);
    if (size <= SOCKET_ROOM)
        receive_all(data, size);
    return 0;
}
