/* Differentiation appends the gradients' nodes to the graph that has the forward ones, in two
 * sweeps. A forward sweep marks as active each value that depends on a source and can carry a
 * gradient. A backward sweep then visits each node whose outputs have gradients, its "seeds". It
 * runs the op's gradient rule, and adds the results to the gradients of the node's active operands.
 *
 * Ops with an expansion were expanded when they were emitted, so they need no rule. Four kinds of
 * node are not given to their own rule as they are (see differentiate_node):
 *
 * - One that only passes ragged offsets on is emitted again on dense operands, and that is swept.
 * - One on quantized integers is emitted again on floats, and that is swept.
 * - A recurrent layer is replaced by its parts, and those are swept.
 * - The last op of a function in composites.c gets the gradient of the whole function.
 * - One whose sizes only a run will tell is deferred: a Replay node (replay_node.h) comes back here
 *   when the graph runs, with real tensors. That is how an If is differentiated. So are
 *   Loop and the ops on sequences, whose rules take tensors (backward_rule.h). */
#include "compute/autograd/differentiate.h"

#include "compute/autograd/backward_rule.h"
#include "compute/autograd/composites.h"
#include "compute/autograd/replay_node.h"
#include "compute/autograd/running_sum.h"
#include "compute/autograd/sparse_gradient.h"
#include "compute/graph/builder/driver.h"

#include <string.h>

typedef struct {
    bool active;        /* it depends on a source, and may be a float or quantized */
    td_value *gradient; /* the sum so far */

    /* For a source whose gradient stays sparse: the terms that may be, apart from `gradient`. */
    bool stays_sparse;
    td_value *sparse_terms;
} adjoint;

typedef struct {
    td_builder *builder;
    adjoint *adjoints; /* by value id */
    size_t capacity;
    bool looks_ahead; /* see td_differentiation */
} sweep;

static void sweep_back(sweep *pass, size_t first_node, td_value *const *results,
                       td_value *const *seeds, size_t count);

/* The table grows with the graph, so the result is valid only until the next call. */
static adjoint *adjoint_of(sweep *pass, td_value *value) {
    size_t id = td_value_current(value)->id;
    if (id >= pass->capacity) {
        size_t capacity = TD_MAX(2 * pass->capacity, pass->builder->graph.value_count);
        adjoint *grown = td_build_alloc(pass->builder, capacity, sizeof *grown);
        if (pass->adjoints)
            memcpy(grown, pass->adjoints, pass->capacity * sizeof *grown);
        pass->adjoints = grown;
        pass->capacity = capacity;
    }
    return &pass->adjoints[id];
}

static bool may_carry_gradient(const td_slot *slot) {
    return slot->dtypes == 0 || (slot->dtypes & TD_FLOATS) != 0 || td_slot_is_quantized(slot);
}

bool td_gradient_enters(const td_node *node, size_t position) {
    if (position >= node->input_count)
        return position < node->input_count + node->capture_count;
    const td_slot *slot = td_input_slot(node, position);
    return may_carry_gradient(slot) && !(slot->flags & (TD_NO_GRADIENT | TD_SHAPE_ONLY));
}

static bool wants_gradient(sweep *pass, const td_node *node, size_t position) {
    td_value *operand = node->inputs[position];
    return operand && adjoint_of(pass, operand)->active && td_gradient_enters(node, position);
}

/* The dtype of an integer input that wants a gradient, or TD_NO_DTYPE. */
static td_dtype quantized_input_dtype(sweep *pass, const td_node *node) {
    for (size_t i = 0; i < node->input_count; i++) {
        const td_value *input = td_value_current(node->inputs[i]);
        if (wants_gradient(pass, node, i) && input->sized &&
            td_dtype_in(input->dtype, TD_QUANTIZED))
            return input->dtype;
    }
    return TD_NO_DTYPE;
}

