#include "compute/generate/conditioning.h"

#include "compute/exec/eager.h"
#include "compute/generate/decoder/whole_run.h"
#include "protocol/base/map.h"

#include <inttypes.h>
#include <string.h>

int64_t td_encoded_length(const td_signature *signature, td_tensor *const *feeds) {
    int64_t length = 0;
    for (size_t i = 0; i < signature->input_count; i++) {
        const td_decoder_input *input = &signature->inputs[i];
        if (!feeds[i] || feeds[i]->shape.rank == 0)
            continue;
        const int64_t *sizes = feeds[i]->shape.sizes;
        const int axis = td_encoder_axis(input);
        if (feeds[i]->shape.rank != input->port->shape.rank ||
            (input->port->shape.sizes[0] == TD_FREE_SIZE && sizes[0] != 1) ||
            (axis >= 0 && (sizes[axis] == 0 || (length > 0 && sizes[axis] != length))))
            return -1;
        length = axis >= 0 ? sizes[axis] : length;
    }
    return length;
}

bool td_can_condition(const td_decoder *decoder, td_tensor *const *feeds) {
    return !decoder->obstacle && td_encoded_length(&decoder->signature, feeds) >= 0;
}

/* ---- The encoder's keys and values ---- */

/* An operand as it lies in a side value of its true length. Only what is further out than the keys'
 * axis moves. */
static td_status stretch(td_encoder_operand *operand, const td_tensor *value, int64_t probed,
                         int64_t *length, td_error *error) {
    const int64_t per_key = operand->count / probed, outer = operand->key_stride * probed;
    const int64_t keys = td_tensor_count(value) / per_key;
    if (keys == 0 || keys * per_key != td_tensor_count(value) || (*length > 0 && keys != *length))
        return TD_FAIL(error, TD_UNSUPPORTED, "the encoder's keys and values differ in length");
    *length = keys;
    int64_t *distances[] = {&operand->offset, &operand->head_stride, &operand->width_stride};
    for (size_t i = 0; i < TD_COUNT_OF(distances) && outer > 0; i++)
        *distances[i] =
            (*distances[i] / outer * operand->key_stride * keys) + (*distances[i] % outer);
    return TD_OK;
}

typedef struct {
    const td_conditioning *conditioning;
    td_encoder_layer layer;
    td_tensor *keys, *values; /* references, in float32 */
} packing;

static td_head_vector head_at(const td_tensor *tensor, const td_encoder_operand *operand,
                              int64_t head, int64_t key) {
    return (td_head_vector){(const float *)tensor->data + operand->offset +
                                (head * operand->head_stride) + (key * operand->key_stride),
                            operand->width_stride};
}

/* A tile is one head of one block. */
static void pack_block(void *context, int64_t tile, void *scratch) {
    (void)scratch;
    const packing *p = context;
    const int64_t head = tile % p->layer.layer.key_heads,
                  first = tile / p->layer.layer.key_heads * TD_BLOCK_TOKENS;
    for (int64_t key = first; key < TD_MIN(first + TD_BLOCK_TOKENS, p->layer.length); key++)
        td_cache_write(&p->layer.layer, p->conditioning->encoder_blocks, key, head,
                       head_at(p->keys, &p->layer.keys, head, key),
                       head_at(p->values, &p->layer.values, head, key));
}

static td_status allocate_encoder_blocks(td_job *job, td_conditioning *c, int64_t length) {
    const int64_t count = td_divide_up(length, TD_BLOCK_TOKENS),
                  floats = c->decoder->layout.encoder_block_floats;
    const size_t table = (size_t)td_round_up(count * (int64_t)sizeof(float *), TD_ALIGNMENT);
    const td_shape all = TD_SHAPE(count, floats);
    TD_TRY(td_shape_check(&all, &job->error));
    const size_t bytes = table + td_shape_bytes(&all, TD_FLOAT32);
    c->encoder_blocks = td_alloc(job->account, bytes, &job->error);
    if (!c->encoder_blocks)
        return TD_RESOURCE_EXHAUSTED;
    for (int64_t i = 0; i < count; i++)
        c->encoder_blocks[i] = (float *)((char *)c->encoder_blocks + table) + (i * floats);
    c->prefix.bytes += bytes;
    return TD_OK;
}

