#include "compute/autograd/differentiate.h"

#include "compute/autograd/composites.h"
#include "compute/autograd/replay_backward.h"
#include "compute/autograd/running_sum.h"
#include "compute/graph/builder/driver.h"

#include <string.h>

typedef struct {
    bool active;        /* it depends on a source, and may be a float or quantized */
    td_value *gradient; /* the sum so far */
} adjoint;

typedef struct {
    td_builder *builder;
    adjoint *adjoints; /* by value id */
    size_t capacity;
    bool looks_ahead;
} sweep;

static void sweep_back(sweep *s, size_t first_node, td_value *const *results,
                       td_value *const *seeds, size_t count);

/* Valid until the next call. */
static adjoint *adjoint_of(sweep *s, td_value *value) {
    size_t id = td_value_current(value)->id;
    if (id >= s->capacity) {
        size_t capacity = TD_MAX(2 * s->capacity, s->builder->graph.value_count);
        adjoint *grown = td_build_alloc(s->builder, capacity, sizeof *grown);
        if (s->adjoints)
            memcpy(grown, s->adjoints, s->capacity * sizeof *grown);
        s->adjoints = grown;
        s->capacity = capacity;
    }
    return &s->adjoints[id];
}

static const td_slot *input_slot(const td_node *node, size_t position) {
    return &node->op->inputs[td_slot_of(node->op->inputs, node->input_count, position)];
}

static bool may_carry_gradient(const td_slot *slot) {
    return slot->dtypes == 0 || (slot->dtypes & TD_FLOATS) != 0 || td_slot_is_quantized(slot);
}

bool td_gradient_enters(const td_node *node, size_t position) {
    if (position >= node->input_count)
        return position < node->input_count + node->capture_count;
    const td_slot *slot = input_slot(node, position);
    return may_carry_gradient(slot) && !(slot->flags & (TD_NO_GRADIENT | TD_SHAPE_ONLY));
}

static bool wants_gradient(sweep *s, const td_node *node, size_t position) {
    td_value *operand = node->inputs[position];
    return operand && adjoint_of(s, operand)->active && td_gradient_enters(node, position);
}

/* The dtype of an integer input that wants a gradient, or TD_NO_DTYPE. */
static td_dtype quantized_input_dtype(sweep *s, const td_node *node) {
    for (size_t i = 0; i < node->input_count; i++) {
        const td_value *input = td_value_current(node->inputs[i]);
        if (wants_gradient(s, node, i) && input->sized && td_dtype_in(input->dtype, TD_QUANTIZED))
            return input->dtype;
    }
    return TD_NO_DTYPE;
}

