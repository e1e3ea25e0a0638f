/* train.create and train.sync. A trainer's steps are runs of its graph; see graph.run. */
#include "compute/train/trainer.h"
#include "protocol/msgpack/decode.h"
#include "server/methods/support/session_models.h"
#include "server/models/group/joint_run.h"
#include "server/models/name_rules.h"
#include "server/rpc/method.h"

/* PyTorch's defaults. */
#define LEARNING_RATE 1e-3
#define BETA1 0.9
#define BETA2 0.999
#define EPSILON 1e-8
#define ADAMW_DECAY 1e-2
#define IGNORE_INDEX (-100)

// clang-format off
#define LOSS_FIELDS                                                                                \
    {"kind", TD_FIELD_STRING, .required = true}, {"output", TD_FIELD_STRING},                      \
    {"target", TD_FIELD_STRING}
#define OPTIMIZER_FIELDS                                                                           \
    {"kind", TD_FIELD_STRING, .required = true}, {"lr", TD_FIELD_NUMBER},                          \
    {"weight_decay", TD_FIELD_NUMBER}, {"maximize", TD_FIELD_BOOLEAN}, {"groups", TD_FIELD_LIST}
// clang-format on

static const td_field distance_fields[] = {LOSS_FIELDS, {0}};
static const td_field cross_entropy_fields[] = {LOSS_FIELDS,
                                                {"axis", TD_FIELD_INTEGER},
                                                {"ignore_index", TD_FIELD_INTEGER},
                                                {"weight", TD_FIELD_ANY},
                                                {"label_smoothing", TD_FIELD_NUMBER},
                                                {"soft_targets", TD_FIELD_BOOLEAN},
                                                {0}};
static const td_field next_token_fields[] = {
    LOSS_FIELDS, {"ignore_index", TD_FIELD_INTEGER}, {"label_smoothing", TD_FIELD_NUMBER}, {0}};
static const td_field bce_fields[] = {
    LOSS_FIELDS, {"axis", TD_FIELD_INTEGER}, {"pos_weight", TD_FIELD_ANY}, {0}};
static const td_field group_fields[] = {{"params", TD_FIELD_STRINGS, .required = true},
                                        {"lr_scale", TD_FIELD_NUMBER},
                                        {"weight_decay", TD_FIELD_NUMBER},
                                        {0}};
static const td_field sgd_fields[] = {OPTIMIZER_FIELDS,
                                      {"momentum", TD_FIELD_NUMBER},
                                      {"dampening", TD_FIELD_NUMBER},
                                      {"nesterov", TD_FIELD_BOOLEAN},
                                      {0}};
static const td_field adam_fields[] = {OPTIMIZER_FIELDS,
                                       {"betas", TD_FIELD_LIST},
                                       {"eps", TD_FIELD_NUMBER},
                                       {"amsgrad", TD_FIELD_BOOLEAN},
                                       {"lazy", TD_FIELD_BOOLEAN},
                                       {"decoupled_weight_decay", TD_FIELD_BOOLEAN},
                                       {0}};

/* The weights of the classes, from a dense tensor with at most one axis. */
static td_status read_tensor_of_weights(td_request *request, const td_object *object,
                                        td_floats *weights) {
    td_literal literal;
    TD_TRY(td_decode_literal(object, request->arena, &literal, request->error));
    if (literal.kind != TD_DENSE || literal.shape.rank > 1 ||
        !td_dtype_in(literal.dtype, TD_NUMBERS))
        return TD_FAIL(request->error, TD_INVALID_TYPE,
                       "the classes' weights must be a vector of numbers");
    size_t count = (size_t)td_shape_count(&literal.shape);
    const void *aligned =
        td_arena_copy(request->arena, literal.data, literal.bytes, 1, request->error);
    double *items = td_arena_alloc(request->arena, count, sizeof *items, request->error);
    if (!aligned || !items)
        return TD_RESOURCE_EXHAUSTED;
    td_convert(items, TD_FLOAT64, aligned, literal.dtype, count);
    *weights = (td_floats){items, count};
    return TD_OK;
}

/* The same from a list of numbers, or from one number. */
static td_status read_list_of_weights(td_request *request, const td_object *object,
                                      td_floats *weights) {
    bool is_list = object->type == TD_OBJECT_LIST;
    const td_object *numbers = is_list ? object->items : object;
    size_t count = is_list ? object->count : 1;
    double *items = td_arena_alloc(request->arena, count, sizeof *items, request->error);
    if (!items)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++) {
        TD_TRY(
            td_object_check(&numbers[i], TD_FIELD_NUMBER, "the weight of a class", request->error));
        items[i] = td_object_number(&numbers[i]);
    }
    *weights = (td_floats){items, count};
    return TD_OK;
}