static void mark_active(sweep *pass, const td_node *node) {
    bool any = false;
    for (size_t i = 0; i < td_node_operand_count(node) && !any; i++)
        any = wants_gradient(pass, node, i);
    if (!any || (node->op->flags & (TD_OP_ZERO_GRADIENT | TD_OP_LATE)))
        return;
    td_set carriers = TD_FLOATS;
    if (td_node_is(node, "CastThrough") || td_slot_is_quantized(&node->op->outputs[0]) ||
        quantized_input_dtype(pass, node) != TD_NO_DTYPE)
        carriers |= TD_QUANTIZED;
    for (size_t i = 0; i < node->output_count; i++) {
        td_value *output = node->outputs[i];
        const td_slot *slot =
            &node->op->outputs[td_slot_of(node->op->outputs, node->output_count, i)];
        if (output)
            adjoint_of(pass, output)->active =
                output->sized ? td_dtype_in(output->dtype, carriers) : may_carry_gradient(slot);
    }
}

td_value *td_known_to_be(td_builder *builder, td_value *x, td_dtype dtype, td_shape shape) {
    td_value *view =
        TD_OP_WITH(builder, "View", TD_ATTRS(TD_INTS("shape", shape.sizes, shape.rank)), x);
    view->sized = true;
    view->dtype = dtype;
    view->shape = shape;
    return view;
}

static td_value *without_offsets(td_builder *builder, td_value *x) {
    return td_known_to_be(builder, x, x->dtype, x->shape);
}

/* Rules need not undo broadcasting or match dtypes: this does. Halves are summed in float32. */
static void add_gradient(sweep *pass, td_value *value, td_value *gradient) {
    td_builder *builder = pass->builder;
    value = td_value_current(value);
    td_value *earlier = adjoint_of(pass, value)->gradient;
    if (value->sized) {
        if (!gradient->sized)
            gradient =
                td_known_to_be(builder, gradient, td_gradient_dtype(value->dtype), value->shape);
        else if (gradient->levels)
            gradient = without_offsets(builder, gradient);
        gradient = td_sum_to(builder, gradient, value->shape);
    }
    if (earlier && value->sized) {
        earlier = td_cast(builder, earlier, td_summing_dtype(td_gradient_dtype(value->dtype)));
        gradient = td_cast(builder, gradient, earlier->dtype);
    }
    if (earlier)
        gradient = TD_OP(builder, value->sized ? "Add" : "AddGradients", earlier, gradient);
    adjoint_of(pass, value)->gradient = gradient;
}

/* The source that has an operand's elements, if the operand wants a gradient and that stays sparse.
 */
static td_value *sparse_source_of(sweep *pass, const td_node *node, size_t position) {
    if (!wants_gradient(pass, node, position))
        return NULL;
    td_value *value = td_value_current(node->inputs[position]);
    while (value->producer && (value->producer->op->flags & TD_OP_VIEW))
        value = td_value_current(value->producer->inputs[0]);
    return adjoint_of(pass, value)->stays_sparse ? value : NULL;
}

static void add_sparse_term(sweep *pass, td_value *source, td_value *term) {
    td_value *sum = td_add_sparsely(pass->builder, adjoint_of(pass, source)->sparse_terms, term);
    adjoint_of(pass, source)->sparse_terms = sum;
}

static td_value *gradient_of(sweep *pass, td_value *value) {
    td_value *gradient = value ? adjoint_of(pass, value)->gradient : NULL;
    if (!gradient || !value->sized)
        return gradient;
    return td_cast(pass->builder, gradient, td_gradient_dtype(value->dtype));
}

/* What may keep a node's gradient rule from being called on it now. */
typedef struct {
    bool unsized;       /* only a run will tell the type of an input, or the elements of a size */
    bool offsets;       /* only a run will tell an input's offsets */
    bool ragged;        /* an input or output has offsets */
    bool needs_offsets; /* the op does more with them than pass them on */
    bool unsized_seed;
} obstacles;

static obstacles find_obstacles(const td_node *node, td_value *const *seeds) {
    obstacles found = {.needs_offsets = node->op->offsets != NULL};
    for (size_t i = 0; i < node->input_count; i++) {
        const td_value *input = td_value_current(node->inputs[i]);
        const td_slot *slot = td_input_slot(node, i);
        if (!input)
            continue;
        found.unsized |= !input->constant && (!input->sized || (slot->flags & TD_SIZING));
        found.offsets |= input->levels && !input->constant;
        found.ragged |= input->levels > 0;
        found.needs_offsets |= input->levels && slot->kinds && !(slot->kinds & TD_ONLY(TD_DENSE));
    }
    for (size_t i = 0; i < node->output_count; i++)
        found.unsized_seed |= seeds[i] && !seeds[i]->sized;
    return found;
}

