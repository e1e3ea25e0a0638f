#include "compute/core/device.h"

#include "compute/core/kernel.h"
#include "protocol/base/text.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MODULE_FILE "tensord-cuda.so"
#define DRIVER_LIBRARY "libcuda.so.1"

static const td_device_module *module;
static int device_count;
static td_error load_error = {"GPUs were not looked for"};

/* It lies beside the executable in a build or a bundle, and under lib/ once that is installed. */
static bool find_module(char *path, size_t size) {
    static const char *const folders[] = {"", "/../lib/tensord"};
    char executable[PATH_MAX] = {0};
    char *name = readlink("/proc/self/exe", executable, sizeof executable - 1) > 0
                     ? strrchr(executable, '/')
                     : NULL;
    for (size_t i = 0; name && i < TD_COUNT_OF(folders); i++) {
        snprintf(path, size, "%.*s%s/" MODULE_FILE, (int)(name - executable), executable,
                 folders[i]);
        if (access(path, F_OK) == 0)
            return true;
    }
    return false;
}

static td_status load_module(const char *path, td_error *error) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    const td_device_module *found = library ? dlsym(library, TD_DEVICE_MODULE_SYMBOL) : NULL;
    if (!found)
        return TD_FAIL(error, TD_UNAVAILABLE, "the CUDA module does not load: %s", dlerror());
    if (strcmp(found->version, TD_VERSION) != 0)
        return TD_FAIL(error, TD_UNAVAILABLE, "%s is of version %s, and the server of " TD_VERSION,
                       path, found->version);
    TD_TRY(found->start(&device_count, error));
    td_kernels_add(found->kernels, found->kernels_end);
    module = found;
    return TD_OK;
}

static td_status start_driver(td_error *error) {
    enum { NO_DEVICE = 100 }; /* CUDA_ERROR_NO_DEVICE; the module explains any other failure */
    void *driver = dlopen(DRIVER_LIBRARY, RTLD_NOW | RTLD_LOCAL);
    int (*initialise)(unsigned flags) = driver ? dlsym(driver, "cuInit") : NULL;
    if (!initialise)
        return TD_FAIL(error, TD_UNAVAILABLE, "the host has no NVIDIA driver (%s)", dlerror());
    /* Streams share this many queues, and by default only 8. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", false);
    if (initialise(0) == NO_DEVICE)
        return TD_FAIL(error, TD_UNAVAILABLE, "the NVIDIA driver finds no GPU");
    return TD_OK;
}

/* The driver is asked first, since the module brings hundreds of megabytes of libraries. */
static td_status load(td_error *error) {
    const char *chosen = getenv("TENSORD_CUDA_MODULE");
    if (chosen && *chosen)
        return load_module(chosen, error);
    char path[PATH_MAX + 64];
    if (!find_module(path, sizeof path))
        return TD_FAIL(error, TD_UNAVAILABLE,
                       "the server was built without the CUDA toolkit (there is no " MODULE_FILE
                       ")");
    TD_TRY(start_driver(error));
    return load_module(path, error);
}

void td_devices_start(void) {
    if (load(&load_error) != TD_OK)
        device_count = 0;
}

void td_devices_stop(void) {
    if (module)
        module->stop();
}

int td_device_count(void) {
    return device_count;
}

td_status td_device_find(const char *name, int *device, td_error *error) {
    *device = TD_NO_DEVICE;
    if (strcmp(name, "cpu") == 0)
        return TD_OK;
    const char *number = td_starts_with(name, "cuda:") ? name + strlen("cuda:") : "";
    if (strcmp(name, "cuda") == 0)
        number = "0";
    if (!*number || number[strspn(number, "0123456789")] != '\0')
        return TD_FAIL(error, TD_INVALID_ARGUMENT, "a device is cpu or cuda:N, not \"%.200s\"",
                       name);
    if (!module)
        return TD_FAIL(error, TD_UNAVAILABLE, "this server has no device \"%.200s\": %s", name,
                       load_error.message);
    unsigned long index = strtoul(number, NULL, 10);
    if (index >= (unsigned long)device_count)
        return TD_FAIL(error, TD_UNAVAILABLE,
                       "this server has no device \"%.200s\": its last GPU is cuda:%d", name,
                       device_count - 1);
    *device = (int)index;
    return module->check_health(error);
}

td_device_string td_device_name(int device) {
    td_device_string name = {"cpu"};
    if (device != TD_NO_DEVICE)
        snprintf(name.text, sizeof name.text, "cuda:%d", device);
    return name;
}

td_status td_stream_open(td_job *job, int device, bool tf32) {
    TD_TRY(td_account_charge(job->account, module->stream_bytes, &job->error));
    td_status status = module->open(job, device);
    if (status != TD_OK) {
        td_account_refund(job->account, module->stream_bytes);
        return status;
    }
    job->stream->account = td_account_retain(job->account);
    job->stream->tf32 = tf32;
    return TD_OK;
}

void td_stream_close(td_stream *stream) {
    if (!stream)
        return;
    td_account_refund(stream->account, module->stream_bytes);
    td_account_release(stream->account);
    module->close(stream);
}
