/* Checks a graph when it is loaded, by planning it for made-up sizes.
 *
 * Shape rules know only numbers. So a graph with free sizes is planned twice, with all of them
 * small and then all large. It is refused only if both attempts fail in the same words, and no
 * odder choice of sizes changes that. The same plans tell which sizes of the outputs are fixed,
 * and in which format each weight is read. */
#include "compute/core/schema.h"
#include "compute/exec/models/model_state.h"
#include "compute/graph/builder/driver.h"
#include "compute/plan/compile.h"

#include <string.h>

/* A free size is `first`, plus `stride` for each axis of the inputs before its symbol's first. */
typedef struct {
    int64_t first, stride;
} sizing;

#define DISTINCT_SIZES 200

static const sizing small_sizes = {3}, large_sizes = {224};

/* What those two miss: broadcasts and squeezes, sizes that must differ, and long slices. */
static const sizing odd_sizes[] = {{1}, {2, 1}, {DISTINCT_SIZES + 1, -1}, {1680}};

typedef struct {
    td_model *model;
    sizing sizes;
    bool finds_formats;
    bool doubts_scalars; /* a loose input of rank 0 is of an unknown shape */
    td_plan_order order;
    td_builder builder;
    td_status status;
    td_error error;
    td_format *formats; /* by a variable's id: the one that all its readers want, or TD_PLAIN */
} probe;

td_status td_made_up_offsets(td_job *job, int levels, int64_t segments, td_tensor **lod) {
    td_tensor *offsets[TD_MAX_LEVELS];
    TD_TRY(td_tensor_create(job, TD_INT64, &TD_SHAPE(segments + 1), &offsets[0]));
    memset(offsets[0]->data, 0, td_tensor_bytes(offsets[0]));
    for (int level = 1; level < levels; level++)
        offsets[level] = offsets[0];
    td_status status = td_tensor_array(job, TD_INT64, offsets, (size_t)levels, lod);
    td_tensor_release(offsets[0]);
    return status;
}

static int64_t free_size(const probe *p, size_t input, int axis) {
    size_t place = p->model->first_of_symbol[(input * TD_MAX_RANK) + (size_t)axis];
    return p->sizes.first + (p->sizes.stride * (int64_t)(place % DISTINCT_SIZES));
}

static bool is_loose_scalar(const td_port *port) {
    return port->loose && port->has_shape && port->shape.rank == 0;
}

static td_tensor *made_up_input(td_builder *builder, const probe *p, size_t input) {
    const td_port *port = &p->model->loaded.graph.desc->inputs[input];
    if (port->dtype == TD_NO_DTYPE || !port->has_shape || port->is_array)
        return NULL;
    if (p->doubts_scalars && is_loose_scalar(port))
        return NULL;
    if (port->lod_level < 0 || port->lod_level > (port->shape.rank ? TD_MAX_LEVELS : 0))
        td_build_fail(builder, TD_INVALID_ARGUMENT, "input '%s' cannot have %d ragged levels",
                      port->name, port->lod_level);
    td_tensor *type = td_build_alloc(builder, 1, sizeof *type);
    *type = (td_tensor){.dtype = port->dtype, .shape = port->shape, .levels = port->lod_level};
    for (int axis = 0; axis < type->shape.rank; axis++)
        if (type->shape.sizes[axis] == TD_FREE_SIZE)
            type->shape.sizes[axis] = free_size(p, input, axis);
    td_build_check(builder, td_shape_check(&type->shape, builder->error));
    if (type->levels) {
        type->kind = TD_RAGGED;
        td_build_check(builder,
                       td_made_up_offsets(builder->job, type->levels, p->sizes.first, &type->lod));
        td_builder_hold(builder, type->lod);
    }
    return type;
}

static td_format format_for_all(td_builder *builder, const td_value *value) {
    td_format format = td_wanted_format(builder, value->uses[0]);
    for (size_t i = 1; i < value->use_count && format != TD_PLAIN; i++)
        if (td_wanted_format(builder, value->uses[i]) != format)
            return TD_PLAIN;
    return value->is_output ? TD_PLAIN : format;
}

static void find_formats(td_builder *builder, probe *p) {
    const td_loaded_graph *source = &p->model->loaded.graph;
    p->formats = td_build_alloc(builder, source->ir.value_count, sizeof(td_format));
    for (size_t i = 0; i < builder->graph.node_count; i++) {
        const td_node *node = builder->graph.nodes[i];
        for (size_t k = 0; k < node->input_count; k++) {
            const td_value *input = node->inputs[k];
            if (!input || !input->constant || !input->name || input->uses[0].node != node)
                continue;
            const td_variable *variable = td_scope_find(p->model->variables, input->name);
            const td_value *declared = td_map_get(&source->names, input->name);
            if (variable && variable->value == input->constant)
                p->formats[declared->id] = format_for_all(builder, input);
        }
    }
}