static void mark_active(sweep *s, const td_node *node) {
    bool any = false;
    for (size_t i = 0; i < td_node_operand_count(node) && !any; i++)
        any = wants_gradient(s, node, i);
    if (!any || (node->op->flags & (TD_OP_ZERO_GRADIENT | TD_OP_LATE)))
        return;
    td_set carriers = TD_FLOATS;
    if (td_node_is(node, "CastThrough") || quantized_input_dtype(s, node) != TD_NO_DTYPE)
        carriers |= TD_QUANTIZED;
    for (size_t i = 0; i < node->output_count; i++) {
        td_value *output = node->outputs[i];
        const td_slot *slot =
            &node->op->outputs[td_slot_of(node->op->outputs, node->output_count, i)];
        if (output)
            adjoint_of(s, output)->active =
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

static td_value *dense_like(td_builder *builder, td_value *x, const td_value *like) {
    return td_known_to_be(builder, x, like->dtype, like->shape);
}

static void add_gradient(sweep *s, td_value *value, td_value *gradient) {
    td_builder *builder = s->builder;
    value = td_value_current(value);
    td_value *earlier = adjoint_of(s, value)->gradient;
    if (value->sized) {
        if (!gradient->sized || gradient->levels)
            gradient = gradient->sized
                           ? dense_like(builder, gradient, gradient)
                           : td_known_to_be(builder, gradient, td_gradient_dtype(value->dtype),
                                            value->shape);
        gradient = td_sum_to(builder, gradient, value->shape);
    }
    if (earlier && value->sized) {
        earlier = td_cast(builder, earlier, td_summing_dtype(td_gradient_dtype(value->dtype)));
        gradient = td_cast(builder, gradient, earlier->dtype);
    }
    td_value *sum = earlier ? TD_OP(builder, "Add", earlier, gradient) : gradient;
    adjoint_of(s, value)->gradient = sum;
}

static td_value *gradient_of(sweep *s, td_value *value) {
    td_value *gradient = value ? adjoint_of(s, value)->gradient : NULL;
    if (!gradient || !value->sized)
        return gradient;
    return td_cast(s->builder, gradient, td_gradient_dtype(value->dtype));
}

/* What stands between a node and its rule. */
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
        const td_slot *slot = input_slot(node, i);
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

static void add_gradients(sweep *s, const td_node *node, td_value *const *gradients) {
    for (size_t i = 0; i < td_node_operand_count(node); i++)
        if (gradients[i] && wants_gradient(s, node, i))
            add_gradient(s, node->inputs[i], gradients[i]);
}

/* Offsets that only pass through a node make no difference to its gradients, and without them it
 * can be planned. So a table that is indexed by ragged ids still gets a row-sparse gradient. */
static void differentiate_without_offsets(sweep *s, const td_node *node, td_value *const *seeds) {
    td_builder *builder = s->builder;
    size_t first_node = builder->graph.node_count, count = td_node_operand_count(node);
    td_value **operands = td_build_alloc(builder, count + node->output_count, sizeof(td_value *));
    for (size_t i = 0; i < count; i++) {
        td_value *operand = td_value_current(node->inputs[i]);
        operands[i] = operand && operand->levels ? dense_like(builder, operand, operand) : operand;
    }
    td_emit_again(builder, node, operands, operands + count);
    sweep_back(s, first_node, operands + count, seeds, node->output_count);
}

/* An op on quantized integers has the gradients of the same op on floats. */
static void differentiate_as_floats(sweep *s, const td_node *node, td_value *const *seeds,
                                    td_dtype quantized) {
    td_builder *builder = s->builder;
    size_t first_node = builder->graph.node_count, count = td_node_operand_count(node);
    td_value **operands = td_build_alloc(builder, count + node->output_count, sizeof(td_value *));
    for (size_t i = 0; i < count; i++) {
        operands[i] = td_value_current(node->inputs[i]);
        if (operands[i] && operands[i]->dtype == quantized && td_gradient_enters(node, i))
            operands[i] = td_cast(builder, operands[i], TD_FLOAT32);
    }
    td_emit_again(builder, node, operands, operands + count);
    sweep_back(s, first_node, operands + count, seeds, node->output_count);
}

/* False unless the node ends a function that has a better gradient than its parts give. */
static bool differentiate_composite(sweep *s, const td_node *node, td_value *seed) {
    td_partial partials[TD_MOST_PARTIALS] = {0};
    if (!td_composite_gradient(s->builder, node, seed, partials))
        return false;
    for (size_t i = 0; i < TD_MOST_PARTIALS && partials[i].value; i++)
        if (adjoint_of(s, partials[i].value)->active)
            add_gradient(s, partials[i].value, partials[i].gradient);
    return true;
}

typedef struct {
    const td_node *node;
    const td_loaded_graph *branch;
    const bool *wanted;
    td_value *const *seeds;
} rehearsal;

static td_value *parameter_like(td_builder *builder, const td_value *value) {
    td_tensor type = td_value_type(value);
    return td_parameter(builder, value->sized ? &type : NULL);
}

static void differentiate_branch(td_builder *builder, void *context) {
    const rehearsal *work = context;
    size_t first = work->node->input_count + work->branch->first_capture;
    size_t count = work->branch->capture_count, result_count = work->node->output_count;
    td_value **captures = td_build_alloc(builder, count + (2 * result_count), sizeof(td_value *));
    td_value **results = captures + count, **seeds = results + result_count;
    sweep s = {.builder = builder, .looks_ahead = true};
    for (size_t i = 0; i < count; i++) {
        const td_value *outer = td_value_current(work->node->inputs[first + i]);
        bool wanted = work->wanted[first + i];
        captures[i] = outer->constant && !wanted ? td_constant(builder, outer->constant)
                                                 : parameter_like(builder, outer);
        adjoint_of(&s, captures[i])->active = wanted;
    }
    td_inline(builder, work->branch, NULL, 0, captures, results, result_count);
    for (size_t i = 0; i < result_count; i++)
        seeds[i] = work->seeds[i] ? parameter_like(builder, results[i]) : NULL;
    sweep_back(&s, 0, results, seeds, result_count);
}

/* Differentiates each branch of an If aside. Other faults may be why a branch is not taken, so they
 * are left to the run that takes it; as is all of an If whose condition the client feeds. */
static void check_branches(td_builder *builder, const td_node *node, const bool *wanted,
                           td_value *const *seeds) {
    if (!td_node_is(node, "If") || !td_value_current(node->inputs[0])->producer)
        return;
    for (const td_attr *attr = node->attrs; attr->name; attr++) {
        td_builder aside;
        td_builder_init(&aside, builder->job);
        aside.emitted = builder->emitted;
        td_status status = td_build(&aside, differentiate_branch,
                                    &(rehearsal){node, td_graph_of(attr), wanted, seeds});
        builder->emitted = aside.emitted;
        td_builder_clear(&aside);
        td_build_check(builder, status == TD_UNSUPPORTED ? status : td_job_poll(builder->job));
    }
}

static void differentiate_node(sweep *s, const td_node *node, td_value *const *seeds) {
    td_builder *builder = s->builder;
    const td_op *op = node->op;
    size_t count = td_node_operand_count(node);
    td_value **gradients = td_build_alloc(builder, count, sizeof(td_value *));
    obstacles found = find_obstacles(node, seeds);
    bool is_view = (op->flags & TD_OP_VIEW) != 0;
    bool waits = found.unsized || (found.offsets && !op->gradient) || found.unsized_seed;
    bool possible = op->gradient || (waits && (op->expand || (found.unsized && !op->run)));
    if (!possible)
        td_build_fail(builder, TD_UNSUPPORTED, "%s has no gradient", op->name);

    if (found.ragged && !found.needs_offsets && !found.unsized && !is_view && !op->run) {
        differentiate_without_offsets(s, node, seeds);
        return;
    }
    td_dtype quantized = quantized_input_dtype(s, node);
    if (!waits && quantized != TD_NO_DTYPE && !td_node_is(node, "Cast") && !is_view) {
        differentiate_as_floats(s, node, seeds, quantized);
        return;
    }
    if (!waits && differentiate_composite(s, node, seeds[0]))
        return;
    if (waits) {
        bool *wanted = td_build_alloc(builder, count, sizeof *wanted);
        for (size_t i = 0; i < count; i++)
            wanted[i] = wants_gradient(s, node, i);
        if (s->looks_ahead)
            check_branches(builder, node, wanted, seeds);
        td_emit_replay(builder, node, wanted, seeds, gradients);
    } else {
        op->gradient(builder, node, seeds, gradients);
    }
    add_gradients(s, node, gradients);
}

/* A gradient that is float32 already stays so through these, on its way to a half parameter. It is
 * summed over a batch, and so may be out of a half's range although its mean is not. */
static bool only_moves_halves(const td_node *node) {
    const td_value *output = node->outputs[0];
    return output && output->sized && td_dtype_in(output->dtype, TD_HALVES) &&
           ((node->op->flags & TD_OP_VIEW) || td_node_is(node, "Transpose") ||
            td_node_is(node, "StridedRead") || td_node_is(node, "Concat"));
}

static void visit(sweep *s, td_node *node) {
    td_builder *builder = s->builder;
    bool seeded = false;
    for (size_t i = 0; i < node->output_count; i++)
        seeded |= node->outputs[i] && adjoint_of(s, node->outputs[i])->gradient;
    if (!seeded)
        return;
    builder->origin = node->origin;
    builder->blamed = node;
    builder->blamed_inputs = node->inputs;
    td_value **seeds = td_build_alloc(builder, node->output_count, sizeof(td_value *));
    if (only_moves_halves(node) && td_node_is_static(node))
        seeds[0] = adjoint_of(s, node->outputs[0])->gradient;
    else
        for (size_t i = 0; i < node->output_count; i++)
            seeds[i] = gradient_of(s, node->outputs[i]);
    differentiate_node(s, node, seeds);
}

/* Takes the seeds back through the nodes from `first_node` on. */
static void sweep_back(sweep *s, size_t first_node, td_value *const *results,
                       td_value *const *seeds, size_t count) {
    td_builder *builder = s->builder;
    const td_node *origin = builder->origin, *blamed = builder->blamed;
    td_value *const *blamed_inputs = builder->blamed_inputs;
    size_t end = builder->graph.node_count;
    for (size_t i = first_node; i < end; i++)
        mark_active(s, builder->graph.nodes[i]);
    for (size_t i = 0; i < count; i++)
        if (seeds[i] && adjoint_of(s, results[i])->active)
            add_gradient(s, results[i], seeds[i]);
    for (size_t i = end; i-- > first_node;)
        visit(s, builder->graph.nodes[i]);
    builder->origin = origin;
    builder->blamed = blamed;
    builder->blamed_inputs = blamed_inputs;
}

void td_differentiate(td_builder *builder, const td_differentiation *task) {
    sweep s = {.builder = builder, .looks_ahead = task->looks_ahead};
    for (size_t i = 0; i < task->source_count; i++)
        if (task->sources[i])
            adjoint_of(&s, task->sources[i])->active = true;
    sweep_back(&s, 0, task->results, task->seeds, task->result_count);
    for (size_t i = 0; i < task->source_count; i++) {
        td_value *source = task->sources[i];
        td_value *gradient = source ? adjoint_of(&s, source)->gradient : NULL;
        task->gradients[i] = gradient && task->widens_halves
                                 ? td_cast(builder, gradient, td_summing_dtype(source->dtype))
                                 : gradient_of(&s, source);
    }
}
