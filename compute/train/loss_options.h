/* Fits a loss's options to the model that it is for. It only reads the model. */
#pragma once

#include "compute/train/trainer.h"

bool td_loss_is(const td_loss *loss, const char *kind);

/* Checks the options, and names the output and the target where they are left out. Those names are
 * literals, or borrowed from the model. */
TD_MUST_USE td_status td_complete_loss(const td_model *model, td_loss *loss, td_error *error);

/* The input to add for the target, from what is known of the output. */
TD_MUST_USE td_status td_describe_target(const td_model *model, const td_loss *loss, td_port *port,
                                         td_error *error);
