/* tensord: reads its settings, and runs a server until a signal or its input stops it. */
#include "compute/core/device.h"
#include "compute/cpu/integer_isa.h"
#include "server/host/log.h"
#include "server/net/listener.h"
#include "server/server.h"
#include "server/signals.h"

#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#define EXIT_USAGE 2

static void on_input(uv_poll_t *handle, int status, int events) {
    (void)events;
    char ignored[256];
    if (status == 0 && read(STDIN_FILENO, ignored, sizeof ignored) > 0)
        return;
    uv_poll_stop(handle);
    TD_LOG(TD_INFO, "standard input closed");
    td_server_drain(handle->loop->data);
}

static void raise_descriptor_limit(void) {
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
}

/* `input` is a handle of the server's loop, so it must last until the server is destroyed. */
static td_status listen_and_run(td_server *server, uv_poll_t *input, td_error *error) {
    bool watches_input = server->context.config->exit_with_stdin;
    if (watches_input) {
        if (uv_poll_init(&server->context.loop, input, STDIN_FILENO) != 0)
            return TD_FAIL(error, TD_INVALID_ARGUMENT,
                           "--exit-with-stdin needs a pipe or terminal");
        uv_poll_start(input, UV_READABLE, on_input);
    }
    td_status status = td_listeners_open(&server->network, stdout, error);
    if (status == TD_OK) {
        TD_LOG(TD_INFO, "ready", "version", TD_VERSION, "isa", td_isa_name(td_isa_chosen()));
        td_server_run(server);
        TD_LOG(TD_INFO, "stopped");
    }
    if (watches_input)
        uv_close((uv_handle_t *)input, NULL);
    return status;
}

static td_status serve(const td_config *config, td_error *error) {
    td_server *server = NULL;
    uv_poll_t input;
    TD_TRY(td_isa_check_override(error));
    TD_TRY(td_integer_isa_check_override(error));
    TD_TRY(td_server_create(config, &server, error));
    td_status status = td_signals_watch(server, error);
    if (status == TD_OK) {
        status = listen_and_run(server, &input, error);
        td_signals_unwatch();
    }
    td_server_destroy(server);
    return status;
}

int main(int argc, char **argv) {
    const char *const *flags = (const char *const *)argv + 1;
    td_config config = {0};
    td_error error;
    int exit_status = EXIT_SUCCESS;
    if (td_signals_catch(&error) != TD_OK) {
        exit_status = EXIT_FAILURE;
    } else if (td_config_read(&config, flags, (size_t)argc - 1, &error) != TD_OK) {
        exit_status = EXIT_USAGE;
    } else if (config.help) {
        td_config_print_help(stdout);
    } else if (config.version) {
        puts("tensord " TD_VERSION);
    } else {
        td_log_set_level(config.log_level);
        raise_descriptor_limit();
        td_devices_start();
        exit_status = serve(&config, &error) == TD_OK ? EXIT_SUCCESS : EXIT_FAILURE;
        td_devices_stop();
    }
    if (exit_status != EXIT_SUCCESS)
        fprintf(stderr, "tensord: %s\n", error.message);
    td_config_clear(&config);
    return exit_status;
}
