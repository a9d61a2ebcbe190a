// SPDX-License-Identifier: MIT OR Apache-2.0

//! The guests of the model's tests, for the fuzz targets.

#[path = "../tests/model/guest.rs"]
pub mod guest;
#[path = "../tests/model/hostile.rs"]
pub mod hostile;
