/* The adapters that a model has. These only read it. */
#pragma once

#include "compute/adapt/layers.h"

/* After a module's name, these name its adapter's matrices, as they do in peft's files. */
#define TD_ADAPTER_A ".lora_A.weight"
#define TD_ADAPTER_B ".lora_B.weight"

bool td_is_adapter_name(const char *variable);

/* Whether it, or a subgraph of it, has a Lora node. */
bool td_has_adapters(const td_loaded_graph *graph);

typedef struct {
    const char *module, *a, *b;
    double scale;
    const char *weight; /* the float variable that it can be merged into, or NULL */
    bool is_transposed; /* that is [inputs, outputs] */
} td_adapter;

/* Lists each once, in the order of the graph. The list is in the arena, and borrows from the model.
 */
TD_MUST_USE td_status td_list_adapters(td_job *job, const td_model *model, td_arena *arena,
                                       td_adapter **adapters, size_t *count);
