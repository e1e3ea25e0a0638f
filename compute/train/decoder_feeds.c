#include "compute/train/decoder_feeds.h"

#include "compute/exec/models/decoder_inputs.h"
#include "compute/exec/models/feeds.h"

#include <inttypes.h>
#include <string.h>

typedef struct {
    td_job *job;
    const td_graph_desc *desc;
    td_decoder_feeds *result;
    td_tensor **given; /* by input; NULL for one that is not fed */

    td_tensor *tokens;
    int64_t rows, length;
    int64_t past; /* how many tokens a fed cache holds */

    const int64_t *mask; /* [rows, past + length], or NULL if nothing is padded */
} token_batch;

static const td_port *find_input(const td_graph_desc *desc, const char *name) {
    for (size_t i = 0; i < desc->input_count; i++)
        if (strcmp(desc->inputs[i].name, name) == 0)
            return &desc->inputs[i];
    return NULL;
}

/* In a whole encoder-decoder, `input_ids` and `attention_mask` are the encoder's. */
const td_port *td_decoder_tokens(const td_graph_desc *desc) {
    const td_port *own = find_input(desc, "decoder_input_ids");
    return own ? own : find_input(desc, "input_ids");
}

static const td_port *mask_port(const td_graph_desc *desc) {
    const td_port *own = find_input(desc, "decoder_attention_mask");
    return own || find_input(desc, "decoder_input_ids") ? own : find_input(desc, "attention_mask");
}

static bool has_encoder(const td_graph_desc *desc) {
    for (size_t i = 0; i < desc->input_count; i++)
        if (td_role_of_input(desc->inputs[i].name) == TD_ENCODER_PAST)
            return true;
    return find_input(desc, "decoder_input_ids") || find_input(desc, "encoder_hidden_states");
}

bool td_takes_cache(const td_graph_desc *desc) {
    for (size_t i = 0; i < desc->input_count; i++)
        if (td_role_of_input(desc->inputs[i].name) == TD_PAST)
            return true;
    return false;
}

static td_tensor *given_to(const token_batch *batch, const td_port *port) {
    return port ? batch->given[port - batch->desc->inputs] : NULL;
}

/* Reading the batch. */

static td_status find_given(token_batch *batch, const td_model *model, const td_run *run) {
    const td_loaded_graph *graph = td_model_graph(model);
    batch->given = td_arena_alloc(&batch->result->arena, graph->ir.input_count, sizeof(td_tensor *),
                                  &batch->job->error);
    if (!batch->given)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < graph->ir.input_count; i++) {
        const td_variable *variable = td_model_look_up(model, run, graph->ir.inputs[i]->name);
        batch->given[i] = variable ? variable->value : NULL;
    }
    for (const td_feed *feed = run->feeds; feed < run->feeds + run->feed_count; feed++) {
        const td_value *input = td_map_get(&graph->names, feed->name);
        if (input && input->id < graph->ir.input_count)
            batch->given[input->id] = feed->variable ? feed->variable->value : feed->value;
    }
    return TD_OK;
}

/* A copy of a dense tensor's elements, in the arena. */
static td_status read_integers(const token_batch *batch, td_tensor *tensor, int64_t **integers) {
    size_t count = (size_t)td_tensor_count(tensor);
    *integers = td_arena_alloc(&batch->result->arena, count, sizeof(int64_t), &batch->job->error);
    if (!*integers)
        return TD_RESOURCE_EXHAUSTED;
    td_tensor *readable = NULL;
    TD_TRY(td_tensor_to_host(batch->job, tensor, &readable));
    td_convert(*integers, TD_INT64, readable->data, readable->dtype, count);
    td_tensor_release(readable);
    return TD_OK;
}

/* Whether it is a dense [batch, length], or one such row. */
static bool is_rows_of_tokens(const td_tensor *tensor) {
    return tensor && tensor->kind == TD_DENSE && td_dtype_in(tensor->dtype, TD_ALL_DTYPES) &&
           tensor->shape.rank >= 1 && tensor->shape.rank <= 2;
}

/* A cache is [..., tokens, width]. */
static int64_t length_of_given_past(const token_batch *batch) {
    for (size_t i = 0; i < batch->desc->input_count; i++) {
        const td_tensor *past = batch->given[i];
        if (past && past->shape.rank >= 2 && td_tensor_count(past) > 0 &&
            td_role_of_input(batch->desc->inputs[i].name) == TD_PAST)
            return past->shape.sizes[past->shape.rank - 2];
    }
    return 0;
}

