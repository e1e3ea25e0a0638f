#include "compute/autograd/leaf.h"

#include "compute/plan/argument.h"

#include <inttypes.h>
#include <string.h>

td_leaf *td_leaf_retain(td_leaf *leaf) {
    leaf->references++;
    return leaf;
}

void td_leaf_release(td_leaf *leaf) {
    if (leaf && --leaf->references == 0)
        td_free(leaf);
}

static void remove_hook(td_leaf *leaf, td_hook *hook) {
    TAILQ_REMOVE(&leaf->hooks, hook, link);
    if (hook->destroy)
        hook->destroy(hook->context);
    td_free(hook);
}

static void forget_leaf(void *tracking) {
    td_leaf *leaf = tracking;
    for (td_hook *hook = TAILQ_FIRST(&leaf->hooks), *next = NULL; hook; hook = next) {
        next = TAILQ_NEXT(hook, link);
        remove_hook(leaf, hook);
    }
    leaf->variable = NULL;
    td_leaf_release(leaf);
}

/* A variable's `forget` function tells what its `tracking` is: a leaf, a total or a recorded
 * result. */
td_leaf *td_leaf_of(const td_variable *variable) {
    return variable && variable->forget == forget_leaf ? variable->tracking : NULL;
}

static bool can_train(const td_tensor *value) {
    return td_dtype_in(value->dtype, TD_FLOATS) &&
           (value->kind == TD_DENSE || value->kind == TD_RAGGED);
}

static bool fits(const td_leaf *leaf, const td_tensor *value) {
    return leaf && can_train(value) && value->dtype == leaf->dtype &&
           td_shape_equal(&value->shape, &leaf->shape);
}

void td_variable_untrack(td_variable *variable) {
    if (!variable || !variable->tracking)
        return;
    const td_leaf *leaf = td_leaf_of(variable);
    if (leaf)
        td_scope_drop(leaf->scope, leaf->gradient_name);
    variable->forget(variable->tracking);
    variable->tracking = NULL;
}

void td_variable_written(td_variable *variable) {
    if (!td_variable_is_total(variable) && !fits(td_leaf_of(variable), variable->value))
        td_variable_untrack(variable);
}

static td_leaf *make_leaf(td_job *job, td_scope *scope, const char *name, const td_tensor *value) {
    td_arena arena = {.account = job->account};
    const char *gradient_name = td_gradient_name(&arena, name, &job->error);
    size_t size = gradient_name ? strlen(gradient_name) + 1 : 0;
    td_leaf *leaf = size ? td_alloc(job->account, sizeof *leaf + size, &job->error) : NULL;
    if (leaf) {
        *leaf = (td_leaf){
            .references = 1, .scope = scope, .dtype = value->dtype, .shape = value->shape};
        TAILQ_INIT(&leaf->hooks);
        memcpy(leaf->gradient_name, gradient_name, size);
    }
    td_arena_clear(&arena);
    return leaf;
}

td_status td_scope_put_trainable(td_job *job, td_scope *scope, const char *name, td_tensor *value) {
    if (!can_train(value))
        return TD_FAIL(&job->error, TD_INVALID_TYPE,
                       "only a dense or ragged float can require a gradient, and '%s' is %s %s",
                       name, td_kind_name(value->kind), td_dtype_name(value->dtype));
    td_variable *variable = NULL;
    TD_TRY(td_scope_declare(scope, name, &variable, &job->error));
    if (!fits(td_leaf_of(variable), value)) {
        td_leaf *leaf = make_leaf(job, scope, name, value);
        if (!leaf) {
            td_scope_abandon(scope, name);
            return TD_RESOURCE_EXHAUSTED;
        }
        td_variable_untrack(variable);
        leaf->variable = variable;
        variable->tracking = leaf;
        variable->forget = forget_leaf;
    }
    td_variable_set(variable, value);
    return TD_OK;
}

td_status td_leaf_add_hook(td_job *job, td_leaf *leaf, const td_hook *hook) {
    td_hook *copy = td_alloc(job->account, sizeof *copy, &job->error);
    if (!copy)
        return TD_RESOURCE_EXHAUSTED;
    *copy = *hook;
    TAILQ_INSERT_TAIL(&leaf->hooks, copy, link);
    return TD_OK;
}

