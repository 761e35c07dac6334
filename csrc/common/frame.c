/* Encoding and decoding of frames. Every length is checked before anything is allocated. */
#include "frame.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

struct header {
    uint8_t version, kind;
    uint16_t fds;
    uint32_t numbers, text;
};
_Static_assert(sizeof(struct header) == FRAME_HEADER_SIZE, "the header has no padding");

static enum frame_status check(unsigned kind, size_t fds, size_t numbers, size_t text)
{
    if (kind < FRAME_EXEC || kind >= FRAME_KIND_END)
        return FRAME_MALFORMED;
    if (fds > FRAME_MAX_FDS || numbers > FRAME_MAX_NUMBERS || text > FRAME_MAX_TEXT)
        return FRAME_TOO_LARGE;
    return FRAME_OK;
}

enum frame_status frame_measure(const uint8_t *data, size_t *size)
{
    struct header header;
    memcpy(&header, data, sizeof header);
    if (header.version != FRAME_VERSION)
        return FRAME_BAD_VERSION;
    *size = sizeof header + header.numbers * sizeof(int64_t) + header.text;
    return check(header.kind, header.fds, header.numbers, header.text);
}

enum frame_status frame_decode(const uint8_t *data, size_t size, struct frame *frame)
{
    struct header header;
    size_t expected;
    if (size < sizeof header)
        return FRAME_TRUNCATED;
    enum frame_status status = frame_measure(data, &expected);
    if (status != FRAME_OK)
        return status;
    if (size != expected)
        return size < expected ? FRAME_TRUNCATED : FRAME_MALFORMED;
    memcpy(&header, data, sizeof header);

    const uint8_t *text = data + size - header.text;
    if (header.text > 0 && text[header.text - 1] != '\0')
        return FRAME_MALFORMED;
    size_t count = 0;
    for (size_t i = 0; i < header.text; i++)
        count += text[i] == '\0';

    /* One block, in order of falling alignment. `numbers` owns it. */
    int64_t *numbers = malloc(size + (count + 1) * sizeof(char *) + header.fds * sizeof(int));
    if (numbers == NULL)
        return FRAME_SYSTEM;
    char **strings = (char **)(numbers + header.numbers);
    int *fds = (int *)(strings + count + 1);
    char *next = memcpy(fds + header.fds, text, header.text);
    memcpy(numbers, data + sizeof header, header.numbers * sizeof(int64_t));
    for (size_t i = 0; i < count; i++) {
        strings[i] = next;
        next += strlen(next) + 1;
    }
    strings[count] = NULL;
    for (size_t i = 0; i < header.fds; i++)
        fds[i] = -1;
    *frame = (struct frame){header.kind, header.numbers, count, header.fds, numbers, strings, fds};
    return FRAME_OK;
}

enum frame_status frame_encode(const struct frame *frame, uint8_t **data, size_t *size)
{
    size_t text = 0;
    for (size_t i = 0; i < frame->string_count; i++)
        text += strlen(frame->strings[i]) + 1;
    enum frame_status status = check(frame->kind, frame->fd_count, frame->number_count, text);
    if (status != FRAME_OK)
        return status;

    struct header header = {FRAME_VERSION, (uint8_t)frame->kind, (uint16_t)frame->fd_count,
                            (uint32_t)frame->number_count, (uint32_t)text};
    size_t numbers = frame->number_count * sizeof(int64_t);
    *size = sizeof header + numbers + text;
    if ((*data = malloc(*size)) == NULL)
        return FRAME_SYSTEM;
    memcpy(*data, &header, sizeof header);
    if (numbers > 0)
        memcpy(*data + sizeof header, frame->numbers, numbers);
    char *next = (char *)*data + sizeof header + numbers;
    for (size_t i = 0; i < frame->string_count; i++)
        next = stpcpy(next, frame->strings[i]) + 1;
    return FRAME_OK;
}

void frame_free(struct frame *frame)
{
    free(frame->numbers);
    *frame = (struct frame){0};
}

const char *frame_describe(enum frame_status status)
{
    static const char *const texts[] = {
        [FRAME_OK] = "an unexpected frame",
        [FRAME_CLOSED] = "the line closed",
        [FRAME_TRUNCATED] = "a truncated frame",
        [FRAME_BAD_VERSION] = "another version of the protocol",
        [FRAME_TOO_LARGE] = "an oversized frame",
        [FRAME_MALFORMED] = "a malformed frame",
        [FRAME_BAD_FDS] = "the wrong number of descriptors",
    };
    return status < FRAME_SYSTEM ? texts[status] : strerror(errno);
}
