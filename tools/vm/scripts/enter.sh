#!/bin/sh
# SPDX-License-Identifier: MIT OR Apache-2.0
#
# Usage: enter.sh ROOT [HOST_PATH PATH_IN_ROOT]... -- COMMAND...
# Run in a private mount namespace, so that the mounts end with the command.
set -eu

root=$1
shift
mount --rbind /dev "$root/dev"
mount --rbind /proc "$root/proc"
mount -t tmpfs tmpfs "$root/tmp"
while [ "$1" != -- ]; do
	[ ! -d "$1" ] || mkdir -p "$root$2"
	mount --bind "$1" "$root$2"
	shift 2
done
shift
PATH=$PATH:/usr/sbin exec chroot "$root" "$@"
