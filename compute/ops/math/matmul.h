/* For expansions of ops whose operands have the shapes of a MatMul's. */
#pragma once

#include "compute/graph/builder/builder.h"

/* The shape of the result. It fails, by not returning, if the operands do not fit. */
td_shape td_matmul_shape(td_builder *builder, const td_shape *a, const td_shape *b);
