/* Writes the protocol's values and graphs, in the form that decode.h reads. Tensor data is referred
 * to, so it must outlive the writer. */
#pragma once

#include "protocol/graph_desc.h"
#include "protocol/msgpack/writer.h"

void td_encode_literal(td_writer *writer, const td_literal *literal);

/* A list of {name, dtype?, shape?, ...}. A free size is its symbol, or nil if it has none. */
void td_encode_ports(td_writer *writer, const td_port *ports, size_t count);

/* An attribute's value. */
void td_encode_attr(td_writer *writer, const td_attr *attr);

void td_encode_graph(td_writer *writer, const td_graph_desc *graph);
