# SPDX-License-Identifier: GPL-2.0
#
# The project's commands; "make help" lists them. Kbuild has the module's rules.

# The kernel series that the driver is written for.
KERNEL_SERIES ?= 7.3
export KERNEL_SERIES

.DEFAULT_GOAL := help
MAKEFLAGS += --no-print-directory

# The user's settings reach a command through the environment and unexpanded,
# so that quotes, dollars and newlines in them stay text.
SETTINGS := ADAPTERS APPEND CMD DRIVER KDIR KERNEL MEMORY MODEL ONLY ROOT SHARE SUITE TIMEOUT
SETTINGS += CASE FORMAT MEASURE NOISE ROUNDS
$(foreach name,$(SETTINGS),$(eval export MANA_MAKE_$(name) := $$(value $(name))))
unexport $(SETTINGS)
# $(call option,name,SETTING) gives --name=value if SETTING is set.
option = $(if $(value $2),--$1="$$MANA_MAKE_$2")

# Building the whole workspace at once compiles each dependency only once.
VM = cargo build --quiet --workspace --bin mana-vm && \
	"$${CARGO_TARGET_DIR:-target}/debug/mana-vm" $(call option,kdir,KDIR)
GUEST = $(call option,driver,DRIVER) $(call option,kernel,KERNEL) $(call option,root,ROOT) \
	$(call option,share,SHARE) $(call option,adapters,ADAPTERS) $(call option,model,MODEL) \
	$(call option,append,APPEND) $(call option,memory,MEMORY) $(call option,timeout,TIMEOUT)

.PHONY: run
run: ## Boot a guest, load the driver and run RDMA traffic through it
	@$(VM) boot $(GUEST) --cmd=mana_demo_helper

.PHONY: vm
vm: ## Run CMD='...' in a guest, or open a shell [DRIVER=rust|c] [KERNEL=stock|debug] [SHARE=DIR]
	@$(VM) boot $(GUEST) $(call option,cmd,CMD)

SUITES = $(call option,suite,SUITE) $(call option,driver,DRIVER) $(call option,kernel,KERNEL)

.PHONY: test
test: ## Run the linters and all tests, or only one suite [SUITE=name]
	@$(VM) test $(SUITES)

.PHONY: stress
stress: ## Run the long fault and load suites [SUITE=name]
	@$(VM) stress $(SUITES)

.PHONY: compare
compare: ## Compare the commands and results of the C driver and ours
	@$(VM) compare

.PHONY: lint
lint: ## Run the formatters and linters, and build the manual and rustdoc
	@$(VM) lint

.PHONY: modules
modules: ## Build target/module/mana_ib.ko for the prepared kernel tree KDIR
	+@scripts/external-module.sh modules "$$MANA_MAKE_KDIR"

.PHONY: install
install: ## Install what "make modules" built, ahead of the C driver
	+@scripts/external-module.sh modules_install "$$MANA_MAKE_KDIR"

.PHONY: deb
deb: ## Build a package for Debian's cloud kernel, in target/
	@$(VM) deb

.PHONY: test-install
test-install: ## Install that package in a guest, reboot, use it and remove it
	@$(VM) test-install

.PHONY: check-modules
check-modules: ## Try "make modules" and "make install", and their messages for unfit kernels
	@$(VM) check-modules

.PHONY: check-arm64
check-arm64: ## Cross-build the module for arm64, with 4 KiB and 64 KiB pages
	@$(VM) check-arm64

.PHONY: check-in-tree
check-in-tree: ## Build in an overlaid tree as =m and =y, boot both, and run run_kselftest.sh
	@$(VM) check-in-tree

.PHONY: guards
guards: ## Remove each guard from a copy of the driver, and see a test fail [ONLY=name]
	@$(VM) guards $(call option,only,ONLY)

.PHONY: rows
rows: ## Test the C driver's known faults on both drivers, and update the manual [ONLY=regex]
	@$(VM) rows $(call option,only,ONLY) $(call option,driver,DRIVER) $(call option,kernel,KERNEL)

.PHONY: bench
bench: ## Time both drivers side by side [CASE=TEXT] [ROUNDS=7] [NOISE=yes] [FORMAT=json]
	@$(VM) bench $(call option,case,CASE) $(call option,rounds,ROUNDS) \
		$(call option,noise,NOISE) $(call option,format,FORMAT)

.PHONY: bench-docs
bench-docs: ## Measure anew and rewrite the manual's performance figures [MEASURE=no]
	@$(VM) bench-docs $(call option,rounds,ROUNDS) $(call option,measure,MEASURE)

.PHONY: overlay
overlay: ## Add the driver, its manual and its selftests to the kernel tree KDIR
	@$(VM) overlay

.PHONY: clean
clean: ## Remove this checkout's build products; the cache stays
	rm -rf target

.PHONY: help
help: ## Show this list
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile
