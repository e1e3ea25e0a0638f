/* What the engine's tests share: a job, and short ways to write tensors and nodes. */
#pragma once

#include "compute/core/kernel.h"
#include "compute/exec/operation.h"

#include <criterion/criterion.h>
#include <string.h>

extern td_job job;
extern td_scope *scope;

/* `close_job` fails the test if anything is still charged to the job's account. */
void open_job(void);
void close_job(void);

/* Puts a tensor of zeros into `scope`, and returns it, borrowed. */
td_tensor *put_zeros(const char *name, td_dtype dtype, td_shape shape);

#define NAMES(...)                                                                                 \
    ((td_operand_names){(const char *[]){__VA_ARGS__}, NULL,                                       \
                        TD_COUNT_OF(((const char *[]){__VA_ARGS__}))})

#define ASSERT_OK(expression) cr_assert_eq((expression), TD_OK, "%s", job.error.message)

#define ASSERT_FAILS(expression, status, words)                                                    \
    do {                                                                                           \
        cr_assert_eq((expression), (status), "%s", job.error.message);                             \
        cr_assert_not_null(strstr(job.error.message, (words)), "%s", job.error.message);           \
    } while (0)
