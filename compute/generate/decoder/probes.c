#include "compute/generate/decoder/probes.h"

#include "compute/core/schema.h"
#include "compute/graph/builder/driver.h"
#include "compute/ops/contrib/heads.h"

#include <math.h>

const int64_t td_probe_pasts[TD_PROBES] = {3, 5}, td_probe_encodings[TD_PROBES] = {7, 10};

int td_encoder_axis(const td_decoder_input *input) {
    const int axis = input->present ? TD_TOKEN_AXIS : 1;
    const td_shape *declared = &input->port->shape;
    return axis < declared->rank && declared->sizes[axis] == TD_FREE_SIZE ? axis : -1;
}

static td_shape fed_shape(td_builder *builder, const td_decoder_input *input, int probe) {
    const td_port *port = input->port;
    td_shape shape = input->role == TD_ENCODER_PAST ? input->shape : port->shape;
    if (shape.rank > 0 && shape.sizes[0] == TD_FREE_SIZE)
        shape.sizes[0] = 1;
    if (td_encoder_axis(input) >= 0)
        shape.sizes[td_encoder_axis(input)] = td_probe_encodings[probe];
    if (!port->has_shape || port->dtype == TD_NO_DTYPE ||
        td_shape_check(&shape, builder->error) != TD_OK)
        td_build_fail(builder, TD_UNSUPPORTED,
                      "input '%s' leaves more open than its batch and its length", port->name);
    return shape;
}

static td_shape past_shape(td_builder *builder, const td_decoder_input *input, int probe) {
    td_shape shape = input->shape;
    const bool grows = shape.sizes[TD_TOKEN_AXIS] == 1 && td_encoder_axis(input) == TD_TOKEN_AXIS;
    if (shape.rank != 4 || shape.sizes[0] != 1 || (!grows && input->window_shape.rank == 0))
        td_build_fail(builder, TD_UNSUPPORTED, "input '%s' is not [batch, heads, tokens, width]",
                      input->port->name);
    shape.sizes[TD_TOKEN_AXIS] = td_probe_pasts[probe];
    return shape;
}

static td_value *parameter_for(td_builder *builder, const td_decoder_input *input, td_shape shape) {
    return td_parameter(builder, &(td_tensor){.dtype = input->port->dtype, .shape = shape});
}

td_value *td_probe_input(td_builder *builder, const td_decoder_input *input, int probe) {
    if (input->role == TD_PAST)
        return parameter_for(builder, input, past_shape(builder, input, probe));
    if (input->role == TD_FED || input->role == TD_ENCODER_PAST)
        return parameter_for(builder, input, fed_shape(builder, input, probe));
    const td_token_span token = {(const int64_t[]){0}, td_probe_pasts[probe], 1};
    td_tensor *made = NULL;
    td_build_check(builder, td_make_decoder_input(builder->job, input, token, &made));
    return td_constant_taken(builder, made);
}

int64_t td_flip_position(const td_node *node, td_value *const *first, td_value *const *second) {
    if (!td_is_one_of(node->op->name, "Greater|GreaterOrEqual|Less|LessOrEqual"))
        return 0;
    double early[2], late[2];
    for (int i = 0; i < 2; i++)
        if (!td_is_scalar(first[i], &early[i]) || !td_is_scalar(second[i], &late[i]))
            return 0;
    const int count = early[0] == late[0] ? 1 : 0, bound = 1 - count;
    const double left = early[bound] - late[count];
    if (late[count] - early[count] != (double)(td_probe_pasts[1] - td_probe_pasts[0]) ||
        late[bound] != early[bound] || !(left > 0 && left < (double)TD_MAX_ELEMENTS))
        return 0;
    const bool must_pass = td_is_one_of(node->op->name, "Greater|LessOrEqual") == (count == 0);
    return td_probe_pasts[1] + (int64_t)(must_pass ? floor(left) + 1 : ceil(left));
}
