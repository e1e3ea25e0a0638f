/* Between the public trees and MessagePack. The functions keep no state. */
#pragma once

#include "client/c/tensord.h"
#include "protocol/literal.h"
#include "protocol/msgpack/writer.h"

/* Tensor data and bytes are referred to, so they must outlive the writer. */
TD_MUST_USE td_status td_write_value(td_writer *writer, const tensord_value *value);

/* The tree lives in `arena`, and points into the object. */
TD_MUST_USE td_status td_read_value(const td_object *object, td_arena *arena, tensord_value *value,
                                    td_error *error);

/* The tensor as a checked literal, which borrows from it and from `arena`. */
TD_MUST_USE td_status td_literal_of(const tensord_tensor *tensor, td_arena *arena,
                                    td_literal *literal, td_error *error);

/* The reverse, for a literal that is no array. */
TD_MUST_USE td_status td_tensor_of(const td_literal *literal, td_arena *arena,
                                   tensord_tensor *tensor, td_error *error);
