#!/bin/bash
# SPDX-License-Identifier: MIT OR Apache-2.0
#
# Stands in for rustc in a module's build, and also documents each crate with
# the flags that Kbuild compiles it with. The pages go to doc/.
set -eu

rustc "$@"
[[ $* == *--emit=obj* ]] || exit 0

flags=()
while (($#)); do
	case $1 in
	--out-dir) shift ;;
	--emit=* | --remap-path-* | --out-dir=*) ;;
	*) flags+=("$1") ;;
	esac
	shift
done
exec rustdoc "${flags[@]}" -Zunstable-options -Dwarnings --out-dir doc