static td_status read_mask(token_batch *batch) {
    const td_port *port = mask_port(batch->desc);
    td_tensor *mask = given_to(batch, port);
    if (!mask || batch->mask)
        return TD_OK;
    TD_TRY(td_check_feed(port, mask, &batch->job->error));
    td_shape needed = batch->tokens->shape;
    needed.sizes[needed.rank - 1] += batch->past;
    if (!is_rows_of_tokens(mask) || !td_shape_equal(&mask->shape, &needed))
        return TD_FAIL(&batch->job->error, TD_INVALID_ARGUMENT,
                       "input '%s' has shape %s, and the tokens need %s", port->name,
                       td_shape_text(&mask->shape).text, td_shape_text(&needed).text);
    int64_t *integers = NULL;
    TD_TRY(read_integers(batch, mask, &integers));
    batch->mask = integers;
    return TD_OK;
}

/* `column` counts the tokens of the past too. */
static bool is_padding(const token_batch *batch, int64_t row, int64_t column) {
    return batch->mask && batch->mask[(row * (batch->past + batch->length)) + column] == 0;
}

static int64_t padding_on_the_left(const token_batch *batch, int64_t row) {
    int64_t count = 0;
    while (count < batch->past + batch->length && is_padding(batch, row, count))
        count++;
    return count;
}

/* Making the feeds. */

/* Gives the new feed's tensor, whose elements are not set. */
static td_status add_feed(const token_batch *batch, const td_port *port, td_shape shape,
                          td_tensor **tensor) {
    td_dtype dtype = TD_NO_DTYPE;
    TD_TRY(td_made_up_dtype(port, &dtype, &batch->job->error));
    TD_TRY(td_shape_check(&shape, &batch->job->error));
    TD_TRY(td_tensor_create(batch->job, dtype, &shape, tensor));
    batch->result->feeds[batch->result->count++] = (td_feed){port->name, *tensor};
    return TD_OK;
}

static void set_element(td_tensor *tensor, int64_t index, int64_t element) {
    char *to = (char *)tensor->data + td_dtype_bytes(tensor->dtype, (size_t)index);
    td_convert(to, tensor->dtype, &element, TD_INT64, 1);
}

static td_status feed_filled(const token_batch *batch, const td_port *port, td_shape shape,
                             int64_t element) {
    td_tensor *tensor = NULL;
    TD_TRY(add_feed(batch, port, shape, &tensor));
    for (int64_t i = 0; i < td_tensor_count(tensor); i++)
        set_element(tensor, i, element);
    return TD_OK;
}

/* A list for each row, or one for them all if the port has a single axis. */
static td_shape shape_of_lists(const token_batch *batch, const td_port *port, int64_t length) {
    int rank = port->has_shape ? port->shape.rank : batch->tokens->shape.rank;
    return rank == 1 ? TD_SHAPE(length) : TD_SHAPE(batch->rows, length);
}

static td_status feed_positions(token_batch *batch, const td_port *port) {
    td_tensor *positions = NULL;
    TD_TRY(read_mask(batch));
    TD_TRY(add_feed(batch, port, shape_of_lists(batch, port, batch->length), &positions));
    bool is_by_row = positions->shape.rank > 1;
    for (int64_t row = 0; row * batch->length < td_tensor_count(positions); row++) {
        int64_t first = batch->past - (is_by_row ? padding_on_the_left(batch, row) : 0);
        for (int64_t i = 0; i < batch->length; i++)
            set_element(positions, (row * batch->length) + i, TD_MAX(first + i, 0));
    }
    return TD_OK;
}

/* Padding is no target. Neither is the token after it, which only the padding would predict. */
static td_status feed_labels(token_batch *batch, const td_port *port, int64_t ignored) {
    int64_t *ids = NULL;
    td_tensor *labels = NULL;
    TD_TRY(read_mask(batch));
    TD_TRY(read_integers(batch, batch->tokens, &ids));
    TD_TRY(add_feed(batch, port, batch->tokens->shape, &labels));
    for (int64_t i = 0; i < td_tensor_count(labels); i++) {
        int64_t row = i / batch->length, column = batch->past + (i % batch->length);
        bool is_target =
            column > 0 && !is_padding(batch, row, column) && !is_padding(batch, row, column - 1);
        set_element(labels, i, is_target ? ids[i] : ignored);
    }
    return TD_OK;
}

/* An encoder's keys and values start empty only in a graph that has a branch to compute them. */
bool td_follows_from_tokens(const td_graph_desc *desc, const td_port *port) {
    switch (td_role_of_input(port->name)) {
    case TD_TOKEN_IDS:
    case TD_FED:
        return false;
    case TD_ATTENTION_MASK:
        return port == mask_port(desc);
    case TD_PAST:
        return port->has_shape;
    case TD_ENCODER_PAST:
        return port->has_shape && find_input(desc, "use_cache_branch");
    default:
        return true;
    }
}

