#!/bin/sh
# SPDX-License-Identifier: MIT OR Apache-2.0
#
# Usage: make-deb.sh MODULE RELEASE KERNEL_PACKAGE VERSION
# Packages MODULE for one build of a Debian kernel, into the current directory.
set -eu
umask 022

module=$1 release=$2 kernel_package=$3 version=$4
name=mana-ib-rust-$release
kernel_version=$(dpkg-deb --field "$kernel_package" Version)
root=/tmp/package

# depmod prefers updates/ to the kernel's own modules, so nothing is diverted.
install -D -m 644 "$module" "$root/usr/lib/modules/$release/updates/mana_ib.ko"
strip --strip-debug "$root/usr/lib/modules/$release/updates/mana_ib.ko"

mkdir -p "$root/DEBIAN" "$root/usr/share/doc/$name"
cat > "$root/usr/share/doc/$name/copyright" <<END
This module is licensed under the GNU General Public License, version 2.
See /usr/share/common-licenses/GPL-2.
END
# The Rust ABI holds only within one build of the kernel, hence the exact version.
cat > "$root/DEBIAN/control" <<END
Package: $name
Version: $version+$kernel_version
Architecture: amd64
Section: kernel
Priority: optional
Maintainer: Local build <root@localhost>
Depends: kmod, linux-modules-$release (= $kernel_version)
Description: RDMA driver for the Microsoft Azure Network Adapter, in Rust
 Takes the place of the kernel's mana_ib module from the next boot on.
 Removing this package brings the kernel's own module back.
END
# An initramfs may hold a copy of the other module.
echo "activate-noawait update-initramfs" > "$root/DEBIAN/triggers"
for script in postinst postrm; do
	cat > "$root/DEBIAN/$script" <<END
#!/bin/sh
set -e
if [ -e /usr/lib/modules/$release/modules.order ]; then
	depmod $release
fi
END
	chmod 755 "$root/DEBIAN/$script"
done
dpkg-deb --root-owner-group --build "$root" .
