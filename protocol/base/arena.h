/* Many small allocations with one lifetime. One thread at a time. */
#pragma once

#include "protocol/base/memory.h"

#include <sanitizer/asan_interface.h>

#define TD_ARENA_ALIGNMENT ((size_t)16)

/* `td_arena arena = {.account = account};` is an empty arena. It borrows its accounts. */
typedef struct {
    td_account *account;
    struct td_arena_block *blocks;
    char *next;
    size_t room;           /* a multiple of TD_ARENA_ALIGNMENT */
    size_t bytes;          /* of all blocks */
    td_account *overdraft; /* pays for the blocks that `account` refuses; NULL for none */
} td_arena;

/* Zeroed memory for `count` items, aligned for any scalar. NULL means TD_RESOURCE_EXHAUSTED, with
 * the message set; a count of 0 is no failure. */
TD_MUST_USE void *td_arena_alloc(td_arena *arena, size_t count, size_t size, td_error *error);

/* For td_arena_reserve, when the current block is too small. */
TD_MUST_USE void *td_arena_reserve_in_new_block(td_arena *arena, size_t bytes, td_error *error);

/* Like td_arena_alloc, but the memory is not zeroed. */
TD_MUST_USE static inline void *td_arena_reserve(td_arena *arena, size_t bytes, td_error *error) {
    bytes = TD_MAX(bytes, 1);
    if (bytes > arena->room)
        return td_arena_reserve_in_new_block(arena, bytes, error);
    char *memory = arena->next;
    size_t padded = (bytes + TD_ARENA_ALIGNMENT - 1) & -TD_ARENA_ALIGNMENT;
    arena->next += padded;
    arena->room -= padded;
    ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
    return memory;
}

TD_MUST_USE void *td_arena_copy(td_arena *arena, const void *items, size_t count, size_t size,
                                td_error *error);

/* A NUL-terminated copy of `length` bytes. */
TD_MUST_USE char *td_arena_string(td_arena *arena, const char *text, size_t length,
                                  td_error *error);

TD_MUST_USE char *td_arena_printf(td_arena *arena, td_error *error, const char *format, ...)
    TD_PRINTF(3, 4);

/* Frees everything. The arena is empty, and usable, afterwards. */
void td_arena_clear(td_arena *arena);
