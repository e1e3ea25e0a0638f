/* Kernels: how a back end computes an op. A kernel is a constant row of a table that the linker
 * collects, so a new file of kernels needs no entry in any list.
 *
 * By the time a kernel is called, the op's schema and shape rule have checked the call and sized
 * its outputs. The kernel's hooks are called in this order, and only `run` is required:
 *
 *   1. supports   whether the kernel can compute this call; if not, another one is chosen
 *   2. format     the format in which it would like each constant input
 *   3. prepare    reads the attributes and the operands' types into a state
 *   4. workspace  how much temporary memory a run needs
 *   5. run        computes the outputs
 *
 * A plan calls the first four as it is compiled, when the operands are only types without data, and
 * then `run` any number of times, from many threads at once. An eager op calls them each time,
 * except `format`. The first three see `call->attrs`; the last two see `call->state` instead. If
 * all the outputs are empty and the op has no effect, the last three are skipped.
 *
 *     typedef struct {
 *         float factor;
 *         int64_t count;
 *     } scale_state;
 *
 *     static td_status prepare_scale(td_call *call, void *memory) {
 *         scale_state *state = memory;
 *         state->factor = (float)td_attr_float(call->attrs, "factor");
 *         state->count = td_tensor_count(td_input(call, 0));
 *         return TD_OK;
 *     }
 *
 *     static td_status run_scale(td_call *call) {
 *         const scale_state *state = call->state;
 *         const float *x = td_input(call, 0)->data;
 *         float *y = td_output(call, 0)->data;
 *         for (int64_t i = 0; i < state->count; i++)
 *             y[i] = state->factor * x[i];
 *         return TD_OK;
 *     }
 *
 *     static const td_kernel kernels[] = {
 *         {"Scale", TD_ONLY(TD_FLOAT32), run_scale, TD_PREPARE(prepare_scale, scale_state)},
 *     };
 *     TD_REGISTER_KERNELS(kernels);
 *
 * A loop that can be long goes through td_parallel_ranges (compute/runtime/job.h), which shares it
 * among the workers and lets the job be cancelled. Cut it so that the result's bits do not depend
 * on the number of workers. */
#pragma once

#include "compute/core/call.h"

#include <stdalign.h>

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

    /* Writes every element of each output that is present; their memory starts out dirty. It gets
     * its inputs from td_input, allocates nothing, and refuses bad data with TD_REFUSE. Only
     * to word such a refusal may it read attributes, through `call->node`. */
    td_status (*run)(td_call *call);

    /* NULL for the default. TD_REFERENCE is the plain loop that tests compare it with, and also
     * serves the dtypes that have no default. */
    const char *variant;

    /* If set, `run` sees every float operand in this dtype: the others are converted on the way in
     * and rounded on the way out. So one loop over double serves all four float dtypes. The other
     * hooks see the operands' own dtypes, so the state must not depend on the size of a float. */
    td_dtype computes_in;

    td_backend backend;
    unsigned traits; /* of td_kernel_trait */

    /* It is asked only about calls whose dtype is one of `dtypes`. NULL means always true. */
    bool (*supports)(td_call *call);

    /* The kernel gets that format when the input is a constant, and must take TD_PLAIN too. */
    td_format (*format)(td_call *call, size_t input);

    /* Fills `state_bytes` of zeroed memory; set both fields with TD_PREPARE. Parts whose size
     * varies come from `call->state_arena`. Every step of a plan keeps a state, so keep it small.
     *
     * All runs of the step share the state, so it holds only what is true of them all. It may point
     * into the attributes, but not to an operand or its data. It does not depend on ragged offsets,
     * on a TD_ANY_SIZE input, or on the job, whose group may lower the instruction set. */
    td_status (*prepare)(td_call *call, void *state);
    size_t state_bytes;

    /* The bytes of `call->workspace`, from the state, the operands' types and the sizing inputs. */
    size_t (*workspace)(td_call *call);
} td_kernel;

/* Within a td_kernel's braces: `TD_PREPARE(prepare_pool, pool_state)`. */
#define TD_PREPARE(function, state_type) .prepare = (function), .state_bytes = sizeof(state_type)

#define TD_REGISTER_KERNELS(array) TD_REGISTER(td_kernel_tables, array)

/* ---- Finding kernels, on any thread. td_target_choose_kernel picks the one for a call. ---- */

/* Adds the kernels of a module that was loaded at start-up, before any job runs. */
void td_kernels_add(const td_table *begin, const td_table *end);

/* An op's kernels on all back ends. */
const td_kernel *const *td_kernel_list(const td_op *op, size_t *count);

bool td_op_has_kernels(const td_op *op);

/* The dtype that picks a call's kernel; TD_NO_DTYPE if its slot is empty. */
td_dtype td_kernel_dtype(const td_call *call);

/* ---- Calling kernels, on the thread of the call's job ---- */

/* Has the kernel prepare its state, which lives as long as `arena`, and sets `call->state`. */
TD_MUST_USE td_status td_kernel_prepare(const td_kernel *kernel, td_call *call, td_arena *arena);

/* The workspace that td_kernel_run needs: the kernel's own, and room for conversions. */
size_t td_kernel_workspace(const td_kernel *kernel, td_call *call);

/* Runs a kernel on a call that has its state, outputs and workspace. */
TD_MUST_USE td_status td_kernel_run(const td_kernel *kernel, td_call *call);

/* Runs a call whose outputs are only types, as a shape rule leaves them. It prepares the state
 * unless the call has one, allocates the outputs and the workspace, and stores a reference to each
 * output in `results`, or all NULL on failure. */
TD_MUST_USE td_status td_kernel_run_allocating(const td_kernel *kernel, const td_call *sized,
                                               td_tensor **results);

/* An arena for the state of one eager call. It starts in `room`, so as a local variable it
 * allocates only for a state that is larger than that. Clear it after the run. */
typedef struct {
    td_arena arena;
    alignas(TD_ARENA_ALIGNMENT) char room[3072];
} td_state_arena;

static inline void td_state_arena_init(td_state_arena *local, td_account *account) {
    local->arena = (td_arena){.account = account, .next = local->room, .room = sizeof local->room};
}

/* For tests: a kernel that succeeds without having asked for one of its inputs then fails, unless
 * the slot is shape-only or sizing. Also turned on by TENSORD_CHECK_KERNELS=1. */
void td_kernel_check_inputs(bool enabled);
