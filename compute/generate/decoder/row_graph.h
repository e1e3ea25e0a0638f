/* A row graph is a part of the step graph, fused once, from which a plan for any number of rows is
 * only a copy with other sizes.
 *
 * Passes choose by shapes. If each number of rows went through them, one row might be fused in
 * another way than two, and round differently. Instead the part is given two numbers of rows and
 * fused for both. The results must have the same nodes, and each size or stride that differs
 * between them is then a linear function of the rows. So a plan also takes far less time to
 * compile.
 *
 * It never changes once it is made, so any job may use it. */
#pragma once

#include "compute/generate/decoder/row_axis.h"

typedef struct {
    td_builder fused[2];
} td_row_graph;

/* `part.rows` is not read. It fails with TD_UNSUPPORTED if the part cannot have rows. Whatever the
 * status, td_row_graph_clear follows. */
TD_MUST_USE td_status td_row_graph_make(td_job *job, td_row_copy part, td_row_graph *graph);

/* Accepts a zeroed one. */
void td_row_graph_clear(td_row_graph *graph);

/* Emits it for so many rows, and sets the outputs. */
void td_row_graph_emit(td_builder *builder, const td_row_graph *graph, int64_t rows);
