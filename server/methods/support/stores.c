#include "server/methods/support/stores.h"

#include "server/models/name_rules.h"
#include "server/rpc/arguments.h"

TD_OUT_OF_LINE static td_status check_distinct(td_request *request, td_store *stores,
                                               size_t count) {
    td_map seen = {.account = request->job.account};
    td_status status = TD_OK;
    for (td_store *store = stores; store < stores + count && status == TD_OK; store++) {
        if (!store->name)
            continue;
        if (td_map_get(&seen, store->name))
            status = TD_FAIL(request->error, TD_INVALID_ARGUMENT,
                             "two results cannot both be stored in \"%.200s\"", store->name);
        else
            status = td_map_put(&seen, store->name, store, request->error);
    }
    td_map_clear(&seen);
    return status;
}

td_status td_stores_prepare(td_request *request, td_store *stores, size_t count) {
    if (count > 1)
        TD_TRY(check_distinct(request, stores, count));
    for (td_store *store = stores; store < stores + count; store++) {
        if (!store->name)
            continue;
        TD_TRY(td_check_new_name(store->name, request->error));
        TD_TRY(td_request_will_declare(request, store->name));
        TD_TRY(td_scope_declare(request->session->variables, store->name, &store->variable,
                                request->error));
    }
    return TD_OK;
}

td_status td_stores_check(td_request *request, const td_store *stores, td_tensor *const *results,
                          size_t count, const td_record *record) {
    for (size_t i = 0; record && i < count; i++)
        TD_TRY(td_record_check_store(record, results[i], stores[i].variable, request->error));
    return TD_OK;
}

td_status td_stores_finish(td_request *request, const td_store *stores, td_tensor *const *results,
                           size_t count, td_record *record, td_status status) {
    for (size_t i = 0; i < count; i++) {
        if (stores[i].variable && status == TD_OK)
            td_record_store(record, i, results[i], stores[i].variable);
        else if (stores[i].variable)
            td_scope_abandon(request->session->variables, stores[i].name);
    }
    return status;
}
