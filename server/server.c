#include "server/server.h"

#include "compute/plan/plan.h"
#include "protocol/base/account.h"
#include "server/host/log.h"
#include "server/models/catalog/preload.h"
#include "server/net/connection.h"
#include "server/net/listener.h"
#include "server/tenancy/tokens.h"

#include <assert.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

void td_server_post(td_server *server, td_errand *errand, void (*run)(td_errand *errand)) {
    errand->run = run;
    errand->next = atomic_load(&server->errands);
    while (!atomic_compare_exchange_weak(&server->errands, &errand->next, errand))
        continue;
    uv_async_send(&server->errand_bell);
}

static void run_errands(uv_async_t *bell) {
    td_server *server = bell->loop->data;
    td_errand *oldest = NULL, *next = NULL;
    for (td_errand *errand = atomic_exchange(&server->errands, NULL); errand; errand = next) {
        next = errand->next;
        errand->next = oldest;
        oldest = errand;
    }
    for (td_errand *errand = oldest; errand; errand = next) {
        next = errand->next;
        errand->run(errand);
    }
}

static bool has_drained(const td_server *server) {
    return server->draining && server->connections == 0 && server->sessions == 0;
}

static void before_sleep(uv_prepare_t *handle) {
    td_server *server = handle->loop->data;
    td_connections_settle(server);
    server->jobs_until = 0;
    if (has_drained(server))
        uv_stop(&server->loop);
}

void td_server_note_work(td_server *server) {
    td_residency_note_work(&server->residency, server->pool);
}

td_status td_server_tenant(td_server *server, const char *name, td_tenant **tenant,
                           td_error *error) {
    td_tenant **link = &server->tenants;
    while (*link && strcmp((*link)->name, name) != 0)
        link = &(*link)->next;
    if (!*link)
        TD_TRY(td_tenant_create(server, name, link, error));
    *tenant = *link;
    return TD_OK;
}

static td_status load_tokens(td_server *server, td_error *error) {
    td_tokens *tokens = NULL;
    TD_TRY(td_tokens_read(server, &tokens, error));
    td_tokens_destroy(server->tokens);
    server->tokens = tokens;
    for (td_connection *connection = server->oldest; connection; connection = connection->newer)
        td_connection_recheck_token(connection);
    return TD_OK;
}

static td_status load_certificates(td_server *server, td_error *error) {
    struct ssl_ctx_st *tls = NULL;
    TD_TRY(td_tls_create(server->config, &tls, error));
    td_tls_destroy(server->tls);
    server->tls = tls;
    return TD_OK;
}

static void reload(td_server *server, const char *what,
                   td_status (*load)(td_server *, td_error *)) {
    td_error error;
    if (load(server, &error) == TD_OK)
        TD_LOG(TD_INFO, "reloaded", "what", what);
    else
        TD_LOG(TD_ERROR, "reload failed", "what", what, "error", error.message);
}

void td_server_reload(td_server *server) {
    if (server->config->token_file)
        reload(server, "tokens", load_tokens);
    if (server->config->tls_cert)
        reload(server, "certificates", load_certificates);
}

static td_status make_data_folder(const char *path, td_error *error) {
    if (!path)
        return TD_OK;
    int folder = mkdir(path, S_IRWXU) == 0 || errno == EEXIST
                     ? open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)
                     : -1;
    if (folder < 0)
        return TD_FAIL(error, TD_NOT_FOUND, "cannot use --data-dir %s: %s", path, strerror(errno));
    close(folder);
    return TD_OK;
}

static td_status start(td_server *server, td_error *error) {
    const td_config *config = server->config;
    server->account = td_account_create("--memory", config->memory, NULL);
    TD_TRY(td_residency_start(&server->residency, &server->loop, config, server->account, error));
    if (!config->defer_data_dir)
        TD_TRY(make_data_folder(config->data_dir, error));
    td_memory_set_reclaimer(td_plan_cache_evict);
    TD_TRY(td_pool_create((int)config->threads, &server->pool, error));
    td_server_note_work(server);
    if (config->tls_cert)
        TD_TRY(load_certificates(server, error));
    TD_TRY(td_preload_models(server->pool, server->account, config->models, &server->preloaded,
                             error));
    td_tenant *tenant = NULL;
    return config->token_file ? load_tokens(server, error)
                              : td_server_tenant(server, TD_DEFAULT_TENANT, &tenant, error);
}

td_status td_server_create(const td_config *config, td_server **server, td_error *error) {
    td_server *made = td_alloc_zeroed(NULL, 1, sizeof *made, error);
    if (!made)
        return TD_RESOURCE_EXHAUSTED;
    int failure = uv_loop_init(&made->loop);
    if (failure != 0) {
        td_free(made);
        return TD_FAIL(error, TD_RESOURCE_EXHAUSTED, "no event loop: %s", uv_strerror(failure));
    }
    made->config = config;
    made->start_time = uv_hrtime();
    made->loop.data = made;
    uv_async_init(&made->loop, &made->errand_bell, run_errands);
    uv_prepare_init(&made->loop, &made->before_sleep);
    uv_prepare_start(&made->before_sleep, before_sleep);
    uv_timer_init(&made->loop, &made->drain_timer);

    td_status status = start(made, error);
    if (status == TD_OK)
        *server = made;
    else
        td_server_destroy(made);
    return status;
}

void td_server_run(td_server *server) {
    while (!has_drained(server))
        uv_run(&server->loop, UV_RUN_DEFAULT);
}

static void stop_waiting(uv_timer_t *timer) {
    td_server *server = timer->loop->data;
    for (td_connection *connection = server->oldest; connection; connection = connection->newer)
        td_connection_dismiss(connection, TD_UNAVAILABLE, "the server is stopping");
}

void td_server_drain(td_server *server) {
    uv_timer_start(&server->drain_timer, stop_waiting,
                   server->draining ? 0 : server->config->drain_timeout_ms, 0);
    server->draining = true;
    td_listeners_close(server);
    for (td_connection *connection = server->oldest; connection; connection = connection->newer)
        td_connection_stir(connection);
    for (td_tenant *tenant = server->tenants; tenant; tenant = tenant->next)
        td_sessions_expire(tenant);
}

void td_server_destroy(td_server *server) {
    if (!server)
        return;
    td_server_drain(server);
    for (td_connection *connection = server->oldest; connection; connection = connection->newer)
        td_connection_drop(connection);
    td_server_run(server);

    td_residency_stop(&server->residency);

    /* A worker may still be ringing the bell for an errand that has been run. */
    td_pool_destroy(server->pool);
    uv_close((uv_handle_t *)&server->errand_bell, NULL);
    uv_close((uv_handle_t *)&server->before_sleep, NULL);
    uv_close((uv_handle_t *)&server->drain_timer, NULL);
    uv_run(&server->loop, UV_RUN_DEFAULT);
    int still_busy = uv_loop_close(&server->loop);
    assert(!still_busy);

    for (td_tenant *tenant = server->tenants, *next = NULL; tenant; tenant = next) {
        next = tenant->next;
        td_tenant_destroy(tenant);
    }
    td_operation_cache_clear(&server->operations);
    td_free(server->spare_request);
    td_preloaded_clear(&server->preloaded);
    td_tokens_destroy(server->tokens);
    td_tls_destroy(server->tls);
    td_account_release(server->account);
    td_free(server);
}