/* Also checks that the last head's last element lies within it. */
static td_status read_operand(td_job *job, const packing *p, td_encoder_operand *operand,
                              int64_t width, int64_t *length, td_tensor **floats) {
    td_tensor *value = p->conditioning->side.slots[operand->slot];
    TD_TRY(stretch(operand, value, p->layer.length, length, &job->error));
    const int64_t last = operand->offset + ((p->layer.layer.key_heads - 1) * operand->head_stride) +
                         ((*length - 1) * operand->key_stride) +
                         ((width - 1) * operand->width_stride);
    if (operand->head_stride < 0 || operand->key_stride < 0 || operand->width_stride < 0 ||
        last >= td_tensor_count(value))
        return TD_FAIL(&job->error, TD_UNSUPPORTED,
                       "the encoder's keys and values have an odd layout");
    if (value->dtype == TD_FLOAT32)
        return td_tensor_to_host(job, value, floats);
    return td_op_run(job, "Cast", TD_ATTRS(TD_INT("to", td_dtype_to_onnx(TD_FLOAT32))), &value, 1,
                     floats);
}

static td_status pack_layer(td_job *job, td_conditioning *c, packing *p) {
    const td_cached_layer *layer = &p->layer.layer;
    TD_TRY(read_operand(job, p, &p->layer.keys, layer->key_width, &c->encoder_keys, &p->keys));
    TD_TRY(
        read_operand(job, p, &p->layer.values, layer->value_width, &c->encoder_keys, &p->values));
    p->layer.length = c->encoder_keys;
    if (!c->encoder_blocks)
        TD_TRY(allocate_encoder_blocks(job, c, c->encoder_keys));
    return td_parallel(job, td_divide_up(c->encoder_keys, TD_BLOCK_TOKENS) * layer->key_heads,
                       pack_block, p);
}

static td_status pack_encoder_layers(td_job *job, td_conditioning *c) {
    const td_cache_layout *layout = &c->decoder->layout;
    td_status status = TD_OK;
    for (size_t i = 0; i < layout->encoder_layer_count && status == TD_OK; i++) {
        packing p = {c, layout->encoder_layers[i]};
        status = pack_layer(job, c, &p);
        td_tensor_release(p.keys);
        td_tensor_release(p.values);
    }
    return status;
}

/* ---- A conditioning's life ---- */

static bool has_encoder_past(const td_signature *signature) {
    for (size_t i = 0; i < signature->input_count; i++)
        if (signature->inputs[i].role == TD_ENCODER_PAST)
            return true;
    return false;
}

/* `inputs` is zeroed, and gets references to the feeds and the encoder's pasts. */
static td_status run_side_graph(td_job *job, td_conditioning *c, td_tensor **inputs) {
    const td_signature *signature = &c->decoder->signature;
    const td_whole_run first = {
        {(const int64_t[]){0}, 0, 1}, c->feeds, inputs, TD_ONLY(TD_ENCODER_PAST)};
    if (has_encoder_past(signature))
        TD_TRY(td_run_whole_decoder(job, signature, &first));
    for (size_t i = 0; i < signature->input_count; i++)
        if (c->feeds[i])
            inputs[i] = td_tensor_retain(c->feeds[i]);
    c->side.feeds = inputs;
    c->side.encoder_length = td_encoded_length(signature, inputs);
    if (c->side.encoder_length < 0)
        return TD_FAIL(&job->error, TD_UNSUPPORTED,
                       "the encoder's keys are not as long as its output");
    return td_side_graph_run_once(job, &c->decoder->side, &c->side);
}

static td_status compute(td_job *job, td_conditioning *c, td_tensor *const *feeds) {
    const size_t input_count = c->decoder->signature.input_count;
    const td_side_graph *side = &c->decoder->side;
    for (size_t i = 0; i < input_count; i++)
        if (feeds[i]) {
            TD_TRY(td_tensor_copy(job, feeds[i], &c->feeds[i]));
            c->prefix.bytes += td_tensor_bytes(feeds[i]);
        }
    td_tensor **inputs = c->feeds + input_count;
    td_status status = run_side_graph(job, c, inputs);
    td_tensors_release(inputs, input_count);
    TD_TRY(status);
    TD_TRY(pack_encoder_layers(job, c));
    for (size_t slot = 0; slot < side->slot_count; slot++)
        if (!side->is_read_later[slot])
            td_tensors_release(&c->side.slots[slot], 1);
    return TD_OK;
}