/* For clients' patterns, which may ask for a dtype. */
static void note_dtypes(const td_loaded_graph *graph, td_value *const *values) {
    td_value *value = NULL;
    for (size_t at = 0; (value = td_map_next(&graph->names, &at));)
        if (values[value->id])
            value->dtype = values[value->id]->dtype;
}

static void build(td_builder *builder, void *context) {
    probe *p = context;
    const td_loaded_graph *graph = &p->model->loaded.graph;
    td_plan_order *order = &p->order;
    *order = (td_plan_order){
        .model = p->model,
        .arguments = td_build_alloc(builder, td_argument_count(graph), sizeof(td_argument)),
        .unsized_if_absent = true,
        .fetches = (const td_value **)graph->ir.outputs,
        .fetch_count = graph->ir.output_count,
    };
    for (size_t i = 0; i < graph->ir.input_count; i++)
        order->arguments[i].tensor = made_up_input(builder, p, i);
    for (size_t i = 0; i < graph->variable_count; i++) {
        const td_value *variable = graph->variables[i];
        td_tensor *value = td_scope_find(p->model->variables, variable->name)->value;
        if (p->model->is_updated[variable->id] || value->kind == TD_RAGGED)
            order->arguments[variable->id].tensor = value;
    }
    td_tensor state = {.dtype = TD_INT64, .shape = TD_SHAPE(2)};
    order->arguments[td_argument_count(graph) - 1].tensor = &state;
    td_model_emit(builder, order);
    if (!p->finds_formats)
        return;
    note_dtypes(graph, order->values);
    td_compile_rewrite(builder, td_model_is_optimized(p->model));
    find_formats(builder, p);
}

static void attempt(td_job *job, probe *p) {
    td_builder_init(&p->builder, job);
    p->status = td_build(&p->builder, build, p);
    if (p->status != TD_OK)
        p->error = job->error;
}

static bool has_free_sizes(const td_graph_desc *desc) {
    for (size_t i = 0; i < desc->input_count; i++) {
        if (desc->inputs[i].lod_level)
            return true;
        for (int axis = 0; axis < desc->inputs[i].shape.rank; axis++)
            if (desc->inputs[i].shape.sizes[axis] == TD_FREE_SIZE)
                return true;
    }
    return false;
}

static size_t complaint_length(const td_error *error) {
    const char *inputs = strstr(error->message, TD_INPUTS_HEADING);
    return inputs ? (size_t)(inputs - error->message) : strlen(error->message);
}

static bool fail_alike(const probe *small, const probe *large) {
    if (small->status != TD_INVALID_ARGUMENT)
        return small->status != TD_OK;
    size_t length = complaint_length(&small->error);
    return large->status == small->status && complaint_length(&large->error) == length &&
           memcmp(small->error.message, large->error.message, length) == 0;
}

/* How many of the graph's values were emitted. */
static size_t progress(const probe *p) {
    size_t count = 0;
    for (size_t id = 0; p->order.values && id < p->model->loaded.graph.ir.value_count; id++)
        count += p->order.values[id] != NULL;
    return count;
}

/* Whether other sizes get past the node that failed, or at least change its complaint. */
static bool depends_on_sizes(td_job *job, const probe *failed) {
    bool depends = false;
    for (size_t i = 0; i < TD_COUNT_OF(odd_sizes) && !depends; i++) {
        probe odd = {failed->model, odd_sizes[i]};
        attempt(job, &odd);
        size_t reached = progress(&odd), needed = progress(failed);
        depends = reached > needed ||
                  (reached == needed && odd.status == failed->status && !fail_alike(failed, &odd));
        td_builder_clear(&odd.builder);
    }
    return depends;
}

/* Whether it is only inputs of rank 0 that fail, which some exporters declare for any shape. */
static bool depends_on_scalars(td_job *job, const probe *failed) {
    const td_graph_desc *desc = failed->model->loaded.graph.desc;
    bool has_one = false;
    for (size_t i = 0; i < desc->input_count; i++)
        has_one |= is_loose_scalar(&desc->inputs[i]);
    if (!has_one || failed->status != TD_INVALID_ARGUMENT)
        return false;
    probe doubting = {failed->model, small_sizes, .doubts_scalars = true};
    attempt(job, &doubting);
    td_builder_clear(&doubting.builder);
    return doubting.status == TD_OK;
}

static bool contradicts(const td_value *value, const td_port *port) {
    if (!value->sized)
        return false;
    bool differs = value->shape.rank != port->shape.rank;
    for (int axis = 0; axis < port->shape.rank && !differs; axis++)
        differs = port->shape.sizes[axis] != TD_FREE_SIZE &&
                  port->shape.sizes[axis] != value->shape.sizes[axis];
    return differs;
}

