#include "compute/graph/builder/branches.h"

#include "compute/graph/builder/driver.h"

typedef struct {
    const td_node *node;
    const td_loaded_graph *branch;
    void (*visit)(td_builder *scratch, void *context);
    void *context;
} branch_visit;

static td_value *stand_in_for(td_builder *scratch, const td_value *outer) {
    if (!outer)
        return NULL;
    td_tensor type = td_value_type(outer);
    td_value *value = outer->constant ? td_constant(scratch, outer->constant)
                                      : td_parameter(scratch, outer->sized ? &type : NULL);
    value->name = outer->name;
    return value;
}

static void emit_and_visit(td_builder *scratch, void *context) {
    const branch_visit *work = context;
    const td_loaded_graph *branch = work->branch;
    td_value *const *captured =
        work->node->inputs + work->node->input_count + branch->first_capture;
    td_value **captures = td_build_alloc(scratch, branch->capture_count, sizeof(td_value *));
    td_value **outputs = td_build_alloc(scratch, branch->ir.output_count, sizeof(td_value *));
    for (size_t i = 0; i < branch->capture_count; i++)
        captures[i] = stand_in_for(scratch, captured[i]);
    /* From a constant state, random numbers would fold, and could decide a shape. */
    scratch->random = td_parameter(scratch, &(td_tensor){.dtype = TD_INT64, .shape = TD_SHAPE(2)});
    td_inline(scratch, branch, NULL, 0, captures, outputs, branch->ir.output_count);
    td_set_outputs(scratch, outputs, branch->ir.output_count);
    work->visit(scratch, work->context);
}

bool td_visit_branch(td_builder *builder, const td_node *node, const td_loaded_graph *branch,
                     void (*visit)(td_builder *scratch, void *context), void *context) {
    td_builder scratch;
    td_builder_init(&scratch, builder->job);
    scratch.target = builder->target;
    scratch.depth = builder->depth;
    scratch.emitted = builder->emitted; /* One limit bounds the work for all nested branches. */
    td_status status =
        td_build(&scratch, emit_and_visit, &(branch_visit){node, branch, visit, context});
    builder->emitted = scratch.emitted;
    td_builder_clear(&scratch);
    td_build_check(builder, td_job_poll(builder->job));
    return status == TD_OK;
}

/* The type of a branch's output, which is TD_NO_DTYPE unless it is sized and dense. */
typedef struct {
    td_dtype dtype;
    td_shape shape;
} output_type;

static void note_output_types(td_builder *scratch, void *context) {
    output_type *types = context;
    const td_graph *graph = &scratch->graph;
    bool may_be_sparse = false; /* Passes can make any row-sparse value an output. */
    for (size_t i = 0; i < graph->node_count; i++)
        may_be_sparse |= td_node_is(graph->nodes[i], "FromRows");
    for (size_t i = 0; i < graph->output_count; i++) {
        const td_value *output = graph->outputs[i];
        bool is_dense = output && output->sized && output->levels == 0 && !may_be_sparse;
        types[i] = is_dense ? (output_type){output->dtype, output->shape}
                            : (output_type){.dtype = TD_NO_DTYPE};
    }
}

/* NULL if the branch cannot be emitted. */
static const output_type *output_types(td_builder *builder, const td_node *node, const char *name) {
    output_type *types = td_build_alloc(builder, node->output_count, sizeof *types);
    const td_loaded_graph *branch = td_attr_graph(node->attrs, name);
    return td_visit_branch(builder, node, branch, note_output_types, types) ? types : NULL;
}

void td_size_by_branches(td_builder *builder, const td_node *node) {
    const output_type *one = output_types(builder, node, "then_branch");
    const output_type *other = one ? output_types(builder, node, "else_branch") : NULL;
    for (size_t i = 0; other && i < node->output_count; i++) {
        td_value *output = node->outputs[i];
        if (!output || one[i].dtype == TD_NO_DTYPE || one[i].dtype != other[i].dtype ||
            !td_shape_equal(&one[i].shape, &other[i].shape))
            continue;
        output->sized = true;
        output->dtype = one[i].dtype;
        output->shape = one[i].shape;
    }
}

const td_loaded_graph *td_inlined_graph(const td_node *node, const td_value *condition) {
    if (td_node_is(node, "Call")) {
        const td_loaded_graph *function = td_attr_graph(node->attrs, "function");
        bool fits = node->input_count <= function->ir.input_count &&
                    node->output_count <= function->ir.output_count;
        return fits ? function : NULL;
    }
    const td_tensor *flag = td_node_is(node, "If") && condition ? condition->constant : NULL;
    if (!flag || flag->dtype != TD_BOOL || td_tensor_count(flag) != 1)
        return NULL;
    return td_attr_graph(node->attrs, td_tensor_int(flag, 0) ? "then_branch" : "else_branch");
}
