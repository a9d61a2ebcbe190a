# SPDX-License-Identifier: GPL-2.0
#
# Five crates and one C file make one module. The abstractions cannot live in
# the kernel crate, which is in vmlinux, while ib_core and mana are modules.

ifdef KBUILD_EXTMOD
obj-m += mana_ib.o
else
obj-$(CONFIG_MANA_INFINIBAND_RUST) += mana_ib.o
endif

# In a kernel tree the driver's sources sit beside this file.
driver := $(if $(wildcard $(src)/mana_ib_main.rs),,drivers/infiniband/hw/mana_rs/)mana_ib_main.o

mana_ib-y := rust/helpers/helpers.o rust/bindings/sys.o rust/bindings/abi.o \
	     rust/rdma/lib.o rust/gdma/lib.o $(driver)

# The helpers' only callers are in Rust, and bindgen declares them there.
CFLAGS_REMOVE_rust/helpers/helpers.o := -Wmissing-prototypes -Wmissing-declarations

crates := $(abspath $(obj))/rust
library = --crate-name $(1) --emit=metadata=$(crates)/lib$(1).rmeta -L $(crates)

RUSTFLAGS_rust/bindings/sys.o := $(call library,rdma_sys) --extern ffi
RUSTFLAGS_rust/bindings/abi.o := $(call library,mana_abi) --extern ffi
RUSTFLAGS_rust/rdma/lib.o := $(call library,rdma) --extern rdma_sys
RUSTFLAGS_rust/gdma/lib.o := $(call library,gdma) --extern rdma_sys --extern rdma
# The driver is not given the bindings.
RUSTFLAGS_$(driver) := --crate-name mana_ib -L $(crates) \
	--extern rdma --extern gdma --extern mana_abi

$(obj)/rust/bindings/sys.o: $(obj)/rust/bindings/sys_generated.rs
$(obj)/rust/bindings/abi.o: $(obj)/rust/bindings/abi_generated.rs
$(obj)/rust/rdma/lib.o: $(obj)/rust/bindings/sys.o
$(obj)/rust/gdma/lib.o: $(obj)/rust/rdma/lib.o
$(obj)/$(driver): $(obj)/rust/gdma/lib.o $(obj)/rust/bindings/abi.o

export MANA_RS_BINDINGS := $(crates)/bindings

# bindgen parses with libclang whichever compiler builds the kernel, so it gets
# only the flags that decide what the headers say and how types are laid out.
bindgen-target-x86 := x86_64-linux-gnu
bindgen-target-arm64 := aarch64-linux-gnu
bindgen-cflags = -Wp,-MMD,$(depfile) $(NOSTDINC_FLAGS) $(LINUXINCLUDE) \
	-include $(srctree)/include/linux/compiler_types.h \
	$(filter -D% -std=% -fshort-wchar -funsigned-char -frandomize-layout-%, $(c_flags)) \
	-fms-extensions -fno-builtin -w -D__BINDGEN__ --target=$(bindgen-target-$(SRCARCH))

quiet_cmd_mana_bindgen = BINDGEN $@
      cmd_mana_bindgen = $(BINDGEN) $< -o $@ --rust-target 1.85 --use-core \
	--ctypes-prefix ffi --no-layout-tests --no-doc-comments --no-prepend-enum-name \
	$(shell grep -Ev '^(\#|$$)' $(src)/rust/bindings/$*.parameters) -- $(bindgen-cflags)

$(obj)/rust/bindings/%_generated.rs: $(src)/rust/bindings/%.h $(src)/rust/bindings/%.parameters FORCE
	$(call if_changed_dep,mana_bindgen)

targets += rust/bindings/sys_generated.rs rust/bindings/abi_generated.rs
clean-files += rust/*.rmeta
