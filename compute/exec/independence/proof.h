/* Row independence: a proof that a loaded graph, run on several rows at once, gives each row what
 * it gives that row alone. A row is one index along the first axis of every input and output.
 *
 * The proof is conservative: it may fail for a graph whose rows are independent, but it never holds
 * for one whose rows are not. It is for one set of input sizes, and it holds until one of the
 * graph's variables is written. It is about the values that ops define, and not their rounding.
 *
 * The batcher asks for it before it joins runs. It runs on the thread of the job that it is given,
 * and keeps nothing. proof.c explains the method. */
#pragma once

#include "compute/core/scope.h"
#include "compute/graph/loaded_graph.h"

typedef enum {
    TD_ROWS_INDEPENDENT,
    TD_ROWS_UNPROVED,
    TD_ROWS_INVALID, /* the graph takes neither one row of those types nor all of them */
} td_row_verdict;

/* `inputs` has a dense type of rank 1 or more for each of the graph's inputs; their first sizes and
 * elements are not read. `rows` is at least 2. Unless the rows are independent, the job's error
 * says why. It fails only if the job is stopped or has no memory. */
TD_MUST_USE td_status td_prove_rows_independent(td_job *job, const td_loaded_graph *graph,
                                                const td_scope *variables, td_tensor *const *inputs,
                                                int64_t rows, td_row_verdict *verdict);
