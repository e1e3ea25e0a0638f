/* The log: a JSON object per line, on standard error. Any thread. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum { TD_DEBUG, TD_INFO, TD_WARNING, TD_ERROR } td_log_level;

/* False if no level has that name, in any case. */
bool td_log_level_find(const char *name, td_log_level *level);

/* Call it before any other thread starts. */
void td_log_set_level(td_log_level level);
bool td_log_shows(td_log_level level);

/* `words` is the event, and then pairs of a key and a value. Values may be any client's text. */
void td_log(td_log_level level, const char *const *words, size_t count);

/* `TD_LOG(TD_INFO, "published", "model", name)`; the words are evaluated only if they show. */
#define TD_LOG(level, ...)                                                                         \
    do {                                                                                           \
        if (td_log_shows(level)) {                                                                 \
            const char *const words_[] = {__VA_ARGS__};                                            \
            td_log(level, words_, sizeof words_ / sizeof *words_);                                 \
        }                                                                                          \
    } while (0)
