#ifndef TAMPER_H
#define TAMPER_H

#include "call.h"

// Makes a good call, but first some copies of it with changes at random. Each of those must be
// refused with nothing written, or agree with its twin.
call_function tamper_and_call;

#endif
