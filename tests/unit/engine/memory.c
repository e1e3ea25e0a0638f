/* The allocator's blocks, and the limit on the pages that hold them. */
#include "compute/runtime/job.h"
#include "protocol/base/account.h"

#include <criterion/criterion.h>
#include <sanitizer/asan_interface.h>
#include <semaphore.h>
#include <string.h>

#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define UNDER_ASAN true
#else
#define UNDER_ASAN false
#endif

static td_account *tenant;
static td_error error;

static void create_tenant(void) {
    tenant = td_account_create("the quota", 64 << 20, NULL);
    cr_assert(tenant && td_account_make_tenant(tenant));
}

static void release_tenant(void) {
    td_account_release(tenant);
}

TestSuite(memory, .init = create_tenant, .fini = release_tenant);

static bool is_all(const unsigned char *bytes, size_t count, unsigned char value) {
    return count == 0 || (bytes[0] == value && memcmp(bytes, bytes + 1, count - 1) == 0);
}

Test(memory, blocks_of_all_sizes_keep_their_bytes_while_their_neighbours_are_purged) {
    enum { COUNT = 600 };
    unsigned char *blocks[COUNT] = {0};
    size_t sizes[COUNT] = {0};
    uint64_t state = 1;
    for (size_t step = 1; step <= 20000; step++) {
        state = (state * 6364136223846793005U) + 1442695040888963407U;
        size_t i = (state >> 50) % COUNT;
        cr_assert(is_all(blocks[i], sizes[i], (unsigned char)i));
        td_free(blocks[i]);
        sizes[i] = (state >> 10) % ((size_t)1 << ((state >> 40) % 20));
        blocks[i] = td_alloc(tenant, sizes[i], &error);
        cr_assert(blocks[i] && (uintptr_t)blocks[i] % TD_ALIGNMENT == 0, "%s", error.message);
        memset(blocks[i], (unsigned char)i, sizes[i]);
        if (step % 100 == 0)
            td_memory_trim();
    }
    for (size_t i = 0; i < COUNT; i++)
        td_free(blocks[i]);
    td_memory_trim();
    cr_assert_not(td_memory_trim());
    cr_assert(td_account_used(tenant) == 0 && tenant->heap->footprint.bytes == 0);
}

Test(memory, a_block_is_refused_when_only_its_slabs_first_page_would_fit, .timeout = 60,
     .disabled = UNDER_ASAN) {
    size_t page = td_page_size();
    tenant->heap->footprint.limit = page;
    cr_assert_null(td_alloc(tenant, page - 200, &error));
    cr_assert_not_null(strstr(error.message, "resident memory that the quota allows"));
    cr_assert(td_account_used(tenant) == 0 && tenant->heap->footprint.bytes == 0);
}

Test(memory, warm_pages_that_await_bytes_give_way_to_others, .disabled = UNDER_ASAN) {
    enum { SIZE = 16 << 20, ARRIVED = 100000 };
    td_footprint_limit_process(SIZE + (SIZE / 2));
    td_free(td_alloc_zeroed(tenant, 1, SIZE, &error));
    size_t room = 0;
    unsigned char *awaited = td_grow(tenant, NULL, ARRIVED, SIZE, &room, &error);
    cr_assert(awaited && room >= ARRIVED && room <= (size_t)2 * ARRIVED);
    memset(awaited, 7, room);

    void *other = td_alloc_zeroed(NULL, 1, SIZE, &error);
    cr_assert_not_null(other, "%s", error.message);
    size_t filled = room;
    cr_assert_null(td_grow(tenant, awaited, SIZE, SIZE, &room, &error));
    td_free(other);
    cr_assert_eq(td_grow(tenant, awaited, SIZE, SIZE, &room, &error), awaited);
    cr_assert(room == SIZE && is_all(awaited, filled, 7));
    td_free(awaited);
}

static sem_t jobs_done;

static td_status park_until_stopped(td_job *job) {
    for (;;) {
        td_job_park(job);
        TD_TRY(td_job_poll(job));
    }
}

static void note_done(td_job *job, td_status status) {
    (void)job, (void)status;
    sem_post(&jobs_done);
}

Test(memory, of_many_parked_jobs_those_whose_stacks_do_not_fit_are_stopped, .timeout = 60) {
    enum { COUNT = 200 };
    static td_job jobs[COUNT];
    td_pool *pool = NULL;
    cr_assert_eq(td_pool_create(1, &pool, &error), TD_OK);
    sem_init(&jobs_done, 0, 0);
    tenant->heap->footprint.limit = 64 * td_page_size();
    for (size_t i = 0; i < COUNT; i++) {
        td_job_init(&jobs[i], pool, tenant);
        td_job_submit(&jobs[i], park_until_stopped, note_done);
    }
    sem_wait(&jobs_done);
    for (size_t i = 0; i < COUNT; i++)
        td_job_stop(&jobs[i], TD_CANCELLED);
    for (size_t i = 1; i < COUNT; i++)
        sem_wait(&jobs_done);
    td_pool_destroy(pool);
    /* Which jobs fit depends on timing: one that yields before it first parks loses its place. */
    size_t refused = 0, kept = 0;
    for (size_t i = 0; i < COUNT; i++) {
        refused += jobs[i].status == TD_RESOURCE_EXHAUSTED;
        kept += jobs[i].status == TD_CANCELLED;
    }
    cr_assert(refused > 0 && kept > 0 && refused + kept == COUNT, "%zu refused, %zu kept", refused,
              kept);
    cr_assert_eq(tenant->heap->footprint.bytes, 0);
}

#if UNDER_ASAN
Test(memory, address_sanitizer_guards_the_end_of_each_block) {
    for (size_t size = 1; size < (size_t)4 << 20; size = (size * 3) + 1) {
        char *block = td_alloc(tenant, size, &error);
        cr_assert(!__asan_region_is_poisoned(block, size));
        cr_assert(__asan_address_is_poisoned(block + size));
        td_free(block);
        cr_assert(__asan_address_is_poisoned(block));
    }
}
#endif
