/* SPDX-License-Identifier: GPL-2.0 */
/* Input to bindgen for the rdma_sys crate. */

#include "../helpers/helpers.c"
