/* What a shape rule or a kernel sees of one use of an op. The call borrows all that it points to,
 * and belongs to the thread that runs its job. */
#pragma once

#include "compute/core/op.h"

struct td_call {
    const td_op *op;
    const td_attr *attrs; /* checked, with defaults filled in; NULL while a kernel runs */
    td_job *job;
    td_error *error;

    /* In schema order, with NULL for an absent one; without a variadic slot, one per slot. Rules
     * and kernels go through the functions below. */
    td_tensor *const *inputs;
    td_tensor **outputs;
    size_t input_count, output_count;
    size_t capture_count; /* values that the node's subgraphs read; they follow the inputs */
    const td_node *node;  /* for td_input_name and td_output_name; or NULL */

    const void *state;     /* what the kernel's `prepare` made */
    td_arena *state_arena; /* only in `prepare`: memory that lasts as long as the state */
    void *workspace;       /* aligned and uninitialised, of the size that the kernel asked for */
    td_tensor *random;     /* for an op's `run`: an int64[2] key if a subgraph draws numbers */
    bool building;         /* a graph is being built, rather than run */
    uint64_t inputs_read;  /* a bit for each of the first 64 inputs, for td_kernel_check_inputs */
};

/* The input or output at a position; NULL when it is absent. In a shape rule, an input's `data` is
 * valid only in a sizing slot. */
static inline const td_tensor *td_input(td_call *call, size_t position) {
    if (position >= call->input_count)
        return NULL;
    call->inputs_read |= position < 64 ? (uint64_t)1 << position : 0;
    return call->inputs[position];
}

/* As td_input, for a kernel that takes its inputs as a list. */
static inline td_tensor *const *td_all_inputs(td_call *call) {
    call->inputs_read = UINT64_MAX;
    return call->inputs;
}

/* The elements of an optional input, or NULL. */
static inline const void *td_input_data(td_call *call, size_t position) {
    const td_tensor *input = td_input(call, position);
    return input ? input->data : NULL;
}

static inline td_tensor *td_output(const td_call *call, size_t position) {
    return position < call->output_count ? call->outputs[position] : NULL;
}

/* For shape rules. An absent output is ignored. */
void td_set_output(td_call *call, size_t position, td_dtype dtype, const td_shape *shape);

/* For an op's `run`: hands over a reference. An absent output's is released. */
void td_give_output(td_call *call, size_t position, td_tensor *tensor);

/* The number of ragged levels. Both fail unless a graph is being built: in a run, kernels set the
 * offsets, with td_tensor_share_offsets. */
TD_MUST_USE td_status td_get_levels(td_call *call, size_t input, int *levels);
TD_MUST_USE td_status td_set_levels(td_call *call, size_t output, int levels);

/* `return TD_REFUSE(call, "axis %d is repeated", axis);` fails with TD_INVALID_ARGUMENT. */
#define TD_REFUSE(call, ...) TD_FAIL((call)->error, TD_INVALID_ARGUMENT, __VA_ARGS__)

/* The same, for a shape rule's check that other sizes might pass; see td_shape_rule. */
#define TD_REFUSE_SIZES(call, at_fault, ...) TD_FAIL_SIZES((call)->error, at_fault, __VA_ARGS__)

/* The shape rule of an op whose output is like its first input. */
td_status td_shape_like_input(td_call *call);
