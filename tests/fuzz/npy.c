/* Reads the input as an npy file. */
#include "protocol/npy/npy.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    td_arena arena = td_fuzz_begin();
    td_error error;
    td_literal literal;
    if (td_npy_decode(bytes, size, &arena, &literal, &error) == TD_OK)
        td_fuzz_check_literal(&literal);
    td_fuzz_end(&arena);
    return 0;
}
