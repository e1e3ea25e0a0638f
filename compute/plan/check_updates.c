#include "compute/plan/check_updates.h"

#include "compute/graph/builder/driver.h"
#include "compute/ops/common/elementwise.h"

/* A variable's elements as an update finds them and as it leaves them. */
typedef struct {
    const char *variable;
    td_value *before, *after;
} change;

static void emit_check(td_builder *builder, const change *changes, size_t count) {
    td_value **inputs = td_build_alloc(builder, 2 * count, sizeof(td_value *));
    const char **names = td_build_alloc(builder, count, sizeof *names);
    for (size_t i = 0; i < count; i++) {
        names[i] = changes[i].variable;
        inputs[i] = changes[i].after;
        inputs[count + i] = changes[i].before;
    }
    const td_attr *attrs =
        TD_ATTRS({.name = "names", .type = TD_ATTR_STRINGS, .strings = {names, count}});
    td_emit_many(builder, "CheckFinite", attrs, inputs, 2 * count, NULL, 0);
}

/* AddRows writes its table in the commit, too late for a check. So the rows that it will write are
 * computed beforehand. An id may repeat, and summing such rows takes a sort. Halves overflow so
 * easily that they need the exact sums. For wider dtypes a bound is enough: each row, times the
 * number of rows. */
static change added_rows(td_builder *builder, const char *variable, const td_node *addition) {
    td_value *table = addition->inputs[0];
    td_value *parts[2] = {addition->inputs[1], addition->inputs[2]};
    if (td_dtype_in(table->dtype, TD_HALVES))
        td_emit_many(builder, "MergeRows", NULL,
                     TD_VALUES(parts[0], td_widen_half(builder, parts[1])), parts, 2);
    else
        parts[1] = td_times(builder, parts[1], (double)parts[0]->shape.sizes[0]);
    td_value *before = TD_OP(builder, "Gather", table, parts[0]);
    td_value *after = TD_OP(builder, "Add", td_widen_half(builder, before), parts[1]);
    return (change){variable, before, td_cast(builder, after, table->dtype)};
}

/* A training step checks its optimizer's outputs, and its pending sums as gradients. */
static bool is_checked_by_step(const td_value *value) {
    for (size_t i = 0; i < value->use_count; i++)
        if (td_node_is(value->uses[i].node, "GradientNorm"))
            return true;
    return td_produced_by(value, "OptimizerUpdate") || td_produced_by(value, "OptimizerUpdateRows");
}

static bool needs_check(const td_update *update) {
    return update->value != update->target && update->target->sized &&
           td_dtype_in(update->target->dtype, TD_FLOATS) && !is_checked_by_step(update->value);
}

/* A row-sparse value is not made dense for the check. */
static td_value *stored_elements(td_value *value) {
    const td_node *sparse = td_produced_by(value, "FromRows");
    return sparse ? sparse->inputs[1] : value;
}

static change change_of(td_builder *builder, const td_update *update) {
    const td_node *addition = td_produced_by(update->value, "AddRows");
    if (addition && td_node_is_static(addition) && addition->inputs[0] == update->target)
        return added_rows(builder, update->variable, addition);
    return (change){update->variable, stored_elements(update->target),
                    stored_elements(update->value)};
}

void td_check_updates_are_finite(td_builder *builder) {
    const td_graph *graph = &builder->graph;
    if (graph->update_count == 0)
        return;
    change *changes = td_build_alloc(builder, graph->update_count, sizeof *changes);
    size_t count = 0;
    td_builder_emit_for(builder, NULL, NULL);
    for (size_t i = 0; i < graph->update_count; i++)
        if (needs_check(&graph->updates[i]))
            changes[count++] = change_of(builder, &graph->updates[i]);
    if (count == 0)
        return;
    emit_check(builder, changes, count);
    td_builder_tidy(builder);
}
