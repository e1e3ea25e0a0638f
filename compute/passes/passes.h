/* The optimization passes, which rewrite a builder's graph into a faster one with the same results.
 * Only the builder's job may call them.
 *
 * A pass is a file of patterns (compute/graph/detector/pattern.h), each with a stage and a rank.
 * Compiling runs TD_SIMPLIFY, differentiates if it must and simplifies again, and ends with
 * TD_FUSE. Within a stage the ranks go from low to high, and all of them repeat until nothing
 * changes.
 *
 *   TD_SIMPLIFY  -1  activations, normalization  recognise ops that an exporter spelled out,
 *                                                before other patterns take parts of them
 *                    rotary                      the same, for rotary position embeddings
 *                    elementwise                 drop ops that change nothing
 *                 0  channels_last, movement     cancel and merge transposes and other copies
 *                    conv, pool                  fold a pad into a convolution; pool before Relu
 *                 1  attention                   recognise attention
 *                    attention, product          fold the transposes that remain into strides
 *                    product_chain               multiply matrices in the cheapest order
 *                    accumulation                join nested concats
 *                 2  unread_rows                 compute only the rows that are read
 *                 3  loss_chunks                 never hold all the logits of a large vocabulary
 *   TD_FUSE    -100  precision                   narrow operands for mixed precision
 *               -10  accumulation                add many small pieces to a sum at once
 *          -60, -50  quantized                   find the integer products of a QDQ graph
 *               -40  integer_epilogue            fuse scales, bias, residual and rounding into them
 *               -30  byte_tables                 look up functions of one byte
 *                 0  conv, product               fuse a scale, bias, residual and activation
 *                    attention, product          fold slices and broadcasts into strides
 *                    pool                        fuse a max pool with its gradient
 *                 1  conv, winograd, product     choose a special kernel for a fused op
 *               1-3  narrow_weights              read weights in the format that they are stored in
 *               100  elementwise                 fuse the element-wise ops that are left
 *
 * To add a pass, write a file here that ends in TD_REGISTER_PATTERNS; no list names it. precision.c
 * is the shortest example. Use TD_SIMPLIFY only if all that the pass emits has a gradient. If a
 * target may have no kernel for the new node, ask td_would_support first. graph.explain shows the
 * pattern's name on the steps that it made, so a test can check that it applied. */
#pragma once

#include "compute/graph/detector/pattern.h"

/* Runs a stage to its fixed point. Call it within td_build, on a tidy graph; it leaves one. */
void td_run_passes(td_builder *builder, td_stage stage);

/* Common subexpression elimination, under the same conditions. True if it changed the graph. */
bool td_merge_duplicates(td_builder *builder);
