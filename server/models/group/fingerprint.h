/* Hashes by which the members of a group see whether they run the same graph. Unlike td_hash, they
 * are the same in every process. `hash` is the hash so far. Any thread. */
#pragma once

#include "compute/graph/loaded_graph.h"

/* The names of the variables, the ops, and their scalar attributes. The proof that variables stay
 * equal assumes that all members run one graph, and this catches the usual mistakes. */
uint64_t td_hash_graph_fingerprint(const td_loaded_graph *graph, uint64_t hash);

/* The edges too, and all attributes, with constants and subgraphs. Members may differ in these on
 * purpose, as in the offset of a shard. */
uint64_t td_hash_graph_details(const td_loaded_graph *graph, uint64_t hash);

uint64_t td_hash_number(double number, uint64_t hash);

/* It does not depend on the order of the names. */
uint64_t td_hash_name_set(td_strings names);
