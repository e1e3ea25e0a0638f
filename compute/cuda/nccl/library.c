#include "compute/cuda/nccl/library.h"

#include <dlfcn.h>
#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define LIBRARY "libnccl.so.2"
#define OLDEST_VERSION NCCL_VERSION(2, 27, 0) /* the first for CUDA 13 */

/* The second '=' asks for exactly that name. */
#define INTERFACE_IS "NCCL_SOCKET_IFNAME=="
#define FAMILY_IS "NCCL_SOCKET_FAMILY="

typedef struct {
    char name[IF_NAMESIZE];
    const char *family;
} interface;

td_nccl_library td_nccl;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static interface chosen; /* empty until NCCL is loaded */

/* NCCL reads its interface from the environment, but that is known only at the first join, when
 * setenv would race with other threads' getenv. So these strings are put into the environment at
 * start-up, and their values are filled in later, in place. */
static char interface_setting[sizeof INTERFACE_IS + IF_NAMESIZE] = INTERFACE_IS;
static char family_setting[sizeof FAMILY_IS "AF_INET6"] = FAMILY_IS;

void td_nccl_prepare_environment(void) {
    putenv(interface_setting);
    putenv(family_setting);
    setenv("NCCL_RAS_ENABLE", "0", true); /* Its status service would listen on a port. */
}

static bool has_address(const struct ifaddrs *entry, const char *host) {
    char own[NI_MAXHOST];
    int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    socklen_t size = family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
    return (family == AF_INET || family == AF_INET6) &&
           getnameinfo(entry->ifa_addr, size, own, sizeof own, NULL, 0, NI_NUMERICHOST) == 0 &&
           strcmp(own, host) == 0;
}

static td_status find_interface(const char *host, interface *found, td_error *error) {
    struct ifaddrs *all = NULL;
    if (getifaddrs(&all) != 0)
        return TD_FAIL(error, TD_UNAVAILABLE, "cannot list the network interfaces: %s",
                       strerrordesc_np(errno));
    const struct ifaddrs *entry = all;
    while (entry && !has_address(entry, host))
        entry = entry->ifa_next;
    if (entry) {
        snprintf(found->name, sizeof found->name, "%s", entry->ifa_name);
        found->family = entry->ifa_addr->sa_family == AF_INET ? "AF_INET" : "AF_INET6";
    }
    freeifaddrs(all);
    if (!found->family)
        return TD_FAIL(error, TD_FAILED_PRECONDITION, "no network interface has the address %s",
                       host);
    return TD_OK;
}

static td_status open_library(td_error *error) {
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    bool is_whole = library != NULL;
#define FIND(name) is_whole = is_whole && (td_nccl.name = dlsym(library, "nccl" #name));
    TD_NCCL_FUNCTIONS(FIND)
#undef FIND
    if (!is_whole)
        return TD_FAIL(error, TD_UNAVAILABLE, "a group of GPUs needs NCCL, which does not load: %s",
                       dlerror());
    TD_TRY(td_nccl_check(error, td_nccl.GetVersion(&td_nccl.version)));
    if (td_nccl.version < OLDEST_VERSION)
        return TD_FAIL(error, TD_UNAVAILABLE,
                       "a group of GPUs needs NCCL of version %d or later, not %d", OLDEST_VERSION,
                       td_nccl.version);
    return TD_OK;
}

static td_status load(interface wanted, td_error *error) {
    if (!chosen.family) {
        snprintf(interface_setting + strlen(INTERFACE_IS), IF_NAMESIZE, "%s", wanted.name);
        snprintf(family_setting + strlen(FAMILY_IS), sizeof "AF_INET6", "%s", wanted.family);
        TD_TRY(open_library(error));
        chosen = wanted;
    }
    if (strcmp(wanted.name, chosen.name) != 0 || strcmp(wanted.family, chosen.family) != 0)
        return TD_FAIL(error, TD_FAILED_PRECONDITION,
                       "the leader is reached through %s (%s), but NCCL keeps to %s (%s), that of "
                       "this server's first group, until a restart",
                       wanted.name, wanted.family, chosen.name, chosen.family);
    return TD_OK;
}

td_status td_nccl_load(const char *host, td_error *error) {
    interface wanted = {0};
    TD_TRY(find_interface(host, &wanted, error));
    pthread_mutex_lock(&lock);
    td_status status = load(wanted, error);
    pthread_mutex_unlock(&lock);
    return status;
}

td_status td_nccl_check(td_error *error, ncclResult_t result) {
    if (result == ncclSuccess || result == ncclInProgress)
        return TD_OK;
    return TD_FAIL(error, result == ncclInvalidUsage ? TD_FAILED_PRECONDITION : TD_UNAVAILABLE,
                   "NCCL: %s: %s", td_nccl.GetErrorString(result), td_nccl.GetLastError(NULL));
}
