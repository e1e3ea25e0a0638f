#include "compute/exec/models/decoder_inputs.h"

#include <string.h>

/* How the names of a past and of its present begin. */
typedef struct {
    const char *past, *present;
} cache_prefixes;

/* All but the first are from onnxruntime-genai's Whisper. */
static const cache_prefixes cache_names[] = {
    {TD_PAST_PREFIX, "present."},
    {"past_key_self_", "present_key_self_"},
    {"past_value_self_", "present_value_self_"},
    {"past_key_cross_", "present_key_cross_"},
    {"past_value_cross_", "present_value_cross_"},
};

static const struct {
    const char *name;
    td_input_role role;
} usual_names[] = {
    {"input_ids", TD_TOKEN_IDS},           {"decoder_input_ids", TD_TOKEN_IDS},
    {"attention_mask", TD_ATTENTION_MASK}, {"decoder_attention_mask", TD_ATTENTION_MASK},
    {"position_ids", TD_POSITIONS},        {"cache_position", TD_POSITIONS},
    {"use_cache_branch", TD_USES_CACHE},   {"num_logits_to_keep", TD_LOGITS_TO_KEEP},
    {"logits_to_keep", TD_LOGITS_TO_KEEP},
};

static const cache_prefixes *prefixes_of(const char *name) {
    for (size_t i = 0; i < TD_COUNT_OF(cache_names); i++)
        if (strncmp(name, cache_names[i].past, strlen(cache_names[i].past)) == 0)
            return &cache_names[i];
    return NULL;
}

td_input_role td_role_of_input(const char *name) {
    if (prefixes_of(name))
        return strstr(name, ".encoder.") || strstr(name, "_cross_") ? TD_ENCODER_PAST : TD_PAST;
    for (size_t i = 0; i < TD_COUNT_OF(usual_names); i++)
        if (strcmp(name, usual_names[i].name) == 0)
            return usual_names[i].role;
    return TD_FED;
}

const char *td_present_of(const char *past, td_arena *arena, td_error *error) {
    const cache_prefixes *prefixes = prefixes_of(past);
    return td_arena_printf(arena, error, "%s%s", prefixes->present, past + strlen(prefixes->past));
}

td_shape td_starting_shape(const td_port *port, int64_t batch) {
    td_shape shape = port->has_shape ? port->shape : (td_shape){0};
    for (int axis = 0; axis < shape.rank; axis++)
        if (shape.sizes[axis] == TD_FREE_SIZE)
            shape.sizes[axis] = axis == 0 ? batch : 0;
    return shape;
}

td_status td_made_up_dtype(const td_port *port, td_dtype *dtype, td_error *error) {
    *dtype = port->dtype;
    if (*dtype == TD_NO_DTYPE)
        *dtype = td_role_of_input(port->name) == TD_USES_CACHE ? TD_BOOL : TD_INT64;
    if (!td_dtype_in(*dtype, TD_ALL_DTYPES))
        return TD_FAIL(error, TD_INVALID_TYPE, "input '%s' cannot be %s", port->name,
                       td_dtype_name(*dtype));
    return TD_OK;
}