bool td_leaf_remove_hook(td_leaf *leaf, int64_t id) {
    td_hook *hook = NULL;
    TAILQ_FOREACH (hook, &leaf->hooks, link)
        if (hook->id == id) {
            remove_hook(leaf, hook);
            return true;
        }
    return false;
}

void td_leaf_zero(td_leaf *leaf) {
    td_total_zero(td_scope_find_local(leaf->scope, leaf->gradient_name));
}

td_status td_gradient_check(const td_tensor *gradient, const td_tensor *value, td_error *error) {
    if (gradient->kind == TD_ARRAY || gradient->dtype != value->dtype)
        return TD_FAIL(error, TD_INVALID_TYPE, "the gradient is %s, and must be %s",
                       gradient->kind == TD_ARRAY ? "an array" : td_dtype_name(gradient->dtype),
                       td_dtype_name(value->dtype));
    td_shape given = td_dense_shape(gradient), wanted = td_dense_shape(value);
    if (!td_shape_equal(&given, &wanted))
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "the gradient has shape %s, and must have %s",
                       td_shape_text(&given).text, td_shape_text(&wanted).text);
    return TD_OK;
}

static td_status call_hook(td_journal *journal, const td_leaf *leaf, const td_hook *hook,
                           td_tensor **gradient) {
    td_error *error = &journal->job->error;
    td_status status = hook->call(journal, leaf->scope, hook->context, gradient);
    if (status == TD_OK && gradient)
        status = td_gradient_check(*gradient, leaf->variable->value, error);
    if (status != TD_OK)
        td_error_prepend(error, "hook %" PRId64 " of '%s': ", hook->id, leaf->variable->name);
    return status;
}

static td_status take_gradient(td_journal *journal, const td_leaf *leaf, td_tensor **gradient) {
    td_error *error = &journal->job->error;
    td_status status = td_gradient_check(*gradient, leaf->variable->value, error);
    if (status != TD_OK) {
        td_error_prepend(error, "'%s': ", leaf->variable->name);
        return status;
    }
    const td_hook *hook = NULL;
    TAILQ_FOREACH (hook, &leaf->hooks, link)
        if (hook->when == TD_INCOMING)
            TD_TRY(call_hook(journal, leaf, hook, gradient));
    return td_total_add(journal, leaf->scope, leaf->gradient_name, *gradient);
}

/* Nothing can fail after the last hook, so the journal keeps no old values for that one, and it can
 * update its variables in place. */
static td_status run_reduced_hooks(td_journal *journal, td_leaf *const *leaves, size_t count) {
    const td_hook *hook = NULL;
    size_t left = 0;
    for (size_t i = 0; i < count; i++)
        TAILQ_FOREACH (hook, &leaves[i]->hooks, link)
            left += hook->when == TD_REDUCED;
    for (size_t i = 0; i < count; i++)
        TAILQ_FOREACH (hook, &leaves[i]->hooks, link)
            if (hook->when == TD_REDUCED) {
                left--;
                journal->final = left == 0;
                TD_TRY(call_hook(journal, leaves[i], hook, NULL));
            }
    for (size_t i = 0; i < count; i++)
        TAILQ_FOREACH (hook, &leaves[i]->hooks, link)
            if (hook->clear)
                td_leaf_zero(leaves[i]);
    return TD_OK;
}

td_status td_leaves_accumulate(td_job *job, const td_delivery *delivery) {
    td_journal journal = {.job = job, .arena = {.account = job->account}};
    td_status status = TD_OK;
    for (size_t i = 0; i < delivery->count && status == TD_OK; i++)
        status = take_gradient(&journal, delivery->leaves[i], &delivery->gradients[i]);
    if (status == TD_OK && delivery->taken)
        status = delivery->taken(delivery->context, delivery->gradients);
    if (status == TD_OK)
        status = run_reduced_hooks(&journal, delivery->leaves, delivery->count);
    return td_journal_close(&journal, status, td_variable_written);
}

td_status td_leaf_fire(td_job *job, td_leaf *leaf) {
    td_journal journal = {.job = job, .arena = {.account = job->account}};
    return td_journal_close(&journal, run_reduced_hooks(&journal, &leaf, 1), td_variable_written);
}
