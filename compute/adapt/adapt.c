#include "compute/adapt/adapt.h"

#include "compute/adapt/adapters.h"
#include "compute/adapt/module_name.h"
#include "compute/ops/math/philox.h"
#include "protocol/base/glob.h"

#include <math.h>
#include <string.h>

enum { ELEMENTS_PER_POLL = 1 << 16 };

/* Layers that share a weight share its adapter. */
typedef struct {
    const char *module;
    const td_layer *layer; /* the first of them */
    bool is_wanted;
    const char *a, *b; /* NULL until they are made */
} adapter;

typedef struct {
    td_draft *draft;
    td_arena *arena;
    td_error *error;
    const td_adapt_options *options;
    td_layers layers;
    adapter **adapters; /* by weight number */
    td_map by_module;
    bool *has_matched; /* by glob */
    const char **added;
    size_t added_count;
} adaptation;

/* ---- Choosing the layers ---- */

static bool matches(const char *glob, const td_layer *layer, const char *module) {
    const char *node = layer->product->name;
    return td_glob_matches(glob, module) || td_glob_matches(glob, layer->weight->name) ||
           (node && td_glob_matches(glob, node));
}

static td_status note_if_targeted(const adaptation *state, const td_layer *layer,
                                  const char *module) {
    const td_strings globs = state->options->targets;
    adapter *own = state->adapters[layer->weight_number];
    if (!globs.items) {
        own->is_wanted |= !layer->makes_logits && !layer->reads_buffer;
        return TD_OK;
    }
    for (size_t i = 0; i < globs.count; i++) {
        if (matches(globs.items[i], layer, module))
            own->is_wanted = state->has_matched[i] = true;
        TD_TRY(td_job_poll(state->draft->job));
    }
    return TD_OK;
}

/* The branches of a merged decoder may each have a copy of a module's weight. */
static bool is_copy_of(const td_layer *layer, const td_layer *other) {
    return layer->graph != other->graph && layer->inputs == other->inputs &&
           layer->outputs == other->outputs;
}

static td_status assign_adapter(adaptation *state, const td_layer *layer, const char *module) {
    adapter **own = &state->adapters[layer->weight_number];
    adapter *namesake = td_map_get(&state->by_module, module);
    if (!*own && namesake && is_copy_of(layer, namesake->layer))
        *own = namesake;
    if (*own)
        return TD_OK;
    *own = td_arena_copy(state->arena, &(adapter){module, layer}, 1, sizeof(adapter), state->error);
    return *own ? td_map_put(&state->by_module, module, *own, state->error) : TD_RESOURCE_EXHAUSTED;
}

static td_status choose_layers(adaptation *state) {
    for (size_t i = 0; i < state->layers.count; i++) {
        const td_layer *layer = &state->layers.items[i];
        const char *origin = td_draft_origin(state->draft, layer->weight->name);
        const char *module = td_module_name(layer, origin, state->arena, state->error);
        if (!module)
            return TD_RESOURCE_EXHAUSTED;
        TD_TRY(assign_adapter(state, layer, module));
        TD_TRY(note_if_targeted(state, layer, module));
        TD_TRY(td_job_poll(state->draft->job));
    }
    if (state->layers.count == 0)
        return TD_FAIL(state->error, TD_NOT_FOUND, "the graph has no product with a weight matrix");
    const adapter *first = state->adapters[state->layers.items[0].weight_number];
    for (size_t i = 0; i < state->options->targets.count; i++)
        if (!state->has_matched[i])
            return TD_FAIL(state->error, TD_NOT_FOUND,
                           "targets: \"%.200s\" matches no product with a weight matrix; the first "
                           "of those is \"%.200s\"",
                           state->options->targets.items[i], first->module);
    return TD_OK;
}

/* ---- Making the adapters ---- */

