#!/bin/sh
# SPDX-License-Identifier: MIT OR Apache-2.0
#
# Usage: fetch-linux.sh SERIES
# Unpacks Debian's kernel source into source/ and the matching cloud kernel
# into cloud/, keeping that kernel's packages and its release, in "release".
set -eu

mkdir -p /tmp/lists/partial /tmp/parts source
sed -n 's/ trixie main/ trixie-backports main/p' /etc/apt/sources.list > /tmp/backports.list
export APT_CONFIG=/tmp/apt.conf
cat > $APT_CONFIG <<END
Dir::Etc::SourceList "/tmp/backports.list";
Dir::State::Lists "/tmp/lists";
Dir::Cache "/tmp";
APT::Sandbox::User "root";
Acquire::Retries "3";
END
apt-get -q update --error-on=any
if ! apt-get -q download "linux-source-$1"; then
	echo "Debian's backports have no Linux $1. Set KERNEL_SERIES to one that they have." >&2
	exit 1
fi
version=$(dpkg-deb --field linux-source-*.deb Version)
release=$(apt-cache pkgnames "linux-headers-${version%%-*}+" |
	sed -n 's/^linux-headers-\(.*+deb[0-9]*-cloud-amd64\)$/\1/p')
for part in base binary modules headers; do
	apt-get -q download "linux-$part-$release=$version"
	dpkg-deb --extract "linux-$part-"*.deb cloud
done
dpkg-deb --fsys-tarfile linux-source-*.deb | tar -xO "./usr/src/linux-source-$1.tar.xz" |
	xz -dT0 | tar -x -C source --strip-components=1 --no-same-owner
rm linux-source-*.deb linux-headers-*.deb
# Unpacking these in an emulated guest would slow every boot.
find cloud -name "*.ko.xz" \( -path "*/infiniband/*" -o -path "*/microsoft/*" \) -exec unxz {} +
depmod --basedir cloud/usr "$release"
printf %s "$release" > release
