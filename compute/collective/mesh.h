/* Gloo, for C; only tensord-gloo links it. The process has one mesh, which connects each member to
 * every other. A function that fails returns false with `answer` filled in, and the mesh is then of
 * no more use. */
#pragma once

#include "compute/collective/orders.h"

#include <stdbool.h>
#include <sys/socket.h>

bool td_mesh_open(const td_enrolment *enrolment, td_answer *answer);

/* Where one member listens for another, as Gloo serializes it. */
typedef struct {
    uint64_t size;
    char bytes[184];
} td_mesh_address;

/* Listens for another member, and says where. */
bool td_mesh_listen(int rank, td_mesh_address *address, td_answer *answer);

/* Gives the socket address within what that member sent. False, with no answer, if its Gloo cannot
 * connect to this one. Call it after td_mesh_listen. */
bool td_mesh_read_address(int rank, const td_mesh_address *address,
                          struct sockaddr_storage *socket_address);

/* `address` has passed td_mesh_read_address. Call it in the order of the ranks. */
bool td_mesh_connect(int rank, const td_mesh_address *address, td_answer *answer);

/* `answer` is the last one, and is brought up to date. */
bool td_mesh_carry_out(const td_order *order, td_answer *answer);

/* After a failure. If so, every other member will find that one missing by itself, and this one
 * should stay connected, or it may be taken for the one that was lost. If not, the others may be
 * waiting for elements from this one, and it should hang up. */
bool td_mesh_knows_who_is_lost(void);
