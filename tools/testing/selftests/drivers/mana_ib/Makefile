# SPDX-License-Identifier: GPL-2.0

CARGO ?= cargo

RUST_PROGS := $(sort $(basename $(notdir $(wildcard src/bin/*.rs))) \
	      $(patsubst src/bin/%/main.rs,%,$(wildcard src/bin/*/main.rs)))

# Programs that serve a test, the comparison or the benchmark, and print no
# KTAP of their own.
HELPERS := %_helper %_workload %_bench

TEST_GEN_PROGS := $(filter-out $(HELPERS),$(RUST_PROGS))
TEST_GEN_PROGS_EXTENDED := $(filter $(HELPERS),$(RUST_PROGS))
EXTRA_CLEAN = $(OUTPUT)/target

include ../../lib.mk

CARGO_TARGET_DIR ?= $(OUTPUT)/target

$(addprefix $(OUTPUT)/,$(RUST_PROGS)): $(OUTPUT)/%: cargo-build
	$(Q)cp -u $(CARGO_TARGET_DIR)/release/$* $@

# Cargo knows what is out of date, so it is always asked.
.PHONY: cargo-build
cargo-build:
	$(call msg,CARGO,,mana-selftests)
	+$(Q)$(CARGO) build --quiet --release --bins --target-dir $(CARGO_TARGET_DIR)
