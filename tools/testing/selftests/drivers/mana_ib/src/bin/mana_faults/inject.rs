// SPDX-License-Identifier: GPL-2.0

//! Makes the nth allocation or user copy of this thread fail.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use mana_selftests::{skip, system, Context, Result};

const DEBUGFS: &str = "/sys/kernel/debug";
const INJECTORS: [&str; 3] = ["failslab", "fail_page_alloc", "fail_usercopy"];
/// Enough frames to see the driver from an allocator that it calls through one or two helpers.
const NEAR_FRAMES: u64 = 7;
/// The most that the kernel looks at.
const ALL_FRAMES: u64 = 32;
/// During a probe this fills the core's table of user verbs, with hundreds of allocations that are
/// all alike and that the driver never hears of.
const VERB_TABLE_BUILDER: &str = "uverbs_alloc_api";

/// Which of the thread's allocations and copies count.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// All but those of [`VERB_TABLE_BUILDER`].
    All,
    /// Those that the driver makes itself or through a helper, not those deep in the core.
    Driver,
}

pub struct FailNth(File);

impl FailNth {
    /// Skips the test if the kernel has no fault injection.
    pub fn new(reach: Reach) -> Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true);
        let Ok(file) = file.open("/proc/thread-self/fail-nth") else {
            skip!("the kernel has no fault injection");
        };
        let set = |file: &str, value: &str| system::write(Path::new(DEBUGFS).join(file), value);
        set("failslab/ignore-gfp-wait", "N")?;
        set("fail_page_alloc/ignore-gfp-wait", "N")?;
        set("fail_page_alloc/ignore-gfp-highmem", "N")?;
        set("fail_page_alloc/min-order", "0")?;
        let symbols = system::read("/proc/kallsyms")?;
        let (frames, callers, spared) = match reach {
            Reach::All => (
                ALL_FRAMES,
                0..u64::MAX,
                text_of(&symbols, VERB_TABLE_BUILDER)?,
            ),
            Reach::Driver => (NEAR_FRAMES, driver_text(&symbols)?, 0..0),
        };
        for injector in INJECTORS {
            let set = |file, value: u64| set(&format!("{injector}/{file}"), &value.to_string());
            set("verbose", 0)?;
            set("stacktrace-depth", frames)?;
            set("require-start", callers.start)?;
            set("require-end", callers.end)?;
            set("reject-start", spared.start)?;
            set("reject-end", spared.end)?;
        }
        Ok(Self(file))
    }

    /// Runs `action`, and says whether it got as far as the `nth` allocation or copy.
    pub fn during<T>(&self, nth: u32, action: impl FnOnce() -> T) -> Result<(T, bool)> {
        self.0.write_at(nth.to_string().as_bytes(), 0)?;
        let result = action();
        // These two calls copy as well. If one of them takes the fault, `action` did not.
        let mut left = [0; 16];
        let fired = self.0.read_at(&mut left, 0).is_ok() && left.starts_with(b"0\n");
        let _ = self.0.write_at(b"0", 0);
        Ok((result, fired))
    }
}

/// The address of a function, from its line in `/proc/kallsyms`.
fn function_address(line: &str) -> Option<u64> {
    let (address, rest) = line.split_once(' ')?;
    u64::from_str_radix(address, 16)
        .ok()
        .filter(|_| rest.starts_with(['t', 'T']))
}

/// The addresses of one function's code.
fn text_of(symbols: &str, name: &str) -> Result<Range<u64>> {
    let is_named = |line: &&str| line.split_whitespace().nth(2) == Some(name);
    let start = symbols.lines().find(is_named).and_then(function_address);
    let start = start.with_context(|| format!("the kernel has no {name}"))?;
    let addresses = symbols.lines().filter_map(function_address);
    let end = addresses.filter(|&address| address > start).min();
    Ok(start..end.context("kallsyms")?)
}

/// The addresses of the driver's code.
fn driver_text(symbols: &str) -> Result<Range<u64>> {
    let ours = symbols.lines().filter(|line| line.ends_with("[mana_ib]"));
    let functions: Vec<u64> = ours.filter_map(function_address).collect();
    let (Some(&first), Some(&last)) = (functions.iter().min(), functions.iter().max()) else {
        skip!("the driver is not a module");
    };
    let page = mana_verbs::uverbs::page_size() as u64;
    Ok(first..last.checked_next_multiple_of(page).context("kallsyms")?)
}
