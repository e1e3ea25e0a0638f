/* Questions about strings that the C library does not answer. */
#pragma once

#include <stdbool.h>
#include <string.h>

static inline bool td_starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}
