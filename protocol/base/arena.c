/* A bump allocator. It hands out the current block from front to back, and takes another from
 * td_alloc when that is used up. Blocks start small, so that a small request needs just one, and
 * grow to 64 KiB. An allocation of more than half the next block gets a block to itself, and the
 * current one stays in use. */
#include "protocol/base/arena.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define FIRST_BLOCK 896
#define LARGEST_SHARED_BLOCK ((size_t)64 << 10)

_Static_assert(TD_ARENA_ALIGNMENT >= alignof(max_align_t), "any scalar can go into an arena");

typedef struct td_arena_block {
    struct td_arena_block *next;
    alignas(TD_ARENA_ALIGNMENT) char data[];
} block;

static char *add_block(td_arena *arena, size_t bytes, td_error *error) {
    block *made = td_alloc(arena->account, sizeof *made + bytes, error);
    if (!made && arena->overdraft) {
        td_error ignored; /* The first refusal names the limit that matters. */
        made = td_alloc(arena->overdraft, sizeof *made + bytes, &ignored);
    }
    if (!made)
        return NULL;
    made->next = arena->blocks;
    arena->blocks = made;
    arena->bytes += bytes;
    ASAN_POISON_MEMORY_REGION(made->data, bytes);
    return made->data;
}

void *td_arena_reserve_in_new_block(td_arena *arena, size_t bytes, td_error *error) {
    size_t padded = (TD_MIN(bytes, SIZE_MAX / 2) + TD_ARENA_ALIGNMENT - 1) & -TD_ARENA_ALIGNMENT;
    size_t shared_bytes = TD_MIN(TD_MAX(3 * arena->bytes, FIRST_BLOCK), LARGEST_SHARED_BLOCK);
    bool gets_own_block = padded > shared_bytes / 2;
    char *memory = add_block(arena, gets_own_block ? padded : shared_bytes, error);
    if (!memory)
        return NULL;
    if (!gets_own_block) {
        arena->next = memory + padded;
        arena->room = shared_bytes - padded;
    }
    ASAN_UNPOISON_MEMORY_REGION(memory, bytes);
    return memory;
}

static size_t saturated_product(size_t count, size_t size) {
    size_t bytes = 0;
    return __builtin_mul_overflow(count, size, &bytes) ? SIZE_MAX : bytes;
}

void *td_arena_alloc(td_arena *arena, size_t count, size_t size, td_error *error) {
    size_t bytes = saturated_product(count, size);
    void *memory = td_arena_reserve(arena, bytes, error);
    return memory ? memset(memory, 0, bytes) : NULL;
}

void *td_arena_copy(td_arena *arena, const void *items, size_t count, size_t size,
                    td_error *error) {
    size_t bytes = saturated_product(count, size);
    void *memory = td_arena_reserve(arena, bytes, error);
    return memory && count ? memcpy(memory, items, bytes) : memory;
}

char *td_arena_string(td_arena *arena, const char *text, size_t length, td_error *error) {
    char *copy = td_arena_alloc(arena, length + 1, 1, error);
    return copy && length ? memcpy(copy, text, length) : copy;
}

char *td_arena_printf(td_arena *arena, td_error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = td_arena_reserve(arena, size, error);
    if (text) {
        va_start(arguments, format);
        vsnprintf(text, size, format, arguments);
        va_end(arguments);
    }
    return text;
}

void td_arena_clear(td_arena *arena) {
    /* The arena itself may lie in one of its blocks. */
    block *blocks = arena->blocks;
    *arena = (td_arena){.account = arena->account, .overdraft = arena->overdraft};
    while (blocks) {
        block *next = blocks->next;
        td_free(blocks);
        blocks = next;
    }
}
