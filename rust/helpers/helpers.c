// SPDX-License-Identifier: GPL-2.0
/*
 * What Rust cannot reach through bindgen: inline functions, macros, and the
 * fields of structures that it treats as opaque.
 */

#include "rdma.c"
#include "gdma.c"
