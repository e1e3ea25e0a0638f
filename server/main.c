/* tensord: reads its settings, and ties the server to the process's signals. */
#include "compute/core/device.h"
#include "compute/cpu/isa.h"
#include "server/listener.h"
#include "server/log.h"
#include "server/server.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#define EXIT_USAGE 2

static const int handled_signals[] = {SIGTERM, SIGINT, SIGHUP};

static void on_signal(uv_signal_t *handle, int number) {
    td_server *server = handle->loop->data;
    if (number == SIGHUP) {
        td_server_reload(server);
    } else {
        TD_LOG(TD_INFO, "draining");
        td_server_drain(server);
    }
}

static void on_input(uv_poll_t *handle, int status, int events) {
    (void)events;
    char ignored[256];
    if (status == 0 && read(STDIN_FILENO, ignored, sizeof ignored) > 0)
        return;
    uv_poll_stop(handle);
    TD_LOG(TD_INFO, "standard input closed");
    td_server_drain(handle->loop->data);
}

static void prepare_process(void) {
    /* A closed socket and a file size limit are errors to report, and no reason to die. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

static td_status serve(const td_config *config, td_error *error) {
    td_server *server = NULL;
    TD_TRY(td_isa_check_override(error));
    TD_TRY(td_server_create(config, &server, error));

    uv_signal_t signals[TD_COUNT_OF(handled_signals)];
    for (size_t i = 0; i < TD_COUNT_OF(signals); i++) {
        uv_signal_init(&server->loop, &signals[i]);
        uv_signal_start(&signals[i], on_signal, handled_signals[i]);
    }
    uv_poll_t input;
    bool watches = config->exit_with_stdin && !uv_poll_init(&server->loop, &input, STDIN_FILENO);
    td_status status = TD_OK;
    if (watches)
        uv_poll_start(&input, UV_READABLE, on_input);
    else if (config->exit_with_stdin)
        status = TD_FAIL(error, TD_INVALID_ARGUMENT, "--exit-with-stdin needs a pipe or terminal");

    if (status == TD_OK)
        status = td_listeners_open(server, stdout, error);
    if (status == TD_OK) {
        TD_LOG(TD_INFO, "ready", "version", TD_VERSION, "isa", td_isa_name(td_isa_chosen()));
        td_server_run(server);
        TD_LOG(TD_INFO, "stopped");
    }

    for (size_t i = 0; i < TD_COUNT_OF(signals); i++)
        uv_close((uv_handle_t *)&signals[i], NULL);
    signal(SIGTERM, SIG_IGN); /* A late one must not spoil a clean exit. */
    if (watches)
        uv_close((uv_handle_t *)&input, NULL);
    td_server_destroy(server);
    return status;
}

int main(int count, char **words) {
    td_config config;
    td_error error;
    int exit_status = EXIT_SUCCESS;
    if (td_config_read(&config, (const char *const *)words + 1, (size_t)count - 1, &error)) {
        exit_status = EXIT_USAGE;
    } else if (config.help) {
        td_config_print_help(stdout);
    } else if (config.version) {
        puts("tensord " TD_VERSION);
    } else {
        td_log_set_level(config.log_level);
        prepare_process();
        td_devices_start();
        exit_status = serve(&config, &error) == TD_OK ? EXIT_SUCCESS : EXIT_FAILURE;
        td_devices_stop();
    }
    if (exit_status != EXIT_SUCCESS)
        fprintf(stderr, "tensord: %s\n", error.message);
    td_config_clear(&config);
    return exit_status;
}
