#include "server/host/residency.h"

#include "protocol/base/account.h"

#include <malloc.h>

#define MEBIBYTE ((size_t)1 << 20)

#define LARGEST_MEMORY (SIZE_MAX / 2) /* so that no sum below overflows */

/* The 100 MB have two parts. */
#define PROGRAM_BYTES (23 * MEBIBYTE) /* the model, its libraries and its threads' stacks */
#define COUNTED_BYTES (72 * MEBIBYTE) /* pages that the allocator counts, and threads' scratch */

#define NEWCOMERS_BYTES (16 * MEBIBYTE)
#define ANSWERS_BYTES (16 * MEBIBYTE)

/* However many threads there are, work may have so much past --memory. */
#define LEAST_SLACK (16 * MEBIBYTE)

#define MALLOC_MAPS_FROM (128 << 10)
#define TRIM_INTERVAL_MS 1000

/* The libraries still use malloc. By default each thread's arena would keep up to 64 MB that was
 * freed, and any number of small chunks, out of the reach of malloc_trim. */
static void keep_malloc_from_hoarding(void) {
    mallopt(M_MMAP_THRESHOLD, MALLOC_MAPS_FROM);
    mallopt(M_MXFAST, 0);
}

/* What work must leave of the limit. It gets a fifth more than --memory, of the promised quarter.
 */
static size_t margin_of_work(size_t memory) {
    return (memory / 20) + NEWCOMERS_BYTES + ANSWERS_BYTES;
}

static size_t promised_bytes(size_t memory) {
    return memory + (memory / 4) + COUNTED_BYTES;
}

/* With a lower limit, work could not use its --memory. */
static size_t least_limit(size_t memory) {
    return memory + LEAST_SLACK + margin_of_work(memory);
}

size_t td_residency_most_threads(size_t memory) {
    memory = TD_MIN(memory, LARGEST_MEMORY);
    size_t scratches = (promised_bytes(memory) - least_limit(memory)) / TD_SCRATCH_BYTES;
    return scratches - 1; /* One is the loop's. */
}

size_t td_residency_limit(const td_config *config) {
    size_t memory = TD_MIN(config->memory, LARGEST_MEMORY);
    size_t most = promised_bytes(memory);
    /* Holes and pages kept for reuse must not get the process killed. A --memory above the host's
     * says that there is swap. */
    if (memory < config->host_memory)
        most = TD_MIN(most, config->host_memory - TD_MIN(config->host_memory, PROGRAM_BYTES));
    size_t scratch = (config->threads + 1) * TD_SCRATCH_BYTES;
    return TD_MAX(most, least_limit(memory) + scratch) - scratch;
}

td_status td_residency_start(td_residency *residency, uv_loop_t *loop, const td_config *config,
                             td_account *work, td_error *error) {
    uv_timer_init(loop, &residency->timer);
    residency->timer.data = residency;
    residency->newcomers = td_account_create("--memory", TD_UNLIMITED, NULL);
    if (!work || !residency->newcomers)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "the system has no memory");
    td_footprint_limit_process(td_residency_limit(config));
    td_account_set_margin(work, margin_of_work(TD_MIN(config->memory, LARGEST_MEMORY)));
    td_account_set_margin(residency->newcomers, ANSWERS_BYTES);
    residency->strangers_bytes = (config->memory / 10) + LEAST_SLACK;
    keep_malloc_from_hoarding();
    return TD_OK;
}

static td_residency *owner_of(td_job *job) {
    return (td_residency *)((char *)job - offsetof(td_residency, trimming));
}

static td_status trim(td_job *job) {
    owner_of(job)->some_remain = td_memory_trim();
    malloc_trim(0); /* for what the libraries have freed */
    return TD_OK;
}

static void on_trimmed(td_job *job, td_status status) {
    (void)status; /* If it could not start, the next will. */
    owner_of(job)->is_trimming = false;
}

static void on_tick(uv_timer_t *timer) {
    td_residency *residency = timer->data;
    if (residency->is_trimming)
        return;
    if (!residency->worked_since_trim && !residency->some_remain) {
        uv_timer_stop(timer);
        return;
    }
    residency->worked_since_trim = false;
    residency->is_trimming = true;
    td_job_init(&residency->trimming, residency->pool, NULL);
    td_job_submit(&residency->trimming, trim, on_trimmed);
}

void td_residency_note_work(td_residency *residency, td_pool *pool) {
    residency->worked_since_trim = true;
    residency->pool = pool;
    if (!uv_is_active((uv_handle_t *)&residency->timer))
        uv_timer_start(&residency->timer, on_tick, TRIM_INTERVAL_MS, TRIM_INTERVAL_MS);
}

void td_residency_stop(td_residency *residency) {
    while (residency->is_trimming)
        uv_sleep(1);
    uv_close((uv_handle_t *)&residency->timer, NULL);
    td_account_release(residency->newcomers);
}
