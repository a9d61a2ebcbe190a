// SPDX-License-Identifier: MIT OR Apache-2.0

//! Fuzzes WQEs, doorbells and the packets that they send.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| mana_model_fuzz::hostile::wqes(input));