static void add_gradients(sweep *pass, const td_node *node, td_value *const *gradients) {
    for (size_t i = 0; i < td_node_operand_count(node); i++)
        if (gradients[i] && wants_gradient(pass, node, i))
            add_gradient(pass, node->inputs[i], gradients[i]);
}

/* Offsets that only pass through a node make no difference to its gradients, and without them it
 * can be planned. So a table that is indexed by ragged ids still gets a row-sparse gradient. */
static void differentiate_without_offsets(sweep *pass, const td_node *node,
                                          td_value *const *seeds) {
    td_builder *builder = pass->builder;
    size_t first_node = builder->graph.node_count, count = td_node_operand_count(node);
    td_value **operands = td_build_alloc(builder, count + node->output_count, sizeof(td_value *));
    for (size_t i = 0; i < count; i++) {
        td_value *operand = td_value_current(node->inputs[i]);
        operands[i] = operand && operand->levels ? without_offsets(builder, operand) : operand;
    }
    td_emit_again(builder, node, operands, operands + count);
    sweep_back(pass, first_node, operands + count, seeds, node->output_count);
}

/* An op on quantized integers that also takes floats has the gradients that it has on those. */
static void differentiate_as_floats(sweep *pass, const td_node *node, td_value *const *seeds,
                                    td_dtype quantized) {
    td_builder *builder = pass->builder;
    size_t first_node = builder->graph.node_count, count = td_node_operand_count(node);
    td_value **operands = td_build_alloc(builder, count + node->output_count, sizeof(td_value *));
    for (size_t i = 0; i < count; i++) {
        operands[i] = td_value_current(node->inputs[i]);
        if (operands[i] && operands[i]->dtype == quantized && td_gradient_enters(node, i))
            operands[i] = td_cast(builder, operands[i], TD_FLOAT32);
    }
    td_emit_again(builder, node, operands, operands + count);
    sweep_back(pass, first_node, operands + count, seeds, node->output_count);
}

/* The layer's kernel keeps none of what the gradient needs. Its parts take its place in the forward
 * pass too, so that it is not computed twice. */
static void differentiate_in_parts(sweep *pass, const td_node *node, td_value *const *seeds) {
    td_builder *builder = pass->builder;
    size_t first_node = builder->graph.node_count;
    td_node parts = *node;
    parts.op = td_op_find("RecurrentParts");
    td_value **outputs = td_build_alloc(builder, node->output_count, sizeof(td_value *));
    td_emit_again(builder, &parts, node->inputs, outputs);
    sweep_back(pass, first_node, outputs, seeds, node->output_count);
    for (size_t i = 0; i < node->output_count; i++)
        if (node->outputs[i]) {
            adjoint whole = *adjoint_of(pass, node->outputs[i]);
            td_value_replace(node->outputs[i], outputs[i]);
            *adjoint_of(pass, outputs[i]) = whole;
        }
}

/* False unless the node ends a function that has a better gradient than its parts give. */
static bool differentiate_composite(sweep *pass, const td_node *node, td_value *seed) {
    td_partial partials[TD_MOST_PARTIALS] = {0};
    if (!td_composite_gradient(pass->builder, node, seed, partials))
        return false;
    for (size_t i = 0; i < TD_MOST_PARTIALS && partials[i].value; i++)
        if (adjoint_of(pass, partials[i].value)->active)
            add_gradient(pass, partials[i].value, partials[i].gradient);
    return true;
}

typedef struct {
    const td_node *node;
    const td_loaded_graph *branch;
    const bool *wanted;
    td_value *const *seeds;
} branch_check;

static td_value *parameter_like(td_builder *builder, const td_value *value) {
    td_tensor type = td_value_type(value);
    return td_parameter(builder, value->sized ? &type : NULL);
}

static void differentiate_branch(td_builder *builder, void *context) {
    const branch_check *work = context;
    size_t first = work->node->input_count + work->branch->first_capture;
    size_t count = work->branch->capture_count, result_count = work->node->output_count;
    td_value **captures = td_build_alloc(builder, count + (2 * result_count), sizeof(td_value *));
    td_value **results = captures + count, **seeds = results + result_count;
    sweep pass = {.builder = builder, .looks_ahead = true};
    for (size_t i = 0; i < count; i++) {
        const td_value *outer = td_value_current(work->node->inputs[first + i]);
        bool wanted = work->wanted[first + i];
        captures[i] = outer->constant && !wanted ? td_constant(builder, outer->constant)
                                                 : parameter_like(builder, outer);
        adjoint_of(&pass, captures[i])->active = wanted;
    }
    td_inline(builder, work->branch, NULL, 0, captures, results, result_count);
    for (size_t i = 0; i < result_count; i++)
        seeds[i] = work->seeds[i] ? parameter_like(builder, results[i]) : NULL;
    sweep_back(&pass, 0, results, seeds, result_count);
}

