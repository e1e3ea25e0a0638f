#include "compute/autograd/backward_rule.h"

#include "compute/exec/expression.h"

#include <string.h>

TD_DECLARE_TABLE(td_backward_tables);

const td_backward_rule *td_backward_rule_of(const td_op *op) {
    if (!op->run)
        return NULL;
    for (const td_table *table = td_backward_tables_begin; table < td_backward_tables_end;
         table++) {
        const td_backward_rule *rules = table->rows;
        for (size_t i = 0; i < table->count; i++)
            if (strcmp(rules[i].op, op->name) == 0)
                return &rules[i];
    }
    return NULL;
}

typedef struct {
    td_tensor *tensor;
    td_dtype dtype;
    td_shape shape;
} conversion;

/* The View is emitted even for the same shape, since it makes a row-sparse value dense. */
static td_value *emit_conversion(td_builder *builder, const void *context) {
    const conversion *wanted = context;
    const td_attr *attrs = TD_ATTRS(TD_INTS("shape", wanted->shape.sizes, wanted->shape.rank));
    td_value *cast = td_cast(builder, td_constant(builder, wanted->tensor), wanted->dtype);
    return TD_OP_WITH(builder, "View", attrs, cast);
}

td_status td_dense_on_host(td_job *job, td_tensor *tensor, td_dtype dtype, td_shape shape,
                           td_tensor **dense) {
    if (tensor->kind == TD_DENSE && tensor->dtype == dtype &&
        td_shape_equal(&tensor->shape, &shape))
        return td_tensor_to_host(job, tensor, dense);
    td_tensor *converted = NULL;
    TD_TRY(td_expression_run(job, emit_conversion, &(conversion){tensor, dtype, shape}, false,
                             &converted));
    td_status status = td_tensor_to_host(job, converted, dense);
    td_tensor_release(converted);
    return status;
}
