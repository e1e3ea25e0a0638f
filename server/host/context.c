#include "server/host/context.h"

#include <assert.h>

void td_context_post(td_context *context, td_task *task, void (*run)(td_task *task)) {
    task->run = run;
    task->next = atomic_load(&context->posted);
    while (!atomic_compare_exchange_weak(&context->posted, &task->next, task))
        continue;
    uv_async_send(&context->async);
}

static td_task *reversed(td_task *tasks) {
    td_task *result = NULL;
    while (tasks) {
        td_task *task = tasks;
        tasks = task->next;
        task->next = result;
        result = task;
    }
    return result;
}

static void run_posted_tasks(uv_async_t *async) {
    td_context *context = TD_OWNER(async, td_context, async);
    td_task *tasks = reversed(atomic_exchange(&context->posted, NULL));
    while (tasks) {
        td_task *task = tasks;
        tasks = task->next; /* Running the task may free it. */
        task->run(task);
    }
}

void td_context_note_work(td_context *context) {
    td_residency_note_work(&context->residency, context->pool);
}

td_status td_context_init(td_context *context, const td_config *config, td_error *error) {
    int failure = uv_loop_init(&context->loop);
    if (failure != 0)
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "no event loop: %s", uv_strerror(failure));
    context->config = config;
    uv_async_init(&context->loop, &context->async, run_posted_tasks);
    return TD_OK;
}

td_status td_context_start(td_context *context, td_account *account, td_error *error) {
    const td_config *config = context->config;
    context->account = account;
    TD_TRY(td_residency_start(&context->residency, &context->loop, config, account, error));
    TD_TRY(td_pool_create((int)config->threads, &context->pool, error));
    td_context_note_work(context);
    return TD_OK;
}

void td_context_stop(td_context *context) {
    td_residency_stop(&context->residency);
    /* A worker may still be inside uv_async_send for a task that has already run, so the workers
     * must end before the async handle closes. */
    td_pool_destroy(context->pool);
    uv_close((uv_handle_t *)&context->async, NULL);
    uv_run(&context->loop, UV_RUN_DEFAULT);
    int still_busy = uv_loop_close(&context->loop);
    assert(!still_busy);
}
