#include "server/stores.h"

td_status td_stores_prepare(td_request *request, td_store *stores, size_t count) {
    for (td_store *store = stores; store < stores + count; store++) {
        if (!store->name)
            continue;
        TD_TRY(td_check_new_name(store->name, request->error));
        TD_TRY(td_scope_declare(request->session->variables, store->name, &store->variable,
                                request->error));
    }
    return TD_OK;
}

td_status td_stores_check(td_request *request, const td_store *stores, td_tensor *const *results,
                          size_t count, const td_record *record) {
    for (size_t i = 0; i < count; i++)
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
