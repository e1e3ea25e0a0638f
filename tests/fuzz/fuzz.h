/* What the fuzz targets share. */
#pragma once

#include "protocol/base/arena.h"
#include "protocol/literal.h"

#include <assert.h>

#define TD_FUZZ_MEMORY ((size_t)64 << 20)

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

static inline td_arena td_fuzz_begin(void) {
    return (td_arena){.account = td_account_create("the fuzzer's quota", TD_FUZZ_MEMORY, NULL)};
}

/* Whatever was charged must have been freed. */
static inline void td_fuzz_end(td_arena *arena) {
    td_arena_clear(arena);
    assert(td_account_used(arena->account) == 0);
    td_account_release(arena->account);
}

/* What a reader accepts must be a valid value, with all its bytes in bounds. */
static inline void td_fuzz_check_literal(const td_literal *literal) {
    td_error error;
    td_status status = td_literal_check(literal, &error);
    assert(status == TD_OK);
    for (size_t i = 0; i < literal->bytes; i++)
        (void)((const volatile char *)literal->data)[i];
}
