/* Trainers. A trainer is a model whose every run is one step: the source graph, its loss, the
 * loss's gradients and the optimizer, planned together and committed all or none.
 *
 * Making one chooses the parameters (parameters.h), and adds a loss node and a step node to the
 * source's description (trainer_desc.h). That is loaded like any model. Whenever it is planned, the
 * step node expands into the gradients and the updates (training_step.c).
 *
 * The model's variables are the source's, each parameter's `NAME@SLOT` state, and those named
 * below. One job at a time. */
#pragma once

#include "compute/exec/models/model.h"

#define TD_STEP_VARIABLE "@step"     /* int64: how many updates were applied */
#define TD_RANDOM_VARIABLE "@random" /* int64[2]: the seed, and how many runs succeeded */
#define TD_RATE_VARIABLE "@lr"       /* float64: a setting, and no part of the state */

/* int64[TD_PLACE_SIZE]: how far the client has come in its data. It is kept for the client, so that
 * a checkpoint or a new replica gets it along with the weights. All zeros until a step sets it. */
#define TD_PLACE_VARIABLE "@place"
enum { TD_PLACE_EPOCH, TD_PLACE_ROW, TD_PLACE_ROW_COUNT, TD_PLACE_SIZE };

/* A step can fetch this: what TD_STEP_VARIABLE will be once it commits. */
#define TD_NEXT_STEP TD_STEP_VARIABLE "@next"

typedef struct td_trainer td_trainer;

/* The options mean what PyTorch's do. Those of another kind must be zero. */
typedef struct {
    /* "cross_entropy", "next_token", "bce", "mse" or "l1"; NULL if `output` is the loss itself */
    const char *kind;
    const char *output; /* any value of the graph; NULL for the usual one */
    const char *target; /* an input, which is added unless the graph has it; NULL likewise */
    int64_t axis;       /* of the classes */
    int64_t ignore_index;
    td_floats weights; /* by class: the `weight` of cross entropy, or the `pos_weight` of "bce" */
    double label_smoothing;
    bool soft_targets; /* the target has a probability for each class */
} td_loss;

/* Options for some of the parameters. Each takes an option from the first group that matches it and
 * sets that option. */
typedef struct {
    td_strings globs;
    const double *rate_scale, *weight_decay; /* or NULL */
} td_parameter_group;

/* The options mean what PyTorch's do. Those of another kind must be zero. */
typedef struct {
    const char *kind; /* "sgd", "adam" or "adamw" */
    double learning_rate, weight_decay;
    bool maximize;
    double momentum, dampening;
    bool nesterov;
    double beta1, beta2, epsilon;
    bool amsgrad;
    bool lazy; /* a row-sparse gradient updates only its rows, as with SparseAdam */
    const td_parameter_group *groups;
    size_t group_count;
} td_optimizer;

typedef struct {
    td_loss loss;
    td_optimizer optimizer;
    td_strings parameters; /* names or globs; without `items`, the default ones */
    double clip_norm;      /* of all the gradients together; 0 for no limit */
    int64_t accumulate;    /* runs for each update */
    int64_t seed;
    bool bfloat16; /* a step's float32 products and convolutions are computed in that */
} td_trainer_options;

/* It copies what it needs of the options, and shares with `source` what neither of them writes. */
TD_MUST_USE td_status td_trainer_create(td_job *job, const td_model *source,
                                        const td_trainer_options *options, td_trainer **trainer);
void td_trainer_destroy(td_trainer *trainer);

td_model *td_trainer_model(const td_trainer *trainer);
td_strings td_trainer_parameters(const td_trainer *trainer);
int64_t td_trainer_step(const td_trainer *trainer);

/* The one output of a step, which is called "loss". */
const td_port *td_trainer_loss(const td_trainer *trainer);

/* The outputs of the source graph. */
const td_port *td_trainer_outputs(const td_trainer *trainer, size_t *count);

/* Takes a step, as td_model_run would, with the trainer's own random state. The fetch "loss" is
 * the batch's loss, and "grad_norm" the norm of its gradients before clipping. `learning_rate` is
 * for this step alone, or NULL. A decoder needs only its tokens; see decoder_feeds.h. */
TD_MUST_USE td_status td_trainer_run(td_job *job, td_trainer *trainer, const td_run *run,
                                     const double *learning_rate);

/* A decoder's trainer makes up some inputs from its tokens, if they are not fed (decoder_feeds.h).
 */
bool td_trainer_is_decoder(const td_trainer *trainer);
bool td_trainer_makes_up(const td_trainer *trainer, const td_port *input);

/* As td_model_plan, for a step. A decoder's feeds are completed, so they need their elements. */
TD_MUST_USE td_status td_trainer_plan(td_job *job, const td_trainer *trainer, const td_run *run,
                                      td_plan **plan);

/* Runs the source graph on the current weights, without dropout or updates. It needs the target
 * only to fetch "loss". */
TD_MUST_USE td_status td_trainer_evaluate(td_job *job, td_trainer *trainer, const td_run *run);

/* What td_model_create needs to make that form a model of its own: a description, and the
 * current weights in `options`. Both are in the arena, and borrow from the trainer. */
TD_MUST_USE td_status td_trainer_inference_form(const td_trainer *trainer, td_arena *arena,
                                                td_graph_desc *desc, td_model_options *options,
                                                td_error *error);
