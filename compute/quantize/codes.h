/* Rounds a float32 weight to a narrow form. The results depend on nothing but the weight, so they
 * are the same on every processor. Called on the job, with a plain tensor on the host. */
#pragma once

#include "compute/core/tensor.h"

typedef enum {
    /* Codes of the weight's shape, as a Cast or a DequantizeLinear reads them. */
    TD_FORM_FLOAT16,
    TD_FORM_BFLOAT16,
    TD_FORM_CHANNELS, /* int8, with a scale for each channel */
    TD_FORM_BLOCKS,   /* an int4 matrix, with a scale for each block of a channel */

    /* Codes as an op on integers reads them. */
    TD_FORM_PRODUCT, /* for DynamicMatMul */
    TD_FORM_FILTER,  /* for DynamicConv */
    TD_FORM_NBITS,   /* for MatMulNBits */
} td_form;

typedef struct {
    td_form form;
    int channel_axis;
    int64_t block; /* for the two forms of 4 bits; it is even */
} td_recipe;

/* Two new references, of which `scales` stays NULL for halves. */
typedef struct {
    td_tensor *codes, *scales;
} td_codes;

/* Both stay NULL if the form cannot hold the weight, as when that has a NaN. Whatever the status,
 * the caller releases them. */
TD_MUST_USE td_status td_encode_weight(td_job *job, td_tensor *weight, td_recipe recipe,
                                       td_codes *result);
