#include "compute/train/master_weights.h"

#include "compute/exec/expression.h"

#include <string.h>

bool td_is_master_name(const char *name) {
    const char *slot = strrchr(name, '@');
    return slot && strcmp(slot + 1, TD_MASTER_SLOT) == 0;
}

typedef struct {
    td_tensor *weights, *saved;
} master_sources;

static td_value *emit_master(td_builder *builder, const void *context) {
    const master_sources *sources = context;
    td_value *weights = td_constant(builder, sources->weights);
    td_value *widened = td_cast(builder, weights, TD_FLOAT32);
    if (!sources->saved)
        return widened;
    td_value *saved = td_constant(builder, sources->saved);
    td_value *agrees = TD_OP(builder, "Equal", td_cast(builder, saved, weights->dtype), weights);
    return TD_OP(builder, "Where", agrees, saved, widened);
}

td_status td_master_copy(td_job *job, td_tensor *weights, td_tensor *saved, td_tensor **master) {
    return td_expression_run(job, emit_master, &(master_sources){weights, saved}, true, master);
}