/* Uniform in [-bound, bound). Each variable has a stream of random numbers of its own. */
static td_status fill(const adaptation *state, td_tensor *matrix, double bound) {
    const int64_t key[] = {state->options->seed, (int64_t)state->added_count};
    for (int64_t i = 0; i < td_tensor_count(matrix); i++) {
        double unit = td_uniform_double(td_philox(key, (uint64_t)i), 0);
        if (matrix->dtype == TD_FLOAT64)
            ((double *)matrix->data)[i] = bound * ((2 * unit) - 1);
        else
            ((float *)matrix->data)[i] = (float)(bound * ((2 * unit) - 1));
        if (i % ELEMENTS_PER_POLL == 0)
            TD_TRY(td_job_poll(state->draft->job));
    }
    return TD_OK;
}

/* As in peft, A starts as a new linear layer does, and B as zeros, so that nothing changes yet. */
static td_status add_matrix(adaptation *state, const td_layer *layer, bool is_a, const char *name) {
    const int64_t rank = state->options->rank;
    td_shape shape = is_a ? TD_SHAPE(rank, layer->inputs) : TD_SHAPE(layer->outputs, rank);
    td_tensor *matrix = NULL;
    TD_TRY(td_shape_check(&shape, state->error));
    TD_TRY(td_tensor_create(state->draft->job, layer->dtype == TD_FLOAT64 ? TD_FLOAT64 : TD_FLOAT32,
                            &shape, &matrix));
    td_status status = TD_OK;
    if (is_a)
        status = fill(state, matrix, 1 / sqrt((double)layer->inputs));
    else
        memset(matrix->data, 0, td_tensor_bytes(matrix));
    if (status == TD_OK)
        status = td_draft_add_variable(state->draft, name, matrix, TD_MARK_PARAMETER);
    td_tensor_release(matrix);
    TD_TRY(status);
    return td_draft_append(state->draft, &state->added, &state->added_count, &name, sizeof name);
}

/* Two weights may claim one module, such as the parts of a packed projection. */
static td_status name_matrices(const adaptation *state, adapter *own) {
    td_draft *draft = state->draft;
    for (const char *module = own->module;;) {
        own->a = td_arena_printf(state->arena, state->error, "%s" TD_ADAPTER_A, module);
        own->b = td_arena_printf(state->arena, state->error, "%s" TD_ADAPTER_B, module);
        if (!own->a || !own->b)
            return TD_RESOURCE_EXHAUSTED;
        if (!td_map_get(&draft->names, own->a) && !td_map_get(&draft->names, own->b))
            return TD_OK;
        TD_TRY(td_draft_new_name(draft, own->module, "part", &module));
    }
}

static td_status make_adapter(adaptation *state, const td_layer *layer, adapter *own) {
    TD_TRY(name_matrices(state, own));
    TD_TRY(add_matrix(state, layer, true, own->a));
    return add_matrix(state, layer, false, own->b);
}

/* ---- Attaching them ---- */

/* Adds a QuantizeLinear or DequantizeLinear with one of the product's scales. */
static td_status convert(const adaptation *state, const td_layer *layer, const char *op,
                         size_t scale, const char *from, const char *to) {
    td_strings inputs = TD_NAMES(from, td_draft_input(layer->product, scale),
                                 td_draft_input(layer->product, scale + 1));
    return td_draft_add_node(state->draft, td_draft_graph_of(state->draft, layer->graph),
                             (td_new_node){op, inputs, to, TD_ATTRS(TD_INT("axis", -2))});
}

static td_status as_floats(const adaptation *state, const td_layer *layer, size_t scale,
                           const char **name) {
    const char *bytes = *name;
    if (!scale)
        return TD_OK;
    TD_TRY(td_draft_new_name(state->draft, bytes, "floats", name));
    return convert(state, layer, "DequantizeLinear", scale, bytes, *name);
}

static td_status attach(const adaptation *state, const td_layer *layer, const adapter *own) {
    td_draft *draft = state->draft;
    const char *x = layer->x->name, *frozen = NULL, *sum = layer->y->name;
    TD_TRY(td_draft_new_name(draft, layer->y->name, "frozen", &frozen));
    TD_TRY(td_draft_set_output(draft, layer->y->producer, frozen));
    TD_TRY(as_floats(state, layer, layer->x_scale, &x));
    TD_TRY(as_floats(state, layer, layer->y_scale, &frozen));
    if (layer->y_scale) {
        TD_TRY(td_draft_new_name(draft, layer->y->name, "adapted", &sum));
        TD_TRY(convert(state, layer, "QuantizeLinear", layer->y_scale, sum, layer->y->name));
    }
    const double scale = state->options->alpha / (double)state->options->rank;
    return td_draft_add_node(draft, td_draft_graph_of(draft, layer->graph),
                             (td_new_node){"Lora", TD_NAMES(frozen, x, own->a, own->b), sum,
                                           TD_ATTRS(TD_FLOAT("scale", scale))});
}

