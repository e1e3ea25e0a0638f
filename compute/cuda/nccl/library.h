/* NCCL, which is loaded when a GPU first joins a group: it is large, and most servers never need
 * it. */
#pragma once

#include "protocol/base/status.h"

#include <nccl.h>

#define TD_NCCL_FUNCTIONS(X)                                                                       \
    X(GetVersion)                                                                                  \
    X(GetErrorString)                                                                              \
    X(GetLastError)                                                                                \
    X(GetUniqueId)                                                                                 \
    X(CommInitRankConfig)                                                                          \
    X(CommGetAsyncError)                                                                           \
    X(CommAbort)                                                                                   \
    X(AllReduce)                                                                                   \
    X(AllGather)                                                                                   \
    X(Broadcast)

typedef struct {
#define TD_NCCL_POINTER(name) __typeof__(&nccl##name) name;
    TD_NCCL_FUNCTIONS(TD_NCCL_POINTER)
#undef TD_NCCL_POINTER
    int version;
} td_nccl_library;

/* Valid once td_nccl_load has succeeded. */
extern td_nccl_library td_nccl;

/* Sets NCCL's variables, while no other thread reads the environment. */
void td_nccl_prepare_environment(void);

/* Loads it, confined to the interface that has the numeric address `host`. NCCL keeps that choice
 * for the life of the process, so a later call fails for any other. Any thread; it blocks. */
TD_MUST_USE td_status td_nccl_load(const char *host, td_error *error);

/* ncclInProgress is no failure. */
TD_MUST_USE td_status td_nccl_check(td_error *error, ncclResult_t result);
