#include "compute/cpu/blas.h"

#include <cblas.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#define LIBRARY "libopenblas.so.0"

static __typeof__(cblas_dgemm) *dgemm;
static td_error load_error;

/* A build without threads has no locks either, and its callers share buffers. */
static bool needs_lock;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* OpenBLAS starts its threads as it loads unless the environment forbids them, and the environment
 * may only be written while the process has one thread. */
__attribute__((constructor)) static void forbid_threads(void) {
    setenv("OPENBLAS_NUM_THREADS", "1", 1);
}

static void load(void) {
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    __typeof__(openblas_get_parallel) *parallel =
        library ? dlsym(library, "openblas_get_parallel") : NULL;
    if (parallel && (dgemm = dlsym(library, "cblas_dgemm")))
        needs_lock = parallel() == OPENBLAS_SEQUENTIAL;
    else
        td_error_set(&load_error, "%s", dlerror());
}

td_status td_blas_load(td_error *error) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (!dgemm)
        return TD_FAIL(error, TD_UNAVAILABLE, "float64 products need OpenBLAS: %s",
                       load_error.message);
    return TD_OK;
}

void td_blas_multiply(int rows, int columns, int depth, td_blas_matrix a, td_blas_matrix b,
                      double *c, int c_stride, bool accumulate) {
    if (needs_lock)
        pthread_mutex_lock(&lock);
    dgemm(CblasRowMajor, a.transposed ? CblasTrans : CblasNoTrans,
          b.transposed ? CblasTrans : CblasNoTrans, rows, columns, depth, 1, a.data, a.stride,
          b.data, b.stride, accumulate, c, c_stride);
    if (needs_lock)
        pthread_mutex_unlock(&lock);
}
