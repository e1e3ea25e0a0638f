/* Gives a graph for one token a first axis of rows, as vmap does. Each row then gets what the graph
 * gives one token alone. So rows cannot affect each other, and what a file quantizes by the whole
 * tensor is quantized by token. */
#pragma once

#include "compute/graph/builder/builder.h"

/* Emits into `builder` what computes `outputs` from `inputs`, which become its parameters and its
 * outputs in their order. They are values of `graph`, which is tidy, and is only read. An op that
 * has no rule fails with TD_UNSUPPORTED. */
typedef struct {
    const td_graph *graph;
    td_value *const *inputs, *const *outputs;
    size_t input_count, output_count;
    int64_t rows;
} td_row_copy;

void td_copy_with_rows(td_builder *builder, const td_row_copy *copy);