/* An If is differentiated only when it runs, so an op without a gradient in a rare branch could
 * fail a step late in training. To find it now, this differentiates each branch in a scratch
 * builder. Any other failure is ignored, since it may be the reason why that branch is not taken.
 * An If whose condition is fed is not checked, since the client may never choose the other branch.
 */
static void check_branches(td_builder *builder, const td_node *node, const bool *wanted,
                           td_value *const *seeds) {
    if (!td_node_is(node, "If") || !td_value_current(node->inputs[0])->producer)
        return;
    for (const td_attr *attr = node->attrs; attr->name; attr++) {
        td_builder scratch;
        td_builder_init(&scratch, builder->job);
        scratch.emitted = builder->emitted;
        td_status status = td_build(&scratch, differentiate_branch,
                                    &(branch_check){node, td_graph_of(attr), wanted, seeds});
        builder->emitted = scratch.emitted;
        td_builder_clear(&scratch);
        td_build_check(builder, status == TD_UNSUPPORTED ? status : td_job_poll(builder->job));
    }
}

/* False unless the node reads a part of a source whose gradient stays sparse. */
static bool differentiate_part(sweep *pass, const td_node *node, td_value *seed) {
    td_value *source = sparse_source_of(pass, node, 0);
    if (!source || !seed)
        return false;
    if (td_node_is(node, "StridedRead") && td_shape_count(&seed->shape) == 0)
        return true;
    td_value *term = td_gradient_of_part(pass->builder, node, seed);
    if (term)
        add_sparse_term(pass, source, term);
    return term != NULL;
}

static void differentiate_later(sweep *pass, const td_node *node, td_value *const *seeds) {
    td_builder *builder = pass->builder;
    size_t count = td_node_operand_count(node);
    td_value **gradients = td_build_alloc(builder, count, sizeof(td_value *));
    bool *wanted = td_build_alloc(builder, 2 * count, sizeof *wanted), *sparse = wanted + count;
    for (size_t i = 0; i < count; i++) {
        wanted[i] = wants_gradient(pass, node, i);
        sparse[i] = sparse_source_of(pass, node, i) != NULL;
    }
    if (pass->looks_ahead)
        check_branches(builder, node, wanted, seeds);
    td_emit_replay(builder, node, wanted, sparse, seeds, gradients);
    for (size_t i = 0; i < count; i++) {
        if (sparse[i])
            add_sparse_term(pass, sparse_source_of(pass, node, i), gradients[i]);
        else if (wanted[i])
            add_gradient(pass, node->inputs[i], gradients[i]);
    }
}

static void differentiate_node(sweep *pass, const td_node *node, td_value *const *seeds) {
    td_builder *builder = pass->builder;
    if (td_node_is(node, "RecurrentLayer")) {
        differentiate_in_parts(pass, node, seeds);
        return;
    }
    const td_op *op = node->op;
    if (td_backward_rule_of(op)) {
        differentiate_later(pass, node, seeds);
        return;
    }
    obstacles found = find_obstacles(node, seeds);
    bool is_view = (op->flags & TD_OP_VIEW) != 0;
    bool is_deferred = found.unsized || (found.offsets && !op->gradient) || found.unsized_seed;
    bool has_gradient =
        op->gradient || (is_deferred && (op->expand || (found.unsized && !op->run)));
    if (!has_gradient)
        td_build_fail(builder, TD_UNSUPPORTED, "%s has no gradient", op->name);

    if (found.ragged && !found.needs_offsets && !found.unsized && !is_view && !op->run) {
        differentiate_without_offsets(pass, node, seeds);
        return;
    }
    td_dtype quantized = quantized_input_dtype(pass, node);
    bool takes_integers = td_node_is(node, "Cast") || td_node_is(node, "CastNibbles") ||
                          td_slot_is_quantized(&op->inputs[0]);
    if (!is_deferred && quantized != TD_NO_DTYPE && !takes_integers && !is_view) {
        differentiate_as_floats(pass, node, seeds, quantized);
        return;
    }
    if (is_deferred) {
        differentiate_later(pass, node, seeds);
        return;
    }
    if (differentiate_composite(pass, node, seeds[0]) || differentiate_part(pass, node, seeds[0]))
        return;
    td_value **gradients = td_build_alloc(builder, td_node_operand_count(node), sizeof(td_value *));
    op->gradient(builder, node, seeds, gradients);
    add_gradients(pass, node, gradients);
}

