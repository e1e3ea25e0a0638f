#include "tests/unit/engine/support.h"

#include <stdio.h>
#include <stdlib.h>

td_job job;
td_scope *scope;

void open_job(void) {
    td_pool *pool = NULL;
    cr_assert_eq(td_pool_create(2, &pool, &job.error), TD_OK);
    td_job_init(&job, pool, td_account_create("the test's quota", TD_UNLIMITED, NULL));
    ASSERT_OK(td_scope_create(job.account, &scope, &job.error));
    td_kernel_check_inputs(true);
}

void close_job(void) {
    td_scope_destroy(scope);
    size_t leaked = td_account_used(job.account);
    td_account_release(job.account);
    td_pool_destroy(job.pool);
    if (leaked > 0) { /* Criterion does not count a failed assertion in a fixture's teardown. */
        fprintf(stderr, "%zu bytes were never freed\n", leaked);
        abort();
    }
}

td_tensor *put_zeros(const char *name, td_dtype dtype, td_shape shape) {
    td_tensor *tensor = NULL;
    ASSERT_OK(td_tensor_create(&job, dtype, &shape, &tensor));
    memset(tensor->data, 0, td_tensor_bytes(tensor));
    ASSERT_OK(td_scope_put(scope, name, tensor, &job.error));
    td_tensor_release(tensor);
    return td_scope_find(scope, name)->value;
}
