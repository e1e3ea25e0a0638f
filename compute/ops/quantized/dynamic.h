/* DynamicQuantize(x; axes) -> (q, scale, zero) quantizes float32 to uint8 by the range of the data.
 *
 * The first `axes` axes cut x into parts, each of which has a range of its own. The scales and zero
 * points have those axes, and size 1 on the others; if `axes` is 0 they are scalars. A range always
 * takes in zero, so that zero is exact. A NaN makes its part's scale NaN. */
#pragma once

enum { TD_DYNAMIC_CODES, TD_DYNAMIC_SCALE, TD_DYNAMIC_ZERO, TD_DYNAMIC_OUTPUTS };
