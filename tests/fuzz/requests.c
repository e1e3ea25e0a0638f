/* Sends the input to a server, and then disconnects: that must stop whatever still runs, and
 * free all that it held. */
#include "tests/fuzz/fuzz.h"
#include "tests/unit/server/harness.h"

#include <string.h>

#define PATIENCE_MS 100

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    /* The server must reach nothing outside this process: it gets no data folder, and no request
     * to join a group, which would connect to whatever address the input happened to spell. */
    static const char *const flags[] = {"--threads", "1", "--memory", "64M"};
    if (memmem(bytes, size, "group.join", strlen("group.join")))
        return 0;
    static td_harness harness;
    if (!harness.server)
        td_harness_start(&harness, flags, TD_COUNT_OF(flags));
    td_harness_exchange(&harness, bytes, size, NULL, 0, PATIENCE_MS);
    if (td_harness_reconnect(&harness) == 0)
        return 0;

    /* Only what was published outlives a session, and the next input must not find it. */
    assert(memmem(bytes, size, "graph.publish", strlen("graph.publish")));
    size_t leaked = td_harness_stop(&harness);
    assert(leaked == 0);
    harness.server = NULL;
    return 0;
}
