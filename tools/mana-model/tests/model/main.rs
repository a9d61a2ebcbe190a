// SPDX-License-Identifier: MIT OR Apache-2.0

//! The model, tested from outside by a small driver that runs on the host.

mod command_line;
mod commands;
mod ethernet;
mod faults;
mod guest;
mod hostile;
mod transport;

/// The fuzz targets' bodies, on seeded noise.
#[test]
fn hostile_guests_cause_no_panic() {
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let input: Vec<u8> = (0..1500).map(|_| rng.u8(..)).collect();
        println!("seed {seed}");
        hostile::commands(&input);
        hostile::wqes(&input);
    }
}
