/* SPDX-License-Identifier: GPL-2.0 */
/* Input to bindgen for the mana_abi crate. */

#include <rdma/mana-abi.h>
#include "../../include/uapi/rdma/mana-abi-rc-ext.h"
