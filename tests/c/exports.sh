#!/bin/sh
# Usage: exports.sh HEADER STATIC SHARED
# The static library's global symbols all have our prefix; the shared one exports just the header's.
set -eu
symbols() { nm --defined-only --extern-only "$@" | awk 'NF == 3 { print $3 }' | sort -u; }

# nvcc leaves unnamed namespaces global, under a name that is unique to their compilation.
if symbols "$2" | grep -v -e '^normkit_' -e '_GLOBAL__N_' -e '^__odr_asan'; then exit 1; fi
declared=$(sed -n 's/^NORMKIT_API .*\(normkit_[a-z_]*\)(.*/\1/p' "$1" | sort)
exported=$(symbols --dynamic "$3")
echo "$exported"
[ "$declared" = "$exported" ]