static td_status make_up(token_batch *batch, const td_port *port) {
    switch (td_role_of_input(port->name)) {
    case TD_POSITIONS:
        return feed_positions(batch, port);
    case TD_ATTENTION_MASK:
        return feed_filled(batch, port, shape_of_lists(batch, port, batch->past + batch->length),
                           1);
    case TD_USES_CACHE:
        return feed_filled(batch, port, td_starting_shape(port, 1), batch->past > 0);
    case TD_LOGITS_TO_KEEP:
        return feed_filled(batch, port, td_starting_shape(port, 1), batch->length);
    default:
        return feed_filled(batch, port, td_starting_shape(port, batch->rows), 0);
    }
}

static td_status measure(token_batch *batch) {
    TD_TRY(td_check_feed(td_decoder_tokens(batch->desc), batch->tokens, &batch->job->error));
    const td_shape *shape = &batch->tokens->shape;
    batch->rows = shape->rank > 1 ? shape->sizes[0] : 1;
    batch->length = shape->sizes[shape->rank - 1];
    batch->past = length_of_given_past(batch);
    batch->result->is_empty = batch->rows == 0;
    return TD_OK;
}

/* Refusing what would train on nonsense. */

/* GroupQueryAttention is told only how many tokens each row has, and takes them to be the first. */
static bool needs_padding_on_the_right(const td_loaded_graph *graph) {
    for (size_t i = 0; i < graph->ir.node_count; i++) {
        const td_node *node = graph->ir.nodes[i];
        if (td_node_is(node, "com.microsoft.GroupQueryAttention"))
            return true;
        for (const td_attr *attr = node->attrs; attr && attr->name; attr++)
            if (td_graph_of(attr) && needs_padding_on_the_right(td_graph_of(attr)))
                return true;
    }
    return false;
}

static td_status check_padding(token_batch *batch, const td_loaded_graph *graph) {
    const td_tensor *mask = given_to(batch, mask_port(batch->desc));
    if (is_rows_of_tokens(mask) && td_shape_equal(&mask->shape, &batch->tokens->shape) &&
        batch->past == 0)
        TD_TRY(read_mask(batch));
    int64_t width = batch->past + batch->length;
    for (int64_t row = 0; batch->mask && width > 0 && row < batch->rows; row++)
        for (int64_t column = 1; column < width; column++)
            if (is_padding(batch, row, column - 1) && !is_padding(batch, row, column))
                return needs_padding_on_the_right(graph)
                           ? TD_FAIL(&batch->job->error, TD_INVALID_ARGUMENT,
                                     "row %" PRId64 " has padding before a token, which this "
                                     "graph's GroupQueryAttention cannot hide; pad on the right",
                                     row)
                           : TD_OK;
    return TD_OK;
}

static td_status complete_labels(token_batch *batch, const td_loss *loss) {
    const td_port *port = find_input(batch->desc, loss->target);
    if (!port)
        return TD_OK;
    if (!given_to(batch, port))
        return feed_labels(batch, port, loss->ignore_index);
    if (has_encoder(batch->desc))
        return TD_FAIL(&batch->job->error, TD_INVALID_ARGUMENT,
                       "'next_token' would shift '%s', but an encoder-decoder's labels are not "
                       "shifted; leave them out, or use 'cross_entropy' with axis -1",
                       port->name);
    return TD_OK;
}

td_status td_complete_decoder_feeds(td_job *job, const td_model *model, const td_loss *next_token,
                                    const td_run *run, td_decoder_feeds *result) {
    const td_graph_desc *desc = td_model_graph(model)->desc;
    *result = (td_decoder_feeds){.arena = {.account = job->account}};
    result->feeds = td_arena_alloc(&result->arena, run->feed_count + desc->input_count,
                                   sizeof(td_feed), &job->error);
    if (!result->feeds)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < run->feed_count; i++)
        result->feeds[i] = run->feeds[i];
    result->given_count = result->count = run->feed_count;

    token_batch batch = {.job = job, .desc = desc, .result = result};
    TD_TRY(find_given(&batch, model, run));
    batch.tokens = given_to(&batch, td_decoder_tokens(desc));
    if (!is_rows_of_tokens(batch.tokens))
        return TD_OK;
    TD_TRY(measure(&batch));
    if (next_token)
        TD_TRY(complete_labels(&batch, next_token));
    for (size_t i = 0; i < desc->input_count; i++)
        if (!batch.given[i] && td_follows_from_tokens(desc, &desc->inputs[i]))
            TD_TRY(make_up(&batch, &desc->inputs[i]));
    return check_padding(&batch, td_model_graph(model));
}

void td_decoder_feeds_clear(td_decoder_feeds *result) {
    for (size_t i = result->given_count; i < result->count; i++)
        td_tensor_release(result->feeds[i].value);
    td_arena_clear(&result->arena);
}
