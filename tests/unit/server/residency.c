#include "server/host/residency.h"

#include <criterion/criterion.h>

#define MEBIBYTE ((size_t)1 << 20)

/* What may be resident, but for the executable itself. */
static size_t most_resident(const td_config *config) {
    return td_residency_limit(config) + ((config->threads + 1) * TD_SCRATCH_BYTES);
}

Test(residency, as_many_threads_as_are_allowed_stay_within_the_bound) {
    for (size_t memory = MEBIBYTE; memory < 10000 * MEBIBYTE; memory *= 3) {
        td_config config = {.memory = memory,
                            .threads = td_residency_most_threads(memory),
                            .host_memory = SIZE_MAX};
        cr_assert_geq(config.threads, 11);
        cr_assert_lt(most_resident(&config), memory + (memory / 4) + 80000000);
        cr_assert_gt(td_residency_limit(&config), memory);
    }
}

Test(residency, the_default_memory_keeps_a_server_within_its_container) {
    for (size_t host = 512 * MEBIBYTE; host < 100000 * MEBIBYTE; host *= 2) {
        td_config config = {.memory = host / 5 * 4, .threads = 4, .host_memory = host};
        cr_assert_lt(most_resident(&config), host - (20 * MEBIBYTE));
    }
}
