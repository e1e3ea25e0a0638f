#include "compute/quantize/computed.h"

#include "compute/exec/eager.h"
#include "compute/graph/builder/driver.h"
#include "compute/quantize/skip.h"

typedef struct td_value_facts {
    bool is_constant;
    bool is_replaced;
    /* How many elements the stored weights have that it depends on, each counted for each path. */
    int64_t weight_elements;
} value_facts;

static value_facts *facts_of(const td_computed_weights *found, const td_value *value) {
    return &found->facts[value->id];
}

/* ---- Finding ---- */

/* A large tensor of another dtype is likely a weight that is already quantized. */
static void note_stored(const td_computed_weights *found, td_strings skip, const td_value *value,
                        const td_tensor *tensor) {
    bool is_weight = td_may_be_weight(tensor);
    bool is_small = tensor->kind == TD_DENSE && td_tensor_count(tensor) < TD_FEWEST_WEIGHT_ELEMENTS;
    *facts_of(found, value) = (value_facts){
        .is_constant = (is_small || (tensor->kind == TD_DENSE && tensor->dtype == TD_FLOAT32)) &&
                       !td_skips_name(found->draft->job, skip, value->name),
        .weight_elements = is_weight ? td_tensor_count(tensor) : 0};
}

static void note_computed(const td_computed_weights *found, const td_node *node) {
    value_facts facts = {.is_constant = !td_node_has_effects(node) && !td_node_draws_random(node) &&
                                        !(node->op->flags & TD_OP_LATE) &&
                                        node->capture_count == 0};
    for (size_t i = 0; i < node->input_count; i++) {
        if (!node->inputs[i])
            continue;
        const value_facts *input = facts_of(found, node->inputs[i]);
        facts.is_constant &= input->is_constant;
        facts.weight_elements =
            TD_MIN(facts.weight_elements + input->weight_elements, TD_MAX_ELEMENTS);
    }
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            *facts_of(found, node->outputs[i]) = facts;
}

td_status td_find_computed_weights(td_draft *draft, td_draft_graph *graph, td_strings skip,
                                   td_computed_weights *found) {
    const td_loaded_graph *loaded = graph->loaded;
    *found = (td_computed_weights){draft, graph,
                                   td_arena_alloc(&draft->root.arena, loaded->ir.value_count,
                                                  sizeof(value_facts), &draft->job->error)};
    if (!found->facts)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < loaded->variable_count; i++)
        note_stored(found, skip, loaded->variables[i], draft->variables[i].value);
    for (size_t i = 0; i < loaded->ir.update_count; i++)
        facts_of(found, loaded->ir.updates[i].target)->is_constant = false;
    for (size_t i = 0; i < loaded->ir.node_count; i++) {
        const td_node *node = loaded->ir.nodes[i];
        if (td_constant_of(node))
            note_stored(found, skip, node->outputs[0], td_constant_of(node));
        else
            note_computed(found, node);
    }
    return TD_OK;
}

static bool computes_constant(const td_computed_weights *found, const td_node *node) {
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i])
            return facts_of(found, node->outputs[i])->is_constant;
    return false;
}

bool td_feeds_constant(const td_computed_weights *found, const td_weight_uses *uses) {
    for (size_t i = 0; i < uses->reader_count; i++) {
        const td_reader *reader = &uses->readers[i];
        if (reader->reading != TD_READS_SIZES && reader->reading != TD_READS_ROWS &&
            reader->graph == found->graph && computes_constant(found, reader->node))
            return true;
    }
    return false;
}

/* Whether it is the last step of a computation, but for nodes that only pass it on. */
static bool is_candidate(const td_computed_weights *found, const td_value *value) {
    const value_facts *facts = facts_of(found, value);
    if (!facts->is_constant || facts->weight_elements == 0 || td_constant_of(value->producer) ||
        td_passes_weight_on(value->producer))
        return false;
    for (size_t i = 0; i < value->use_count; i++)
        if (computes_constant(found, value->uses[i].node) &&
            !td_passes_weight_on(value->uses[i].node))
            return false;
    return value->use_count > 0;
}

