/* Many small allocations with one lifetime. One thread at a time. */
#pragma once

#include "protocol/memory.h"

/* `td_arena arena = {.account = account};` is an empty arena. It borrows the account. */
typedef struct {
    td_account *account;
    struct td_arena_block *blocks;
    char *next;
    size_t room;
    size_t bytes; /* of all blocks */
} td_arena;

/* Zeroed memory for `count` items, aligned for any scalar. NULL means TD_RESOURCE_EXHAUSTED, with
 * the message set; a count of 0 is no failure. */
TD_MUST_USE void *td_arena_alloc(td_arena *arena, size_t count, size_t size, td_error *error);

TD_MUST_USE void *td_arena_copy(td_arena *arena, const void *items, size_t count, size_t size,
                                td_error *error);

/* A NUL-terminated copy of `length` bytes. */
TD_MUST_USE char *td_arena_string(td_arena *arena, const char *text, size_t length,
                                  td_error *error);

TD_MUST_USE char *td_arena_printf(td_arena *arena, td_error *error, const char *format, ...)
    TD_PRINTF(3, 4);

/* Frees everything. The arena is empty, and usable, afterwards. */
void td_arena_clear(td_arena *arena);
