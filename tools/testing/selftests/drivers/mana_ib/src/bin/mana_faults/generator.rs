// SPDX-License-Identifier: GPL-2.0

//! Random verbs, valid and not, from several threads that share their objects.
//!
//! The seed fixes each thread's random numbers. How the threads interleave is up to the scheduler.

mod operations;
mod pool;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;
use mana_selftests::ktap::Test;
use mana_selftests::{ensure, note, tests, Context, Result};

use self::operations::{Shared, OPERATIONS};
use crate::rig::{Network, Rig};
use crate::setting;

const THREADS: u64 = 4;
/// A run this long that never gets some operation through is not testing what it should.
const ENOUGH_FOR_EVERY_OPERATION: u64 = 20_000;

pub fn tests() -> Vec<Test> {
    tests![generator_of_random_verbs => 4 * 3600]
}

/// How often each operation was tried, and how often it had the effect it was after.
type Tally = BTreeMap<&'static str, (u64, u64)>;

fn work(shared: &Shared, mut rng: Rng, count: u64, failed: &AtomicBool) -> Result<Tally> {
    let weighted = OPERATIONS.iter();
    let choices: Vec<_> = weighted.flat_map(|op| vec![op; op.weight]).collect();
    let mut tally = Tally::new();
    let mut sent = 0;
    while sent < count && !failed.load(Ordering::Relaxed) {
        let operation = choices[rng.usize(..choices.len())];
        let outcome = (operation.run)(shared, &mut rng.fork());
        let outcome = outcome.inspect_err(|_| failed.store(true, Ordering::Relaxed));
        let context = || format!("operation {sent}, {}", operation.name);
        // An operation that finds no object to act on sends nothing, and does not count.
        if let Some(worked) = outcome.with_context(context)? {
            let (tried, done) = tally.entry(operation.name).or_default();
            *tried += 1;
            *done += u64::from(worked);
            sent += 1;
        }
    }
    Ok(tally)
}

fn generate(seed: u64, count: u64) -> Result<()> {
    let (shared, failed) = (&Shared::open()?, &AtomicBool::new(false));
    let mut rng = Rng::with_seed(seed);
    let tallies: Vec<Result<Tally>> = std::thread::scope(|scope| {
        let spawn = |_| {
            let rng = rng.fork();
            scope.spawn(move || work(shared, rng, count.div_ceil(THREADS), failed))
        };
        let threads: Vec<_> = (0..THREADS).map(spawn).collect();
        let results = threads.into_iter().map(|thread| thread.join());
        results.map(|result| result.expect("a panic")).collect()
    });
    let tallies: Vec<Tally> = tallies.into_iter().collect::<Result<_>>()?;
    for name in OPERATIONS.iter().map(|operation| operation.name) {
        let counts = tallies.iter().filter_map(|tally| tally.get(name));
        let (tried, done) = counts.fold((0, 0), |sum, each| (sum.0 + each.0, sum.1 + each.1));
        note!("{name}: {done} of {tried}");
        ensure!(
            done > 0 || count < ENOUGH_FOR_EVERY_OPERATION,
            "{name} never worked"
        );
    }
    Ok(())
}

fn generator_of_random_verbs() -> Result<()> {
    let seed = setting("MANA_SEED", 1)?;
    let count = setting("MANA_OPERATIONS", 20_000)?;
    // Said first, in case the kernel does not survive.
    let recipe = format!("MANA_SEED={seed} MANA_OPERATIONS={count}");
    note!("{recipe}");
    let run = Rig::run(Network::Up, |rig| {
        generate(seed, count)?;
        rig.expect_empty_quarantine()
    });
    run.context(recipe)
}
