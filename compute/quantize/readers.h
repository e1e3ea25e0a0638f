/* Finds the layers that read a weight, through Identity and Transpose nodes, subgraphs and calls.
 * For the job of the draft, in whose arena the lists are. */
#pragma once

#include "compute/draft/draft.h"

#define TD_NO_AXIS (-1)
#define TD_FEWEST_WEIGHT_ELEMENTS 1024 /* below which there is little to save */

/* Whether it is dense, float32, large enough, and of rank 2 or more. */
bool td_may_be_weight(const td_tensor *tensor);

/* The tensor that a Constant node holds, or NULL. */
td_tensor *td_constant_of(const td_node *node);

/* Whether the node is an Identity, or may be the Transpose of a matrix. */
bool td_passes_weight_on(const td_node *node);

typedef enum {
    TD_READS_SIZES,       /* and no element */
    TD_READS_ROWS,        /* of a table */
    TD_READS_AS_FLOATS,   /* in sums of products that have no op on integers */
    TD_READS_IN_PRODUCT,  /* as B in A @ B, to which at most a bias is added */
    TD_READS_IN_FILTERING /* as the filter of a convolution of one group */
} td_reading;

typedef struct {
    td_draft_graph *graph;
    const td_node *node; /* a layer, or the Call of a function that has one */
    size_t position;     /* among its inputs */
    bool is_transposed;  /* what it gets is the transpose of the weight */
    td_reading reading;
    int channel_axis; /* the weight's axis that the results lie along, or TD_NO_AXIS */
} td_reader;

/* What an Identity or a Transpose makes of the weight. The first of a list is the weight itself. */
typedef struct {
    const td_draft_graph *graph;
    const td_value *value;
} td_weight_alias;

typedef struct {
    td_reader *readers;
    size_t reader_count;
    td_weight_alias *aliases;
    size_t alias_count;
    bool has_other_use; /* something else reads or writes it, so the lists may lack some */
} td_weight_uses;

/* `weight` is a value of `graph` with that rank, which is 2 or more. */
TD_MUST_USE td_status td_find_readers(td_draft *draft, td_draft_graph *graph,
                                      const td_value *weight, int rank, td_weight_uses *uses);
