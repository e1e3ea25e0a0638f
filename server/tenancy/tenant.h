/* A tenant: those who share published models, checkpoints and quotas. It lives as long as the
 * server. */
#pragma once

#include "protocol/base/map.h"
#include "protocol/safetensors/file.h"
#include "server/host/config.h"

#include <pthread.h>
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
    pthread_mutex_t disk_lock;
    atomic_ullong batches, batched_requests;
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

/* The functions below block on the disk, so a job calls them through td_job_block. Any thread. */

/* Opens DATA/TENANT/kind, or with `name` DATA/TENANT/kind/name, as td_folder_open does. Without a
 * data folder it is TD_FAILED_PRECONDITION. */
TD_MUST_USE td_status td_tenant_folder(const td_tenant *tenant, const char *kind, const char *name,
                                       bool create, int *folder, td_error *error);

/* td_file_write, within the tenant's disk quota. */
TD_MUST_USE td_status td_tenant_write(td_tenant *tenant, int folder, const char *name,
                                      const td_chunk *chunks, size_t count, td_error *error);

/* Makes the changes in a folder from td_tenant_folder durable; `name` is what that was given. If
 * the file system refuses, it logs why and gives false. The changes have taken effect either way.
 */
bool td_tenant_flush(const td_tenant *tenant, int folder, const char *name);
