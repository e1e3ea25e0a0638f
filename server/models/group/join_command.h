/* Fills in what a server tells its tensord-gloo process when a session joins a group: where the
 * leader is, from which address this host reaches it, and with which credentials. Any job. */
#pragma once

#include "compute/collective/group.h"
#include "server/host/config.h"

/* The caller sets `rank`, `size` and `timeout_ms`. `leader` is HOST:PORT, and `token` may be NULL.
 * It refuses a leader that --peers does not allow, and parks while names are looked up. */
TD_MUST_USE td_status td_join_command_fill(td_job *job, const td_config *config, const char *name,
                                           const char *leader, const char *token,
                                           td_join_command *command);
