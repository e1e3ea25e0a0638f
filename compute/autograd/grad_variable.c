#include "compute/autograd/grad_variable.h"

#include "compute/plan/argument.h"

#include <string.h>

/* The `tracking` of a variable that shows a total. */
typedef struct {
    td_sum *sum;      /* NULL once it is zeroed */
    td_tensor *shown; /* what the variable was last refreshed with; NULL while it is stale */
    bool dense;       /* whether a zero total is shown as dense, or as row-sparse */
} total;

struct td_journal_entry {
    SLIST_ENTRY(td_journal_entry) link;
    td_scope *scope; /* set if the variable is new */
    td_variable *variable;
    td_tensor *value; /* the old one; NULL if the write cannot be undone */
    total before;     /* the old state, if the variable is a total */
};

static void clear_total(total *state) {
    td_sum_release(state->sum);
    td_tensor_release(state->shown);
    *state = (total){.dense = state->dense};
}

static void forget_total(void *tracking) {
    clear_total(tracking);
    td_free(tracking);
}

bool td_variable_is_total(const td_variable *variable) {
    return variable && variable->tracking && variable->forget == forget_total;
}

static total *total_of(const td_variable *variable) {
    return td_variable_is_total(variable) ? variable->tracking : NULL;
}

bool td_variable_is_stale(const td_variable *variable) {
    const total *state = total_of(variable);
    return state && !state->shown;
}

void td_total_zero(td_variable *variable) {
    total *state = total_of(variable);
    if (state)
        clear_total(state);
}

static td_status make_zero(td_job *job, const td_tensor *like, bool dense, td_tensor **zero) {
    td_shape shape = td_dense_shape(like);
    if (dense) {
        TD_TRY(td_tensor_create(job, like->dtype, &shape, zero));
        memset((*zero)->data, 0, td_tensor_bytes(*zero));
        return TD_OK;
    }
    int64_t height = shape.sizes[0];
    shape.sizes[0] = 0;
    td_tensor *parts[2] = {0};
    td_status status = td_tensor_create(job, TD_INT64, &TD_SHAPE(0), &parts[0]);
    if (status == TD_OK)
        status = td_tensor_create(job, like->dtype, &shape, &parts[1]);
    if (status == TD_OK)
        status = td_tensor_row_sparse(job, parts[0], parts[1], height, zero);
    td_tensors_release(parts, 2);
    return status;
}

td_status td_variable_refresh(td_job *job, td_variable *variable) {
    if (!td_variable_is_stale(variable))
        return TD_OK;
    /* A stale value is some earlier gradient or total, so it has the right type. */
    total *state = variable->tracking;
    TD_TRY(state->sum ? td_sum_read(job, &state->sum, variable->value->dtype, &state->shown)
                      : make_zero(job, variable->value, state->dense, &state->shown));
    td_variable_set(variable, state->shown);
    return TD_OK;
}

static td_status note(td_journal *journal, td_variable *variable, bool undoable) {
    struct td_journal_entry *entry =
        td_arena_alloc(&journal->arena, 1, sizeof *entry, &journal->job->error);
    if (!entry)
        return TD_RESOURCE_EXHAUSTED;
    *entry = (struct td_journal_entry){.variable = variable};
    SLIST_INSERT_HEAD(&journal->entries, entry, link);
    const total *state = total_of(variable);
    if (undoable)
        entry->value = td_tensor_retain(variable->value);
    if (undoable && state)
        entry->before =
            (total){td_sum_retain(state->sum), td_tensor_retain(state->shown), state->dense};
    return TD_OK;
}

td_status td_journal_note(td_journal *journal, td_variable *variable) {
    return note(journal, variable, !journal->final);
}

static td_status open_total(td_journal *journal, td_scope *scope, const char *name,
                            td_variable **variable) {
    td_job *job = journal->job;
    TD_TRY(td_scope_declare(scope, name, variable, &job->error));
    td_status status = note(journal, *variable, true);
    if (status != TD_OK) {
        td_scope_abandon(scope, name);
        return status;
    }
    if (!(*variable)->value)
        SLIST_FIRST(&journal->entries)->scope = scope;
    if (!(*variable)->tracking) {
        (*variable)->tracking = td_alloc_zeroed(job->account, 1, sizeof(total), &job->error);
        (*variable)->forget = forget_total;
    }
    return (*variable)->tracking ? TD_OK : TD_RESOURCE_EXHAUSTED;
}

td_status td_total_add(td_journal *journal, td_scope *scope, const char *name,
                       td_tensor *gradient) {
    td_variable *variable = NULL;
    TD_TRY(open_total(journal, scope, name, &variable));
    total *state = variable->tracking;
    /* A graph's update has written the total since it was shown, as an all-reduce does. */
    if (state->shown && state->shown != variable->value) {
        clear_total(state);
        TD_TRY(td_sum_add(journal->job, &state->sum, variable->value));
        state->dense = variable->value->kind != TD_ROW_SPARSE;
    }
    state->dense = (state->sum && state->dense) || gradient->kind != TD_ROW_SPARSE;
    TD_TRY(td_sum_add(journal->job, &state->sum, gradient));
    td_tensors_release(&state->shown, 1);
    td_variable_set(variable, gradient); /* Stale, but of the type that a refresh needs. */
    return TD_OK;
}

static void undo(struct td_journal_entry *entry) {
    if (entry->scope) {
        td_scope_drop(entry->scope, entry->variable->name);
    } else if (entry->value) {
        td_variable_set(entry->variable, entry->value);
        total *state = total_of(entry->variable);
        if (state) { /* Swapped, so that closing the journal releases the newer state. */
            total undone = *state;
            *state = entry->before;
            entry->before = undone;
        }
    }
}

td_status td_journal_close(td_journal *journal, td_status status, void (*kept)(td_variable *)) {
    struct td_journal_entry *entry = NULL;
    SLIST_FOREACH (entry, &journal->entries, link) {
        if (status == TD_OK)
            kept(entry->variable);
        else
            undo(entry);
        td_tensor_release(entry->value);
        clear_total(&entry->before);
    }
    td_arena_clear(&journal->arena);
    SLIST_INIT(&journal->entries);
    return status;
}
