/* What a process passes on through exec, besides descriptors, as an array of numbers. */
#pragma once

#include <stdint.h>

#define ATTRIBUTE_LIMIT_COUNT 16
#define ATTRIBUTE_LAST_SIGNAL 64

enum {
    ATTRIBUTE_UMASK,
    ATTRIBUTE_NICE,
    ATTRIBUTE_IGNORED, /* bit N-1 stands for signal N */
    ATTRIBUTE_BLOCKED,
    ATTRIBUTE_LIMITS, /* soft, then hard, by resource number; -1 for none */
    ATTRIBUTE_COUNT = ATTRIBUTE_LIMITS + 2 * ATTRIBUTE_LIMIT_COUNT
};

void attributes_capture(int64_t *row);
/* Apply the attributes, but never raise a hard limit or the priority. -1 and errno on failure. */
int attributes_apply(const int64_t *row);
