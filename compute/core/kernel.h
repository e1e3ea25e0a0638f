/* Kernels: how a back end computes an op. They are constant, and collected at link time. */
#pragma once

#include "compute/core/call.h"

typedef enum { TD_CPU, TD_CUDA } td_backend;

#define TD_REFERENCE "reference"

/* More than can ever be allocated. Workspace sizes saturate here, so that sums of them are safe. */
#define TD_MAX_WORKSPACE ((size_t)1 << 56)

/* What ops and passes must know of a kernel to give it the right graph; see td_target_has_trait. */
typedef enum {
    /* It is fastest on float16 operands as they are, and sums them in float32. */
    TD_PREFERS_FLOAT16 = 1 << 0,
    /* It reads a filter with the taps outermost, and would reorder any other in each run. */
    TD_PREFERS_TAPS_FIRST = 1 << 1,
    /* Its minimum and maximum pass over a NaN. */
    TD_SKIPS_NAN = 1 << 2,
} td_kernel_trait;

typedef struct td_kernel {
    const char *op;
    td_set dtypes; /* of the op's `dtype_slot` */
    td_status (*run)(td_call *call);

    /* NULL for the default. TD_REFERENCE is the plain loop that tests compare it with, and also
     * serves the dtypes that have no default. */
    const char *variant;

    /* If set, the kernel sees every float operand in this dtype: the others are converted on the
     * way in and rounded on the way out. So one loop over double serves all four float dtypes. */
    td_dtype computes_in;

    /* Bytes of `call->workspace`, from the operands' types and sizing inputs alone. Kernels
     * allocate nothing. */
    size_t (*workspace)(td_call *call);

    /* The format that the kernel would like an input in. It gets that one when the input is a
     * constant, and must take TD_PLAIN too. */
    td_format (*format)(td_call *call, size_t input);

    /* Whether the kernel can compute this call, whose dtype is one of `dtypes`. NULL means that it
     * always can. It sees the attributes and the operands' types. */
    bool (*supports)(td_call *call);

    /* Works out, once for a step of a plan, what every run of it needs: it reads the attributes and
     * the operands' types, and fills `state_bytes` of zeroed memory. `workspace` and `run` then
     * find that in `call->state`. Set both fields with TD_PREPARE. */
    td_status (*prepare)(td_call *call, void *state);
    size_t state_bytes;

    unsigned traits; /* of td_kernel_trait */
    td_backend backend;
} td_kernel;

/* Within a td_kernel's braces: `TD_PREPARE(prepare_pool, pool_state)`. */
#define TD_PREPARE(function, state_type) .prepare = (function), .state_bytes = sizeof(state_type)

#define TD_REGISTER_KERNELS(array) TD_REGISTER(td_kernel_tables, array)

/* Adds the kernels of a module that was loaded at start-up, before any job runs. */
void td_kernels_add(const td_table *begin, const td_table *end);

/* The kernel of that variant, else the default, else the reference; NULL if the dtype has none. */
const td_kernel *td_kernel_find(const td_op *op, td_backend backend, td_dtype dtype,
                                const char *variant);

/* An op's kernels on all back ends. */
const td_kernel *const *td_kernel_list(const td_op *op, size_t *count);

bool td_op_has_kernels(const td_op *op);

/* The dtype that picks a call's kernel; TD_NO_DTYPE if its slot is empty. */
td_dtype td_kernel_dtype(const td_call *call);

/* Has the kernel prepare its state, in `arena`, and sets `call->state`. */
TD_MUST_USE td_status td_kernel_prepare(const td_kernel *kernel, td_call *call, td_arena *arena);

/* The workspace that td_kernel_run needs: the kernel's own, and room for conversions. */
size_t td_kernel_workspace(const td_kernel *kernel, td_call *call);

/* Runs a kernel on a call that has its outputs and workspace. */
TD_MUST_USE td_status td_kernel_run(const td_kernel *kernel, td_call *call);

/* For tests: a kernel that succeeds without having asked for one of its inputs then fails, unless
 * the slot is shape-only or sizing. Also turned on by TENSORD_CHECK_KERNELS=1. */
void td_kernel_check_inputs(bool enabled);

/* Runs a call whose outputs are only types, as a shape rule leaves them: allocates those and the
 * workspace, and stores a reference to each output in `results`, or all NULL on failure. */
TD_MUST_USE td_status td_kernel_run_allocating(const td_kernel *kernel, const td_call *sized,
                                               td_tensor **results);