static void destroy_conditioning(td_prefix *prefix) {
    td_conditioning *c = (td_conditioning *)prefix;
    td_tensors_release(c->feeds, c->tensor_count);
    for (int64_t i = 0; i < c->position_room; i++)
        td_free(c->positions[i]);
    td_free((void *)c->positions);
    td_free((void *)c->encoder_blocks);
    td_free(c);
}

static bool has_feeds(const td_prefix *prefix, const void *key) {
    const td_conditioning *c = (const td_conditioning *)prefix;
    td_tensor *const *feeds = key;
    for (size_t i = 0; i < c->decoder->signature.input_count; i++) {
        const td_tensor *a = c->feeds[i], *b = feeds[i];
        if (a && (a->dtype != b->dtype || !td_shape_equal(&a->shape, &b->shape) ||
                  memcmp(a->data, b->data, td_tensor_bytes(a)) != 0))
            return false;
    }
    return true;
}

/* One block holds it, and then its feeds, as many more tensors to work with, and its slots. */
static td_status create(td_job *job, const td_decoder *decoder, td_tensor *const *feeds,
                        td_conditioning **made) {
    const size_t inputs = decoder->signature.input_count,
                 count = (2 * inputs) + decoder->side.slot_count;
    const size_t bytes = sizeof(td_conditioning) + (count * sizeof(td_tensor *));
    td_conditioning *c = td_alloc_zeroed(job->account, 1, bytes, &job->error);
    if (!c)
        return TD_RESOURCE_EXHAUSTED;
    td_tensor **tensors = (td_tensor **)(c + 1);
    *c = (td_conditioning){.prefix = {.destroy = destroy_conditioning, .bytes = bytes},
                           .decoder = decoder,
                           .feeds = tensors,
                           .tensor_count = count,
                           .side.slots = tensors + (2 * inputs),
                           .position_limit = decoder->positions};
    td_status status = compute(job, c, feeds);
    if (status == TD_OK)
        *made = c;
    else
        destroy_conditioning(&c->prefix);
    return status;
}

td_status td_conditioning_get(td_job *job, const td_decoder *decoder, td_prefix *top,
                              td_tensor *const *feeds, td_conditioning **conditioning,
                              bool *is_new) {
    uint64_t hash = 0;
    for (size_t i = 0; i < decoder->signature.input_count; i++)
        if (feeds[i])
            hash = td_hash(feeds[i]->data, td_tensor_bytes(feeds[i]), hash);
    *conditioning = (td_conditioning *)td_prefix_find(top, hash, has_feeds, (const void *)feeds);
    *is_new = !*conditioning;
    if (*conditioning)
        return TD_OK;
    td_account *own = job->account;
    job->account = top->cache->account;
    td_status status = create(job, decoder, feeds, conditioning);
    job->account = own;
    if (status == TD_OK)
        td_prefix_add(top, hash, &(*conditioning)->prefix);
    return status;
}

/* ---- Positions ---- */

static size_t position_bytes(const td_decoder *decoder) {
    size_t bytes = sizeof(td_position_values) +
                   (decoder->layout.mask_count * (sizeof(td_key_mask) + sizeof(float *)));
    for (size_t i = 0; i < decoder->row_input_count; i++)
        bytes += td_shape_bytes(&decoder->row_inputs[i].shape, decoder->row_inputs[i].dtype);
    return bytes;
}

static td_status fill_position(td_job *job, const td_conditioning *c, int64_t position,
                               td_position_values *values) {
    const td_decoder *decoder = c->decoder;
    TD_TRY(td_side_graph_run_position(job, &decoder->side, &c->side, position));
    char *next = values->inputs;
    for (size_t i = 0; i < decoder->row_input_count; i++) {
        const td_row_input *input = &decoder->row_inputs[i];
        const td_tensor *value = c->side.slots[input->slot];
        if (!td_host_can_read(value) || value->dtype != input->dtype ||
            !td_shape_equal(&value->shape, &input->shape))
            return TD_FAIL(&job->error, TD_INVALID_ARGUMENT, "a value has the shape %s, and not %s",
                           td_shape_text(&value->shape).text, td_shape_text(&input->shape).text);
        next = mempcpy(next, value->data, td_tensor_bytes(value));
    }
    for (size_t i = 0; i < decoder->layout.mask_count; i++) {
        const td_mask_rule *rule = &decoder->layout.masks[i];
        TD_TRY(td_mask_rule_apply(job, rule, c->side.slots,
                                  rule->is_encoders ? c->encoder_keys : position + 1,
                                  &values->masks[i], &values->biases[i]));
    }
    return TD_OK;
}

