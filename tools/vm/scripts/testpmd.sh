#!/bin/sh
# SPDX-License-Identifier: MIT OR Apache-2.0
#
# Runs inside a new root. Installs dpdk-testpmd and its libraries without the
# rest of dpdk-dev, which depends on a toolchain and on every DPDK driver.
set -eu

cd /tmp
apt-get -qq download dpdk-dev
dpkg-deb --fsys-tarfile dpdk-dev_*.deb | tar -C / -x ./usr/bin/dpdk-testpmd
{
	dpkg-deb --field dpdk-dev_*.deb Depends | grep -oE '\blib[a-z0-9.-]+[0-9][a-z0-9]*\b'
	apt-cache pkgnames librte- | grep -E '^librte-(net-mana|mempool-ring)[0-9]+$'
} | xargs apt-get -qq install --no-install-recommends
rm dpdk-dev_*.deb