static td_status read_weights(td_request *request, const td_object *object, td_floats *weights) {
    if (!object)
        return TD_OK;
    if (object->type == TD_OBJECT_MAP)
        TD_TRY(read_tensor_of_weights(request, object, weights));
    else
        TD_TRY(read_list_of_weights(request, object, weights));
    if (weights->count == 0)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "the list of the classes' weights is empty");
    return TD_OK;
}

static const td_field *fields_of_loss(const td_object *kind) {
    if (td_object_is(kind, "cross_entropy"))
        return cross_entropy_fields;
    if (td_object_is(kind, "next_token"))
        return next_token_fields;
    return td_object_is(kind, "bce") ? bce_fields : distance_fields;
}

static td_status read_loss(td_request *request, const td_object *object, td_loss *loss) {
    td_error *error = request->error;
    if (object->type != TD_OBJECT_MAP) {
        TD_TRY(td_object_check(object, TD_FIELD_STRING, "a loss that is not a map", error));
        *loss = (td_loss){.output = object->bytes};
        return TD_OK;
    }
    const td_field *fields = fields_of_loss(td_object_get(object, "kind"));
    TD_TRY(td_object_check_fields(object, fields, "the loss", error));
    *loss =
        (td_loss){.kind = td_get_string(object, "kind", ""),
                  .output = td_get_string(object, "output", NULL),
                  .target = td_get_string(object, "target", NULL),
                  .axis = td_get_integer(object, "axis", fields == cross_entropy_fields ? 1 : -1),
                  .ignore_index = td_get_integer(object, "ignore_index", IGNORE_INDEX),
                  .label_smoothing = td_get_number(object, "label_smoothing", 0),
                  .soft_targets = td_get_boolean(object, "soft_targets", false)};
    if (loss->soft_targets && loss->ignore_index != IGNORE_INDEX)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "soft targets have no 'ignore_index'");
    const td_object *weights =
        td_object_get(object, fields == bce_fields ? "pos_weight" : "weight");
    TD_TRY(read_weights(request, weights, &loss->weights));
    return loss->target ? td_check_new_name(loss->target, error) : TD_OK;
}

/* `*number` is NULL if the map lacks the key. */
static td_status read_optional_number(td_request *request, const td_object *map, const char *key,
                                      const double **number) {
    const td_object *object = td_object_get(map, key);
    if (!object)
        return TD_OK;
    double value = td_object_number(object);
    *number = td_arena_copy(request->arena, &value, 1, sizeof value, request->error);
    return *number ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

static td_status read_group(td_request *request, const td_object *object,
                            td_parameter_group *group) {
    td_error *error = request->error;
    TD_TRY(td_object_check(object, TD_FIELD_MAP, "each of 'groups'", error));
    TD_TRY(td_object_check_fields(object, group_fields, "a group", error));
    const td_object *globs = td_object_get(object, "params");
    group->globs = (td_strings){td_object_strings(globs, request->arena, error), globs->count};
    if (!group->globs.items)
        return TD_RESOURCE_EXHAUSTED;
    TD_TRY(read_optional_number(request, object, "lr_scale", &group->rate_scale));
    return read_optional_number(request, object, "weight_decay", &group->weight_decay);
}

static td_status read_groups(td_request *request, const td_object *list, td_optimizer *optimizer) {
    size_t count = td_object_count(list);
    td_parameter_group *groups =
        td_arena_alloc(request->arena, count, sizeof *groups, request->error);
    if (!groups)
        return TD_RESOURCE_EXHAUSTED;
    for (size_t i = 0; i < count; i++)
        TD_TRY(read_group(request, &list->items[i], &groups[i]));
    optimizer->groups = groups;
    optimizer->group_count = count;
    return TD_OK;
}

static td_status read_betas(const td_object *betas, td_optimizer *optimizer, td_error *error) {
    if (betas->count != 2)
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "'betas' is two numbers, not %u", betas->count);
    for (size_t i = 0; i < 2; i++)
        TD_TRY(td_object_check(&betas->items[i], TD_FIELD_NUMBER, "each of 'betas'", error));
    optimizer->beta1 = td_object_number(&betas->items[0]);
    optimizer->beta2 = td_object_number(&betas->items[1]);
    return TD_OK;
}