/* The table doubles, and so grows only for the next position. Without memory it does not. */
static void keep_position(td_job *job, td_conditioning *c, int64_t position,
                          td_position_values *values) {
    enum { LEAST_ROOM = 64 };
    for (size_t i = 0; i < c->decoder->layout.mask_count; i++)
        if (values->biases[i])
            return;
    if (position == c->position_room) {
        const int64_t room = TD_MAX(LEAST_ROOM, 2 * position);
        td_position_values **larger =
            td_alloc_zeroed(job->account, (size_t)room, sizeof(td_position_values *), &job->error);
        if (!larger)
            return;
        for (int64_t i = 0; i < position; i++)
            larger[i] = c->positions[i];
        td_free((void *)c->positions);
        c->prefix.bytes += (size_t)(room - position) * sizeof(td_position_values *);
        c->positions = larger;
        c->position_room = room;
    }
    if (position >= c->position_room)
        return;
    c->positions[position] = values;
    c->prefix.bytes += position_bytes(c->decoder);
    values->is_kept = true;
}

static td_status compute_position(td_job *job, td_conditioning *c, int64_t position,
                                  td_position_values **made) {
    const size_t masks = c->decoder->layout.mask_count;
    td_position_values *values =
        td_alloc_zeroed(job->account, 1, position_bytes(c->decoder), &job->error);
    if (!values)
        return TD_RESOURCE_EXHAUSTED;
    values->masks = (td_key_mask *)(values + 1);
    values->biases = (float **)(values->masks + masks);
    values->inputs = (char *)(values->biases + masks);
    td_status status = fill_position(job, c, position, values);
    td_side_graph_release_position(&c->decoder->side, &c->side);
    if (status != TD_OK) {
        td_position_values_release(c->decoder, values);
        return status;
    }
    keep_position(job, c, position, values);
    *made = values;
    return TD_OK;
}

td_status td_position_values_get(td_job *job, td_conditioning *conditioning, int64_t position,
                                 td_position_values **values) {
    *values = position < conditioning->position_room ? conditioning->positions[position] : NULL;
    if (*values)
        return TD_OK;
    td_account *own = job->account;
    job->account = conditioning->prefix.cache->account;
    td_status status = compute_position(job, conditioning, position, values);
    job->account = own;
    if (status == TD_INVALID_ARGUMENT)
        conditioning->position_limit = TD_MIN(conditioning->position_limit, position);
    return status;
}

void td_position_values_release(const td_decoder *decoder, td_position_values *values) {
    if (!values || values->is_kept)
        return;
    for (size_t i = 0; i < decoder->layout.mask_count; i++)
        td_free(values->biases[i]);
    td_free(values);
}

td_status td_refuse_long_prompt(int64_t length, int64_t positions, td_error *error) {
    return TD_FAIL(error, TD_INVALID_ARGUMENT,
                   "the prompt has %" PRId64 " tokens, but the model has only %" PRId64
                   " positions",
                   length, positions);
}

/* It tries the last position. If the model lacks that, a bisection finds how many it has. A model
 * that has none has some other fault, which is reported as it is. */
td_status td_conditioning_check_prompt(td_job *job, td_conditioning *conditioning, int64_t length) {
    for (int64_t known = 0, tried = length - 1; known < length;) {
        td_position_values *values = NULL;
        const td_status status = td_position_values_get(job, conditioning, tried, &values);
        td_position_values_release(conditioning->decoder, values);
        if (status == TD_OK)
            known = tried + 1;
        else if (status != TD_INVALID_ARGUMENT || tried == 0)
            return status;
        const int64_t limit = conditioning->position_limit;
        if (limit < length && known >= limit && limit > 0)
            return td_refuse_long_prompt(length, limit, &job->error);
        tried = known + ((TD_MAX(known, TD_MIN(limit, length)) - known) / 2);
    }
    return TD_OK;
}