/* ---- Evaluating ---- */

typedef struct {
    const td_computed_weights *found;
    const td_value *wanted;
    td_value *emitted;
} evaluation;

static void emit_computation(td_builder *builder, void *context) {
    evaluation *work = context;
    const td_loaded_graph *graph = work->found->graph->loaded;
    td_value **values = td_build_alloc(builder, graph->ir.value_count, sizeof(td_value *));
    bool *needed = td_build_alloc(builder, graph->ir.node_count, sizeof *needed);
    needed[work->wanted->producer->id] = true;
    for (size_t id = work->wanted->producer->id + 1; id-- > 0;) {
        const td_node *node = graph->ir.nodes[id];
        for (size_t i = 0; needed[id] && i < node->input_count; i++) {
            const td_value *input = node->inputs[i];
            if (input && input->producer)
                needed[input->producer->id] = true;
            else if (input)
                values[input->id] =
                    td_constant(builder, td_draft_variable(work->found->draft, input)->value);
        }
    }
    td_inline_into(builder, graph, values, needed);
    work->emitted = values[work->wanted->id];
}

td_status td_evaluate_weight(const td_computed_weights *found, const td_value *value,
                             td_tensor **tensor) {
    *tensor = NULL;
    if (!is_candidate(found, value))
        return TD_OK;
    td_builder builder;
    td_builder_init(&builder, found->draft->job);
    evaluation work = {found, value};
    td_status status = td_build(&builder, emit_computation, &work);
    /* One that outgrows its sources, as a product of two thin ones does, is best left alone. */
    if (status == TD_OK && work.emitted->sized &&
        td_shape_count(&work.emitted->shape) <= facts_of(found, value)->weight_elements)
        status = td_evaluate(&builder, &work.emitted, 1, false, tensor);
    td_builder_clear(&builder);
    /* Nodes that are wrong may lie in a branch that never runs. */
    bool is_graphs_fault =
        status == TD_INVALID_ARGUMENT || status == TD_INVALID_TYPE || status == TD_UNSUPPORTED;
    return is_graphs_fault ? TD_OK : status;
}

/* ---- Removing ---- */

void td_note_replaced(const td_computed_weights *found, const td_value *value) {
    facts_of(found, value)->is_replaced = true;
}

static bool is_read(const td_computed_weights *found, const td_value *value) {
    if (facts_of(found, value)->is_replaced)
        return false;
    for (size_t i = 0; i < value->use_count; i++)
        if (!td_draft_has_removed(value->uses[i].node))
            return true;
    return value->is_output;
}

/* What nothing read in the first place stays, since a run may fetch it. */
static bool has_become_dead(const td_computed_weights *found, td_value *const *values,
                            size_t count) {
    bool was_read = false;
    for (size_t i = 0; i < count; i++) {
        if (values[i] && (!facts_of(found, values[i])->is_constant || is_read(found, values[i])))
            return false;
        was_read |= values[i] && values[i]->use_count > 0;
    }
    return was_read;
}

static td_status remove_if_dead(const td_computed_weights *found, td_value *const *values,
                                size_t count) {
    if (!has_become_dead(found, values, count))
        return TD_OK;
    for (size_t i = 0; i < count; i++)
        if (values[i])
            TD_TRY(td_draft_remove(found->draft, found->graph, values[i]));
    return TD_OK;
}

td_status td_remove_computations(const td_computed_weights *found) {
    const td_loaded_graph *graph = found->graph->loaded;
    for (size_t i = graph->ir.node_count; i-- > 0;)
        TD_TRY(
            remove_if_dead(found, graph->ir.nodes[i]->outputs, graph->ir.nodes[i]->output_count));
    for (size_t i = 0; i < graph->variable_count; i++)
        TD_TRY(remove_if_dead(found, &graph->variables[i], 1));
    return TD_OK;
}
