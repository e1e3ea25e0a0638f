/* Finds a graph's linear layers: its products `x @ W` with a weight matrix, in whatever format that
 * is stored. It looks into subgraphs but not into functions, whose calls have different weights.
 * It only reads the graph. */
#pragma once

#include "compute/exec/models/model.h"

/* The inputs of the op Lora. */
enum { TD_LORA_Y, TD_LORA_X, TD_LORA_A, TD_LORA_B };

typedef struct {
    const td_loaded_graph *graph;
    const td_node *product;
    int64_t inputs, outputs; /* the sizes of W */

    /* The layer's operand and result. One that is bytes has the position of its scale among the
     * product's inputs, where its zero point follows; one that is floats has 0. */
    const td_value *x, *y;
    size_t x_scale, y_scale;

    /* What the product reads, before it is transposed, cast or dequantized. Layers that read one
     * weight the same way round have the same number, which is below the list's `weight_count`. */
    const td_value *weight;
    size_t weight_number;
    td_dtype dtype;     /* of the weight */
    bool is_transposed; /* it is [inputs, outputs], where PyTorch has [outputs, inputs] */
    bool is_plain;      /* it is a float variable, and y is just x times it, plus any bias */

    bool makes_logits;
    bool reads_buffer;      /* its matrix is marked as no weight, as a filterbank is */
    const td_node *adapter; /* the Lora node on its result, or NULL */
} td_layer;

typedef struct {
    td_layer *items;
    size_t count, weight_count;
} td_layers;

/* `variables` are those of the graph. The list is in the arena. */
TD_MUST_USE td_status td_find_layers(td_job *job, const td_loaded_graph *graph,
                                     const td_binding *variables, size_t variable_count,
                                     td_arena *arena, td_layers *layers);
