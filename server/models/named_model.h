/* A model: a model under a name, in a session or published. Any thread may retain and release
 * one. A session's model belongs to its running request; a published one never changes. */
#pragma once

#include "compute/exec/models/model.h"
#include "server/rpc/request.h"

/* What server/methods/replica_run.c remembers of a model. */
typedef struct {
    uint64_t epoch; /* of the group that its plans are for; 0 for none */
    int64_t runs;   /* since its variables were last made equal */
    bool is_equal;  /* its variables are the other members' */
    bool is_proved; /* to keep them so, but for those of `own_hash` */
    uint64_t own_hash, fingerprint;
    uint64_t details; /* a hash of what the fingerprint leaves out, such as constants */
    bool may_drift;   /* the members' details differ, so each run compares the variables */
} td_replica_state;

typedef struct td_named_model {
    atomic_long references;
    const char *name;
    td_model *model;
    int64_t version;            /* 0 unless it is published */
    struct td_batcher *batcher; /* or NULL */
    struct td_trainer *trainer; /* or NULL; then `model` is its step */
    td_replica_state replica;

    /* Of a session's graph: the version that the session has since published under this name from
     * another graph, or 0. While the name is published, a run could mean either, and is refused. */
    int64_t hidden_version;
    bool has_unchecked_state; /* its trainer was given a state, which no step has followed yet */
    int64_t draws;            /* how many runs of a session's model have drawn random numbers */
} td_named_model;

/* Copies the name, and retains the model. */
TD_MUST_USE td_status td_named_model_create(td_job *job, const char *name, td_model *model,
                                            td_named_model **named);

/* The same, with a new model. */
TD_MUST_USE td_status td_named_model_build(td_job *job, const char *name, const td_graph_desc *desc,
                                           const td_model_options *options, td_named_model **named);

/* To be called after its variables were written from outside a run. */
void td_named_model_written(td_named_model *named);

/* Whether it is published or preloaded, rather than the session's own. */
bool td_named_model_is_shared(const td_named_model *named, const td_request *request);

td_named_model *td_named_model_retain(td_named_model *named);
void td_named_model_release(td_named_model *named);

/* Looks for a graph of the session, and then for a published `name` or `name@version`, which may
 * have to be read from the disk. The request holds the reference. Not on the loop thread. */
TD_MUST_USE td_status td_named_model_find(td_request *request, const char *name,
                                          td_named_model **named);

/* Commits a model, whose name has passed td_check_new_name, to the session, in place of any of that
 * name. It retains the model, and writes `hides_published` into the reply if the name is a
 * published one too. It fails, and changes nothing, if the reply has failed. */
TD_MUST_USE td_status td_named_model_install(td_request *request, td_named_model *named);

/* Whether the session had a graph of that name. */
bool td_named_model_uninstall(td_session *session, const char *name);

/* What td_model_create needs to make another model like the model's, with the same weights;
 * of a trainer, that is the form in which it evaluates.
 * Both are in the request's arena, and borrow from the model. */
TD_MUST_USE td_status td_named_model_definition(td_request *request, const td_named_model *named,
                                                td_graph_desc *desc, td_model_options *options);

/* Writes `inputs`, `outputs` and what else graph.list says of a model, as entries of an open map.
 */
void td_reply_model_entries(td_request *request, const td_named_model *named);