/* Whether an output's shape is found by planning: it declares none, or a loose and wrong one. */
static bool is_inferred(const probe *small, const probe *large, size_t output) {
    const td_port *port = &small->model->loaded.graph.desc->outputs[output];
    if (!port->has_shape)
        return true;
    return port->loose && (contradicts(small->builder.graph.outputs[output], port) ||
                           contradicts(large->builder.graph.outputs[output], port));
}

/* Takes out of an inferred port what does not hold for `value`. */
static void loosen(td_port *port, const td_value *value) {
    if (!value->sized || value->shape.rank != port->shape.rank) {
        port->has_shape = false;
        port->shape = (td_shape){0};
    }
    for (int axis = 0; axis < port->shape.rank; axis++)
        if (port->shape.sizes[axis] != value->shape.sizes[axis])
            port->shape.sizes[axis] = TD_FREE_SIZE;
}

/* Loosens the inferred ports by what `p` found. Returns whether one still claims a size. */
static bool loosen_outputs(const probe *small, const probe *large, const probe *p) {
    const td_graph_desc *desc = p->model->loaded.graph.desc;
    bool claims = false;
    for (size_t i = 0; i < desc->output_count; i++) {
        td_port *port = &p->model->outputs[i];
        if (!is_inferred(small, large, i))
            continue;
        if (p->status == TD_OK)
            loosen(port, p->builder.graph.outputs[i]);
        for (int axis = 0; axis < port->shape.rank; axis++)
            claims |= port->shape.sizes[axis] != TD_FREE_SIZE;
    }
    return claims;
}

static void infer_outputs(td_job *job, const probe *small, const probe *large) {
    td_model *model = small->model;
    for (size_t i = 0; i < model->loaded.graph.ir.output_count; i++) {
        td_port *port = &model->outputs[i];
        const td_value *value = small->builder.graph.outputs[i];
        if (value->sized && port->dtype == TD_NO_DTYPE)
            port->dtype = value->dtype;
        if (value->sized && is_inferred(small, large, i)) {
            if (value->shape.rank != port->shape.rank)
                memset((void *)port->symbols, 0, sizeof port->symbols);
            port->has_shape = true;
            port->shape = value->shape;
            port->lod_level = value->levels;
        }
    }
    bool doubtful = small != large && loosen_outputs(small, large, large);
    for (size_t i = 0; i < TD_COUNT_OF(odd_sizes) && doubtful; i++) {
        probe odd = {model, odd_sizes[i]};
        attempt(job, &odd);
        doubtful = loosen_outputs(small, large, &odd);
        td_builder_clear(&odd.builder);
    }
}

/* Each weight's plain copy goes as its packed one comes, so the probes must have let go of them. */
static td_status pack(td_job *job, td_model *model, const td_format *formats) {
    const td_loaded_graph *graph = &model->loaded.graph;
    for (size_t i = 0; i < graph->variable_count; i++) {
        td_variable *variable = td_scope_find(model->variables, graph->variables[i]->name);
        td_format format = formats[graph->variables[i]->id];
        td_placement placement = td_resting_placement(job, variable->value);
        if (format == TD_PLAIN && placement == TD_ON_HOST)
            continue;
        td_tensor *packed = NULL;
        TD_TRY(td_tensor_convert(job, variable->value, format, placement, &packed));
        td_variable_set(variable, packed);
        td_tensor_release(packed);
    }
    return TD_OK;
}

td_status td_model_probe(td_job *job, td_model *model) {
    const td_loaded_graph *graph = &model->loaded.graph;
    probe small = {model, small_sizes, true}, second = {model, large_sizes, true};
    probe *large = has_free_sizes(graph->desc) ? &second : &small;
    attempt(job, &small);
    if (large != &small)
        attempt(job, large);
    bool is_fatal = fail_alike(&small, large) &&
                    (large == &small || !depends_on_sizes(job, &small)) &&
                    !depends_on_scalars(job, &small);
    if (small.status == TD_OK && large->status == TD_OK)
        infer_outputs(job, &small, large);
    if (is_fatal)
        job->error = small.error;
    td_status status = is_fatal ? small.status : td_job_poll(job);

    const probe *usable = large->status == TD_OK ? large : small.status == TD_OK ? &small : NULL;
    td_arena arena = {.account = job->account};
    const td_format *formats = NULL;
    if (status == TD_OK && usable &&
        !(formats = td_arena_copy(&arena, usable->formats, graph->ir.value_count, sizeof(td_format),
                                  &job->error)))
        status = TD_RESOURCE_EXHAUSTED;
    td_builder_clear(&small.builder);
    td_builder_clear(&second.builder);
    if (formats)
        status = pack(job, model, formats);
    td_arena_clear(&arena);
    return status;
}
