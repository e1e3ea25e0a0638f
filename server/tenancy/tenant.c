#include "server/tenancy/tenant.h"

#include "protocol/base/account.h"
#include "server/models/catalog/catalog.h"
#include "server/server.h"
#include "server/tenancy/statistics.h"

#include <string.h>

#define OVERDRAFT_BYTES ((size_t)256 << 10)

static td_status fill(td_tenant *tenant, td_server *server, td_error *error) {
    tenant->account =
        td_account_create("--tenant-memory", server->config->tenant_memory, server->account);
    tenant->overdraft = td_account_create("the overdraft", OVERDRAFT_BYTES, NULL);
    if (!tenant->account || !tenant->overdraft || !td_account_make_tenant(tenant->account))
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "the system has no memory for a tenant");
    tenant->statistics = td_alloc_zeroed(NULL, 1, sizeof *tenant->statistics, error);
    if (!tenant->statistics)
        return TD_RESOURCE_EXHAUSTED;
    TD_TRY(td_data_folder_init(&tenant->data_folder, server->config, tenant->name, error));
    return td_catalog_create(&tenant->data_folder, tenant->account, &server->preloaded,
                             &tenant->catalog, error);
}

td_status td_tenant_create(td_server *server, const char *name, td_tenant **tenant,
                           td_error *error) {
    td_tenant *made = td_alloc_zeroed(NULL, 1, sizeof *made, error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    snprintf(made->name, sizeof made->name, "%s", name);
    made->config = server->config;
    td_status status = fill(made, server, error);
    if (status == TD_OK)
        *tenant = made;
    else
        td_tenant_destroy(made);
    return status;
}

void td_tenant_destroy(td_tenant *tenant) {
    if (!tenant)
        return;
    td_catalog_destroy(tenant->catalog);
    td_map_clear(&tenant->shared_sessions);
    td_free(tenant->statistics);
    td_account_release(tenant->account);
    td_account_release(tenant->overdraft);
    td_free(tenant);
}