static td_status read_optimizer(const td_object *object, td_optimizer *optimizer, td_error *error) {
    const td_object *kind = td_object_get(object, "kind"), *betas = td_object_get(object, "betas");
    bool adamw = td_object_is(kind, "adamw"), adam = adamw || td_object_is(kind, "adam");
    if (!adam && !td_object_is(kind, "sgd") && (!kind || td_object_has_bytes(kind)))
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "the optimizer's 'kind' must be 'sgd', 'adam' or 'adamw'");
    TD_TRY(td_object_check_fields(object, adam ? adam_fields : sgd_fields, "the optimizer", error));
    *optimizer = (td_optimizer){
        .kind = td_get_string(object, "kind", ""),
        .learning_rate = td_get_number(object, "lr", LEARNING_RATE),
        .weight_decay = td_get_number(object, "weight_decay", adamw ? ADAMW_DECAY : 0),
        .maximize = td_get_boolean(object, "maximize", false),
        .momentum = td_get_number(object, "momentum", 0),
        .dampening = td_get_number(object, "dampening", 0),
        .nesterov = td_get_boolean(object, "nesterov", false),
        .beta1 = adam ? BETA1 : 0,
        .beta2 = adam ? BETA2 : 0,
        .epsilon = td_get_number(object, "eps", adam ? EPSILON : 0),
        .amsgrad = td_get_boolean(object, "amsgrad", false),
        .lazy = td_get_boolean(object, "lazy", false),
    };
    if (td_get_boolean(object, "decoupled_weight_decay", false))
        optimizer->kind = "adamw";
    return betas ? read_betas(betas, optimizer, error) : TD_OK;
}

static td_status read_options(td_request *request, td_trainer_options *options) {
    const td_object *arguments = request->arguments, *names = td_object_get(arguments, "params");
    td_error *error = request->error;
    td_tensor *random = NULL;
    TD_TRY(td_request_random(request, &random));
    int64_t any_seed = td_tensor_int(random, 0) ^ td_tensor_int(random, 1);
    td_tensor_release(random);
    *options = (td_trainer_options){.clip_norm = td_get_number(arguments, "clip_norm", 0),
                                    .accumulate = td_get_integer(arguments, "accumulate", 1),
                                    .seed = td_get_integer(arguments, "seed", any_seed)};
    const td_object *dtype = td_object_get(arguments, "compute_dtype");
    options->bfloat16 = td_object_is(dtype, "bfloat16");
    if (dtype && !options->bfloat16 && !td_object_is(dtype, "float32"))
        return TD_FAIL(error, TD_INVALID_ARGUMENT,
                       "'compute_dtype' is float32 or bfloat16, not \"%.200s\"", dtype->bytes);
    if (names) {
        options->parameters =
            (td_strings){td_object_strings(names, request->arena, error), names->count};
        if (!options->parameters.items)
            return TD_RESOURCE_EXHAUSTED;
    }
    TD_TRY(read_loss(request, td_object_get(arguments, "loss"), &options->loss));
    const td_object *optimizer = td_object_get(arguments, "optimizer");
    TD_TRY(read_optimizer(optimizer, &options->optimizer, error));
    return read_groups(request, td_object_get(optimizer, "groups"), &options->optimizer);
}

static td_status train_create(td_request *request) {
    const char *name = td_get_string(request->arguments, "name", "");
    td_trainer_options options;
    td_named_model *source = NULL, *named = NULL;
    TD_TRY(td_check_new_name(name, request->error));
    TD_TRY(read_options(request, &options));
    TD_TRY(td_request_model(request, &source));
    if (source->trainer)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                       "'%s' is a trainer; publish it to train its weights anew", source->name);

    TD_TRY(td_named_model_build_trainer(&request->job, name, source->model, &options, &named));
    td_strings parameters = td_trainer_parameters(named->trainer);
    td_write_strings(td_key(&request->reply, "params"), parameters.items, parameters.count);
    td_status status = td_request_install_model(request, named);
    td_named_model_release(named);
    return status;
}

/* Makes the replicas of a trainer equal, as the start of a step in a group does, without a step. */
static td_status train_sync(td_request *request) {
    td_named_model *named = NULL;
    TD_TRY(td_request_model(request, &named));
    if (!named->trainer)
        return TD_FAIL(request->error, TD_INVALID_ARGUMENT, "'%s' is not a trainer", named->name);
    bool is_joint = false;
    TD_TRY(td_joint_run_decide(&request->job, named, false, &is_joint));
    if (!is_joint)
        return TD_OK;
    td_joint_run joint = {
        .replica = {.job = &request->job, .arena = request->arena, .named = named}};
    return td_joint_run_end(&joint, td_joint_run_begin(&joint, NULL));
}

static const td_method methods[] = {
    {"train.sync", train_sync, TD_ON_POOL,
     .arguments = {{"graph", TD_FIELD_STRING, .required = true}}},
    {"train.create", train_create, TD_ON_POOL,
     .arguments = {{"name", TD_FIELD_STRING, .required = true},
                   {"graph", TD_FIELD_STRING, .required = true},
                   {"loss", TD_FIELD_ANY, .required = true},
                   {"optimizer", TD_FIELD_MAP, .required = true},
                   {"params", TD_FIELD_STRINGS},
                   {"clip_norm", TD_FIELD_NUMBER},
                   {"accumulate", TD_FIELD_INTEGER},
                   {"seed", TD_FIELD_INTEGER},
                   {"compute_dtype", TD_FIELD_STRING}}},
};
TD_REGISTER_METHODS(methods);
