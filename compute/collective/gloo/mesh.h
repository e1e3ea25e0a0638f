/* Gloo, for C; only tensord-gloo links it. The process has one mesh, which connects each member to
 * every other. A function that fails returns false with `reply` filled in, and the mesh is then of
 * no more use. */
#pragma once

#include "compute/collective/gloo/commands.h"

#include <stdbool.h>
#include <sys/socket.h>

bool td_mesh_open(const td_join_command *join, td_gloo_reply *reply);

/* Where one member listens for another, as Gloo serializes it. */
typedef struct {
    uint64_t size;
    char bytes[184];
} td_mesh_address;

/* Listens for another member, and says where. */
bool td_mesh_listen(int rank, td_mesh_address *address, td_gloo_reply *reply);

/* Gives the socket address within what that member sent. False, with no reply, if its Gloo cannot
 * connect to this one. Call it after td_mesh_listen. */
bool td_mesh_read_address(int rank, const td_mesh_address *address,
                          struct sockaddr_storage *socket_address);

/* `address` has passed td_mesh_read_address. Call it in the order of the ranks. */
bool td_mesh_connect(int rank, const td_mesh_address *address, td_gloo_reply *reply);

/* Runs one collective. `reply` is the previous one, and is brought up to date. */
bool td_mesh_execute(const td_gloo_command *command, td_gloo_reply *reply);

/* After a failure: whether this member knows which other was lost. If so, the rest will each find
 * that out too, and this one should stay connected, so that they do not blame it instead. If not,
 * they may be waiting for its elements, and it should hang up. */
bool td_mesh_knows_who_is_lost(void);