/* Whether the node only rearranges half-precision elements. A float32 gradient passes through such
 * a node without being rounded to a half. It is a sum over the batch, which may be out of a half's
 * range although the mean is not. */
static bool only_moves_halves(const td_node *node) {
    const td_value *output = node->outputs[0];
    return output && output->sized && td_dtype_in(output->dtype, TD_HALVES) &&
           ((node->op->flags & TD_OP_VIEW) || td_node_is(node, "Transpose") ||
            td_node_is(node, "StridedRead") || td_node_is(node, "Concat"));
}

static void visit(sweep *pass, td_node *node) {
    td_builder *builder = pass->builder;
    bool seeded = false;
    for (size_t i = 0; i < node->output_count; i++)
        seeded |= node->outputs[i] && adjoint_of(pass, node->outputs[i])->gradient;
    if (!seeded)
        return;
    builder->origin = node->origin; /* Errors and profiles name the forward node. */
    builder->blamed = node;
    builder->blamed_inputs = node->inputs;
    td_value **seeds = td_build_alloc(builder, node->output_count, sizeof(td_value *));
    if (only_moves_halves(node) && td_node_is_static(node))
        seeds[0] = adjoint_of(pass, node->outputs[0])->gradient;
    else
        for (size_t i = 0; i < node->output_count; i++)
            seeds[i] = gradient_of(pass, node->outputs[i]);
    differentiate_node(pass, node, seeds);
}

/* Takes the seeds back through the nodes from `first_node` on. */
static void sweep_back(sweep *pass, size_t first_node, td_value *const *results,
                       td_value *const *seeds, size_t count) {
    td_builder *builder = pass->builder;
    const td_node *origin = builder->origin, *blamed = builder->blamed;
    td_value *const *blamed_inputs = builder->blamed_inputs;
    size_t end = builder->graph.node_count;
    for (size_t i = first_node; i < end; i++)
        mark_active(pass, builder->graph.nodes[i]);
    for (size_t i = 0; i < count; i++)
        if (seeds[i] && adjoint_of(pass, results[i])->active)
            add_gradient(pass, results[i], seeds[i]);
    for (size_t i = end; i-- > first_node;)
        visit(pass, builder->graph.nodes[i]);
    builder->origin = origin;
    builder->blamed = blamed;
    builder->blamed_inputs = blamed_inputs;
}

static td_value *gradient_of_source(sweep *pass, td_value *source, bool widens_halves) {
    adjoint found = *adjoint_of(pass, source);
    if (found.stays_sparse && found.gradient) {
        if (source->sized)
            found.gradient = td_cast(pass->builder, found.gradient,
                                     td_summing_dtype(td_gradient_dtype(source->dtype)));
        return td_add_sparsely(pass->builder, found.sparse_terms, found.gradient);
    }
    if (found.stays_sparse)
        return found.sparse_terms;
    if (found.gradient && widens_halves)
        return td_cast(pass->builder, found.gradient, td_summing_dtype(source->dtype));
    return gradient_of(pass, source);
}

void td_differentiate(td_builder *builder, const td_differentiation *task) {
    sweep pass = {.builder = builder, .looks_ahead = task->looks_ahead};
    for (size_t i = 0; i < task->source_count; i++)
        if (task->sources[i])
            *adjoint_of(&pass, task->sources[i]) =
                (adjoint){.active = true, .stays_sparse = task->sparse && task->sparse[i]};
    sweep_back(&pass, 0, task->results, task->seeds, task->result_count);
    for (size_t i = 0; i < task->source_count; i++) {
        td_value *source = task->sources[i];
        task->gradients[i] = source ? gradient_of_source(&pass, source, task->widens_halves) : NULL;
    }
}
