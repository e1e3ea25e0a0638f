#include "compute/exec/expression.h"

#include "compute/exec/eager.h"
#include "compute/graph/builder/driver.h"

typedef struct {
    td_expression *expression;
    const void *context;
    td_value *result;
} evaluation;

static void emit_expression(td_builder *builder, void *context) {
    evaluation *work = context;
    work->result = work->expression(builder, work->context);
}

td_status td_expression_run(td_job *job, td_expression *expression, const void *context,
                            bool optimize, td_tensor **result) {
    td_builder builder;
    td_builder_init(&builder, job);
    evaluation work = {.expression = expression, .context = context};
    td_status status = td_build(&builder, emit_expression, &work);
    if (status == TD_OK)
        status = td_evaluate(&builder, &work.result, 1, optimize, result);
    td_builder_clear(&builder);
    return status;
}
