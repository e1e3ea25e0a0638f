#include "compute/autograd/replay_node.h"

void td_emit_replay(td_builder *builder, const td_node *node, const bool *wanted,
                    const bool *sparse, td_value *const *seeds, td_value **gradients) {
    size_t count = td_node_operand_count(node), all = count + node->output_count;
    td_replay_recipe *saved = td_build_alloc(builder, 1, sizeof *saved);
    td_value **copies = td_build_alloc(builder, (2 * all) + count, sizeof(td_value *));
    td_value **inputs = copies + all, **outputs = inputs + all;
    *saved = (td_replay_recipe){.node = *node,
                                .wanted = td_build_alloc(builder, count, sizeof(bool)),
                                .sparse = td_build_alloc(builder, count, sizeof(bool)),
                                .present = td_build_alloc(builder, all, sizeof(bool))};
    saved->node.inputs = copies;
    saved->node.outputs = copies + count;
    size_t input_count = 0, output_count = 0;
    for (size_t i = 0; i < node->output_count; i++)
        saved->node.outputs[i] = node->outputs[i];
    for (size_t i = 0; i < count; i++) {
        saved->node.inputs[i] = node->inputs[i];
        saved->wanted[i] = wanted[i];
        saved->sparse[i] = sparse[i];
        output_count += wanted[i];
    }
    for (size_t i = 0; i < all; i++) {
        td_value *input = i < count ? node->inputs[i] : seeds[i - count];
        saved->present[i] = input != NULL;
        if (input)
            inputs[input_count++] = input;
    }
    td_attr attrs[2] = {TD_STRING("of", node->op->name)};
    attrs->loaded = &saved->graph;
    td_emit_many(builder, "Replay", attrs, inputs, input_count, outputs, output_count);
    for (size_t i = 0; i < count; i++)
        gradients[i] = wanted[i] ? *outputs++ : NULL;
}
