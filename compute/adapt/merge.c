#include "compute/adapt/merge.h"

#include "compute/adapt/layers.h"
#include "compute/draft/abandoned.h"
#include "compute/exec/expression.h"
#include "compute/ops/common/expansion.h"

enum { WEIGHT = 1 }; /* among a product's inputs */

/* NULL unless the Lora node's operand is a variable. */
static td_tensor *matrix_of(const td_draft *draft, const td_layer *layer, size_t position) {
    const char *name = layer->adapter->inputs[position]->name;
    const td_value *value = td_map_get(&draft->root.graph.names, name);
    bool is_variable = value && !value->producer && value->id >= draft->root.graph.ir.input_count &&
                       !layer->adapter->inputs[position]->producer;
    return is_variable ? td_draft_variable(draft, value)->value : NULL;
}

/* Nothing else may see the frozen product, which merging changes. */
static bool can_merge(const td_draft *draft, const td_layer *layer) {
    return layer->adapter && layer->is_plain && layer->y->use_count == 1 && !layer->y->is_output &&
           layer->adapter->inputs[TD_LORA_X] == layer->x && layer->adapter->outputs[0]->name &&
           matrix_of(draft, layer, TD_LORA_A) && matrix_of(draft, layer, TD_LORA_B);
}

static td_value *transposed_if(td_builder *builder, td_value *matrix, bool condition) {
    return condition ? td_transpose(builder, matrix, (int64_t[]){1, 0}) : matrix;
}

static td_value *emit_merged(td_builder *builder, const void *context) {
    const td_merge *merge = context;
    td_value *weight = td_constant(builder, merge->weight);
    td_value *change =
        TD_OP(builder, "MatMul", td_constant(builder, merge->b), td_constant(builder, merge->a));
    change = td_times(builder, change, merge->scale);
    td_value *sum = TD_OP(builder, "Add", td_cast(builder, weight, change->dtype),
                          transposed_if(builder, change, merge->is_transposed));
    return transposed_if(builder, td_cast(builder, sum, weight->dtype), merge->transposes_sum);
}

td_status td_merge_compute(td_job *job, const td_merge *merge, td_tensor **merged) {
    return td_expression_run(job, emit_merged, merge, true, merged);
}

/* The result lies as the product reads it, which need not be as the variable does. */
static td_merge merge_of(const td_draft *draft, const td_layer *layer) {
    const bool reads_transposed = td_attr_int_or(layer->product->attrs, "transB", 0) == 0;
    return (td_merge){.weight = td_draft_variable(draft, layer->weight)->value,
                      .a = matrix_of(draft, layer, TD_LORA_A),
                      .b = matrix_of(draft, layer, TD_LORA_B),
                      .scale = td_attr_float(layer->adapter->attrs, "scale"),
                      .is_transposed = layer->is_transposed,
                      .transposes_sum = reads_transposed != layer->is_transposed};
}

/* The weight keeps its name if this product alone reads it. Else the product gets its own. */
static td_status store_merged(td_draft *draft, const td_layer *layer, td_tensor *merged,
                              const char **name) {
    const td_value *weight = layer->weight;
    if (weight->use_count == 1 && !weight->is_output && layer->product->inputs[WEIGHT] == weight) {
        *name = weight->name;
        return td_draft_set_variable(draft, weight, merged);
    }
    TD_TRY(td_draft_new_name(draft, weight->name, "merged", name));
    return td_draft_add_variable(draft, *name, merged, TD_MARK_PARAMETER);
}

typedef struct {
    const td_layer *first; /* that was merged into it */
    const char *name;
} merged_weight;

static bool merge_alike(const td_draft *draft, const td_layer *one, const td_layer *other) {
    return matrix_of(draft, one, TD_LORA_A) == matrix_of(draft, other, TD_LORA_A) &&
           matrix_of(draft, one, TD_LORA_B) == matrix_of(draft, other, TD_LORA_B) &&
           td_attr_float(one->adapter->attrs, "scale") ==
               td_attr_float(other->adapter->attrs, "scale") &&
           td_attr_int_or(one->product->attrs, "transB", 0) ==
               td_attr_int_or(other->product->attrs, "transB", 0);
}

static td_status merge_layer(td_draft *draft, const td_layer *layer, merged_weight *merged,
                             td_map *merges) {
    if (!merged->first || !merge_alike(draft, merged->first, layer)) {
        td_merge *merge = td_arena_alloc(&draft->root.arena, 1, sizeof *merge, &draft->job->error);
        if (!merge)
            return TD_RESOURCE_EXHAUSTED;
        *merge = merge_of(draft, layer);
        merged->first = layer;
        TD_TRY(store_merged(draft, layer, merge->weight, &merged->name));
        TD_TRY(td_map_put(merges, merged->name, merge, &draft->job->error));
    }
    const td_value *result = layer->adapter->outputs[0];
    td_draft_set_input(layer->product, WEIGHT, merged->name);
    td_draft_remove_node(layer->adapter);
    return td_draft_set_output(draft, layer->product, result->name);
}

td_status td_merge_adapters(td_draft *draft, td_map *merges) {
    td_arena *arena = &draft->root.arena;
    td_layers layers;
    TD_TRY(td_find_layers(draft->job, &draft->root.graph, draft->variables, draft->variable_count,
                          arena, &layers));
    merged_weight *merged =
        td_arena_alloc(arena, layers.weight_count, sizeof *merged, &draft->job->error);
    if (!merged)
        return TD_RESOURCE_EXHAUSTED;
    for (const td_layer *layer = layers.items; layer < layers.items + layers.count; layer++)
        if (can_merge(draft, layer))
            TD_TRY(merge_layer(draft, layer, &merged[layer->weight_number], merges));
    return td_draft_remove_abandoned(draft);
}
