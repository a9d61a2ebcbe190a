#!/bin/sh
# SPDX-License-Identifier: GPL-2.0
#
# Usage: external-module.sh modules|modules_install [KDIR]
# Builds or installs mana_ib.ko for a prepared kernel tree, after checking for
# what Kbuild would report obscurely or not at all.
set -eu

target=$1
kdir=${2:-/lib/modules/$(uname -r)/build}
output=$PWD/target/module

refuse() {
	printf 'error: %s\n' "$*" >&2
	exit 1
}

option() {
	sed -n "s/^CONFIG_$1=//p" "$kdir/include/config/auto.conf" | tr -d '"'
}

check_kernel() {
	if [ ! -r "$kdir/include/config/auto.conf" ] || [ ! -r "$kdir/include/config/kernel.release" ]; then
		refuse "$kdir is not a prepared kernel tree." \
			"Set KDIR to a built tree or to the kernel's headers."
	fi
	release=$(cat "$kdir/include/config/kernel.release")
	case $release in
	"$KERNEL_SERIES" | "$KERNEL_SERIES"[!0-9]*) ;;
	*) refuse "$kdir is Linux $release, but this driver is for Linux $KERNEL_SERIES." \
		"Set KDIR to a $KERNEL_SERIES tree." ;;
	esac
	for name in RUST INFINIBAND_USER_ACCESS MICROSOFT_MANA; do
		[ -n "$(option $name)" ] ||
			refuse "CONFIG_$name is off in $kdir. Use a kernel that is built with it."
	done
}

check_toolchain() {
	[ -r "$kdir/rust/libkernel.rmeta" ] ||
		refuse "$kdir has no Rust metadata (rust/libkernel.rmeta)." \
			"Run 'make modules_prepare' in the kernel's source tree and set KDIR to that," \
			"or use 'make deb' for Debian's cloud kernel."
	wanted=$(option RUSTC_VERSION_TEXT)
	found=$("${RUSTC:-rustc}" --version 2> /dev/null) || found="not installed"
	[ "$found" = "$wanted" ] ||
		refuse "The kernel was built with $wanted, but ${RUSTC:-rustc} is $found." \
			"Install that compiler and pass RUSTC=/path/to/rustc."
	command -v "${BINDGEN:-bindgen}" > /dev/null ||
		refuse "bindgen is not installed. Install it, or pass BINDGEN=/path/to/bindgen."
}

check_kernel
if [ "$target" = modules ]; then
	check_toolchain
elif ! grep -qsaF "vermagic=$release " "$output/mana_ib.ko"; then
	refuse "No module has been built for Linux $release. Run 'make modules' first."
fi
[ -z "$(option CC_IS_CLANG)" ] || export LLVM="${LLVM:-1}"
mkdir -p "$output"
# Kbuild ignores these in the environment.
exec make -C "$kdir" M="$PWD" MO="$output" KERNELRELEASE="$release" \
	${RUSTC:+"RUSTC=$RUSTC"} ${BINDGEN:+"BINDGEN=$BINDGEN"} "$target"
