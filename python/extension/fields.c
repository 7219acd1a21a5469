#include "fields.h"

#define F(name)                                                                                    \
    { #name, offsetof(normkit_forward_args, name), offsetof(normkit_addresses, name) }
const struct field forward_fields[] = {
    F(x),           F(y),        F(weight),  F(bias),  F(mean),     F(rstd),    F(running_mean),
    F(running_var), F(residual), F(sum),     F(scale), F(shift),    F(moments), F(gate),
    F(shortcut),    F(mask),     F(lengths), F(seed),  F(y_scales), {0}};
#define B(name)                                                                                    \
    { #name, offsetof(normkit_backward_args, name), offsetof(normkit_addresses, name) }
const struct field backward_fields[] = {
    B(x),           B(dy),        B(weight),  B(mean),      B(rstd),
    B(dx),          B(dx_addend), B(dweight), B(dbias),     B(running_mean),
    B(running_var), B(bias),      B(scale),   B(shift),     B(dresidual),
    B(dscale),      B(dshift),    B(y),       B(moments),   B(gradient_sums),
    B(gate),        B(shortcut),  B(dgate),   B(dshortcut), B(mask),
    B(lengths),     B(seed),      {0}};

_Static_assert(sizeof backward_fields / sizeof *backward_fields - 1 <= MOST_OPERANDS,
               "every operand needs room for its buffer");
