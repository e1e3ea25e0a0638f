/* Reads the input as a safetensors file. */
#include "protocol/safetensors/safetensors.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    td_arena arena = td_fuzz_begin();
    td_error error;
    td_safetensors contents;
    if (td_safetensors_parse(bytes, size, &arena, &contents, &error) == TD_OK) {
        for (size_t i = 0; i < contents.tensor_count; i++)
            td_fuzz_check_literal(&contents.tensors[i].value);
        td_status status = td_safetensors_unseal(&contents, &arena, &error);
        assert(status != TD_INTERNAL);
    }
    td_fuzz_end(&arena);
    return 0;
}
