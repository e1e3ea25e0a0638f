/* Anything may be released on the event loop, where no CUDA call belongs. So it is set aside, for
 * the next job that allocates or else for the janitor's thread, which also trims idle pools. */
#pragma once

#include "compute/cuda/stream.h"

/* Part of a block from malloc, which is freed after `dispose`. */
typedef struct td_litter {
    struct td_litter *next;
    const td_cuda_stream *stream; /* whose device is current during `dispose` */
    void *block;
    cudaError_t (*dispose)(void *block);
} td_litter;

TD_MUST_USE td_status td_janitor_start(td_error *error);
void td_janitor_stop(void);

/* Any thread. */
void td_janitor_leave(td_litter *litter);
/* Disposes of all that was left, and may change the thread's device. Not during a capture. */
void td_janitor_sweep(void);

/* Any thread. After the first, the janitor trims once the GPUs have been left alone for a while.
 * The second, which is cheap, says that they are in use, and the third asks. */
void td_janitor_rouse(void);
void td_janitor_disturb(void);
bool td_janitor_is_disturbed(void);

/* Gives the memory that no stream is using back to the driver; in module.c. */
void td_cuda_trim_pools(void);
/* Frees the pinned memory of closed streams, which waits for the whole device; in stream.c. */
void td_cuda_trim_streams(void);
