// SPDX-License-Identifier: MIT OR Apache-2.0

//! Fuzzes the command parser, the handlers and the trace.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| mana_model_fuzz::hostile::commands(input));
