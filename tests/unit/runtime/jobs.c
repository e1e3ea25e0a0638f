#include "compute/runtime/job.h"

#include <criterion/criterion.h>
#include <pthread.h>
#include <semaphore.h>

#define TILES 5000

typedef struct {
    td_job job;
    sem_t finished;
    td_status status;
    uint8_t visits[TILES];
    atomic_bool started, flag;
} task;

static td_pool *pool;

static void open_pool(int threads) {
    td_error error;
    cr_assert_eq(td_pool_create(threads, &pool, &error), TD_OK);
}

static void close_pool(void) {
    td_pool_destroy(pool);
}

TestSuite(jobs, .fini = close_pool, .timeout = 60);

static void done(td_job *job, td_status status) {
    ((task *)job)->status = status;
    sem_post(&((task *)job)->finished);
}

static void start(task *t, td_status (*work)(td_job *job)) {
    td_job_init(&t->job, pool, NULL);
    sem_init(&t->finished, 0, 0);
    td_job_submit(&t->job, work, done);
}

static td_status finish(task *t) {
    sem_wait(&t->finished);
    return t->status;
}

static void visit(void *context, int64_t tile, void *scratch) {
    for (volatile int *count = scratch, i = *count = 0; i < 300; i++)
        ++*count;
    ((task *)context)->visits[tile]++;
}

static td_status visit_all_ten_times(td_job *job) {
    for (int round = 0; round < 10; round++)
        TD_TRY(td_parallel(job, TILES, visit, job));
    return TD_OK;
}

static void note_start(void *context, int64_t tile, void *scratch) {
    (void)tile;
    (void)scratch;
    ((task *)context)->started = true;
}

static td_status run_for_ever(td_job *job) {
    return td_parallel(job, INT64_MAX, note_start, job);
}

static td_status await_flag(td_job *job) {
    td_job_await(job, &((task *)job)->flag);
    return TD_OK;
}

Test(jobs, every_tile_runs_once_while_jobs_compete) {
    static task tasks[6];
    open_pool(3);
    for (size_t i = 0; i < TD_COUNT_OF(tasks); i++)
        start(&tasks[i], visit_all_ten_times);
    for (size_t i = 0; i < TD_COUNT_OF(tasks); i++) {
        cr_assert_eq(finish(&tasks[i]), TD_OK);
        size_t wrong = 0;
        for (size_t tile = 0; tile < TILES; tile++)
            wrong += tasks[i].visits[tile] != 10;
        cr_assert_eq(wrong, 0);
    }
}

static void light_job_passes_endless_one(int threads) {
    static task endless, light;
    open_pool(threads);
    start(&endless, run_for_ever);
    start(&light, visit_all_ten_times);
    cr_assert_eq(finish(&light), TD_OK);
    cr_assert(endless.started);
    td_job_stop(&endless.job, TD_DEADLINE_EXCEEDED);
    td_job_stop(&endless.job, TD_CANCELLED);
    cr_assert_eq(finish(&endless), TD_DEADLINE_EXCEEDED);
}

Test(jobs, an_endless_step_yields_and_can_be_stopped_on_one_thread) {
    light_job_passes_endless_one(1);
}

Test(jobs, an_endless_step_yields_and_can_be_stopped_on_two_threads) {
    light_job_passes_endless_one(2);
}

Test(jobs, a_parked_job_holds_no_thread) {
    static task parked, other;
    open_pool(1);
    start(&parked, await_flag);
    start(&other, visit_all_ten_times);
    cr_assert_eq(finish(&other), TD_OK);
    cr_assert_neq(sem_trywait(&parked.finished), 0);
    td_job_signal(&parked.job, &parked.flag);
    cr_assert_eq(finish(&parked), TD_OK);
}

static pthread_t (*volatile current_thread)(void) = pthread_self; /* which is not to be cached */
static pthread_t threads_seen[2];

static bool begin_here(task *t, td_status (*work)(td_job *job), uint64_t until) {
    td_job_init(&t->job, pool, NULL);
    sem_init(&t->finished, 0, 0);
    return td_job_begin_here(&t->job, work, done, until, &t->status);
}

static td_status note_threads_around_move(td_job *job) {
    threads_seen[0] = current_thread();
    td_job_move_to_worker(job);
    threads_seen[1] = current_thread();
    return TD_OK;
}

Test(jobs, a_job_that_begins_here_finishes_here_if_it_has_the_time) {
    static task t;
    open_pool(3);
    cr_assert(begin_here(&t, visit_all_ten_times, UINT64_MAX));
    cr_assert(t.status == TD_OK && sem_trywait(&t.finished) != 0);
    for (size_t tile = 0; tile < TILES; tile++)
        cr_assert_eq(t.visits[tile], 10);
}

Test(jobs, a_job_that_begins_here_goes_on_in_the_pool_when_its_time_is_up) {
    static task t;
    open_pool(2);
    cr_assert_not(begin_here(&t, run_for_ever, td_now() + 1000000));
    td_job_stop(&t.job, TD_CANCELLED);
    cr_assert_eq(finish(&t), TD_CANCELLED);
}

Test(jobs, a_job_that_begins_here_can_move_to_a_worker) {
    static task t;
    open_pool(1);
    cr_assert_not(begin_here(&t, note_threads_around_move, UINT64_MAX));
    cr_assert_eq(finish(&t), TD_OK);
    cr_assert(pthread_equal(threads_seen[0], pthread_self()));
    cr_assert_not(pthread_equal(threads_seen[1], pthread_self()));
}
