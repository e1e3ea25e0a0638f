/* The versions that a published name has, as plain data, and what each change does to them.
 * Any thread. */
#pragma once

#include "protocol/base/arena.h"
#include "protocol/base/file.h"
#include "protocol/literal.h"

typedef struct {
    td_ints numbers; /* ascending */
    int64_t last;    /* the highest number ever given out, which may have been withdrawn since */
    uint64_t as_of;  /* by td_now: the list shows every change that was complete before then */
} td_version_list;

/* Adds the next number, and leaves out all but the newest `keep`. The new list is in the arena. */
TD_MUST_USE td_status td_version_list_append(td_version_list *list, size_t keep, td_arena *arena,
                                             td_error *error);

/* Leaves out one version, or all of them if `number` is 0. If there is nothing to leave out, it is
 * TD_NOT_FOUND, in a message about `name`. */
TD_MUST_USE td_status td_version_list_remove(td_version_list *list, const char *name,
                                             int64_t number, td_arena *arena, td_error *error);

/* A version's number from the digits that `text` begins with; 0 if there is none. */
int64_t td_parse_version(const char *text, const char **rest);

typedef struct {
    char name[TD_MAX_FILE_NAME + 1];
    int64_t number; /* 0 for the newest */
} td_version_reference;

/* Reads `name` or `name@N`. False if the text is neither. */
bool td_parse_version_reference(const char *text, td_version_reference *parsed);