static td_status adapt_layers(adaptation *state) {
    const adapter *taken = NULL;
    for (size_t i = 0; i < state->layers.count; i++) {
        const td_layer *layer = &state->layers.items[i];
        adapter *own = state->adapters[layer->weight_number];
        if (own->is_wanted && layer->adapter)
            taken = own;
        if (!own->is_wanted || layer->adapter)
            continue;
        if (!own->a)
            TD_TRY(make_adapter(state, layer, own));
        TD_TRY(attach(state, layer, own));
        TD_TRY(td_job_poll(state->draft->job));
    }
    if (taken && (state->options->targets.items || state->added_count == 0))
        return TD_FAIL(state->error, TD_ALREADY_EXISTS, "\"%.200s\" has an adapter already",
                       taken->module);
    if (state->added_count == 0)
        return TD_FAIL(state->error, TD_NOT_FOUND,
                       "each product with a matrix makes the logits or reads a buffer; name one "
                       "in 'targets' to adapt it");
    return TD_OK;
}

/* ---- Freezing the rest ---- */

/* What the export lost of the frozen weights no longer matters, as when `params` are named. */
static td_status freeze(const adaptation *state, td_graph_desc *desc) {
    const td_loaded_graph *graph = &state->draft->root.graph;
    td_mark *marks = td_arena_alloc(state->arena, desc->mark_count + graph->variable_count,
                                    sizeof *marks, state->error);
    bool *is_marked =
        td_arena_alloc(state->arena, graph->ir.value_count, sizeof *is_marked, state->error);
    if (!marks || !is_marked)
        return TD_RESOURCE_EXHAUSTED;
    size_t count = 0;
    for (size_t i = 0; i < desc->mark_count; i++) {
        td_mark mark = desc->marks[i];
        const td_value *old = td_map_get(&graph->names, mark.name);
        if (old && td_mark_says_role(mark.kind))
            is_marked[old->id] = true;
        if ((mark.kind == TD_MARK_PARAMETER || mark.kind == TD_MARK_UNKNOWN) &&
            !td_is_adapter_name(mark.name))
            mark = (td_mark){mark.name, TD_MARK_FROZEN};
        if (mark.kind != TD_MARK_LOST)
            marks[count++] = mark;
    }
    for (size_t i = 0; i < graph->variable_count; i++)
        if (!is_marked[graph->variables[i]->id] && !td_is_adapter_name(graph->variables[i]->name))
            marks[count++] = (td_mark){graph->variables[i]->name, TD_MARK_FROZEN};
    desc->marks = marks;
    desc->mark_count = count;
    return TD_OK;
}

td_status td_adapt_draft(td_draft *draft, const td_adapt_options *options,
                         const td_graph_desc **desc, td_strings *added) {
    adaptation state = {draft, &draft->root.arena, &draft->job->error, options,
                        .by_module = {.account = draft->job->account}};
    TD_TRY(td_find_layers(draft->job, &draft->root.graph, draft->variables, draft->variable_count,
                          state.arena, &state.layers));
    state.adapters =
        td_arena_alloc(state.arena, state.layers.weight_count, sizeof(adapter *), state.error);
    state.has_matched =
        td_arena_alloc(state.arena, options->targets.count, sizeof(bool), state.error);
    if (!state.adapters || !state.has_matched)
        return TD_RESOURCE_EXHAUSTED;
    td_status status = choose_layers(&state);
    td_map_clear(&state.by_module);
    TD_TRY(status);
    TD_TRY(adapt_layers(&state));
    TD_TRY(td_draft_finish(draft, desc));
    *added = (td_strings){state.added, state.added_count};
    return freeze(&state, (td_graph_desc *)*desc);
}
