/* A tenant: those who share published models, checkpoints and quotas. It lives as long as the
 * server. */
#pragma once

#include "protocol/base/map.h"
#include "server/host/config.h"
#include "server/models/data_folder.h"

#include <stdatomic.h>

#define TD_DEFAULT_TENANT "default"

struct td_server;

typedef struct td_tenant {
    /* Constant. */
    char name[TD_MAX_FILE_NAME + 1];
    const td_config *config;
    td_account *account;
    td_account *overdraft; /* lets a small request be heard when `account` is full */
    struct td_catalog *catalog;

    /* Any thread. */
    td_data_folder data_folder;
    atomic_size_t members; /* its sessions that are in a group, or are joining one */

    /* Loop thread only. */
    struct td_tenant *next;
    td_map shared_sessions; /* by id */
    size_t sessions, connections;
    struct td_statistics *statistics;
} td_tenant;

TD_MUST_USE td_status td_tenant_create(struct td_server *server, const char *name,
                                       td_tenant **tenant, td_error *error);
void td_tenant_destroy(td_tenant *tenant);
