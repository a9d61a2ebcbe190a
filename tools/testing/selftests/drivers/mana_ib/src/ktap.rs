// SPDX-License-Identifier: GPL-2.0

//! The test runner, which prints KTAP.
//!
//! Each test runs in a process group of its own, so a crash or a hang costs one result, and
//! whatever the test left open is closed before the next one starts.

use std::fmt;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::fd::FromRawFd;
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{ensure, Result};

use crate::{kernel, memory, system, Model};

/// Generous, because the tests also run under emulation on a busy machine.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const KILL_GRACE: Duration = Duration::from_secs(30);
const KSFT_FAIL: u8 = 1;
const KSFT_SKIP: u8 = 4;
const USAGE: &str = "\
usage: PROGRAM [--list] [--rows] [--skip TEXT]... [TEXT]...

Runs the tests whose names contain any TEXT, or all of them.
  --list       print the names and run nothing
  --rows       keep only the tests named after a known fault, such as a01_...
  --skip TEXT  leave out the tests whose names contain TEXT";

/// The error that turns a test into a skip. It carries the reason.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Skip {}

/// Ends the test as skipped, with a formatted reason.
#[macro_export]
macro_rules! skip {
    ($($reason:tt)+) => {
        return Err($crate::ktap::Skip(format!($($reason)+)).into())
    };
}

/// Prints a formatted KTAP diagnostic.
#[macro_export]
macro_rules! note {
    ($($text:tt)+) => {
        $crate::ktap::diagnostic(&format!($($text)+))
    };
}

/// Lists test functions, each named after itself. `name => 600` sets a time-out in seconds.
#[macro_export]
macro_rules! tests {
    ($($test:ident $(=> $seconds:expr)?),* $(,)?) => {
        vec![$($crate::ktap::Test::new(stringify!($test), $test)$(.timeout($seconds))?),*]
    };
}

/// Prints `text` as diagnostic lines.
pub fn diagnostic(text: &str) {
    text.lines().for_each(|line| println!("# {line}"));
}

/// A named test.
pub struct Test {
    name: String,
    timeout: Duration,
    body: Box<dyn Fn() -> Result<()>>,
}

enum Verdict {
    Pass,
    Skip(String),
    Fail(String),
}

impl Test {
    /// Makes a test with the default time-out.
    pub fn new(name: impl Into<String>, body: impl Fn() -> Result<()> + 'static) -> Self {
        Self {
            name: name.into(),
            timeout: DEFAULT_TIMEOUT,
            body: Box::new(body),
        }
    }

    /// Sets the time after which the test is killed.
    pub fn timeout(mut self, seconds: u64) -> Self {
        self.timeout = Duration::from_secs(seconds);
        self
    }

    fn is_row(&self) -> bool {
        matches!(
            self.name.as_bytes(),
            [b'a' | b'b', b'0'..=b'9', b'0'..=b'9', b'_', ..]
        )
    }

    fn run(&self) -> Verdict {
        kernel::mark(&format!("begin {}", self.name));
        let verdict = self
            .run_in_child()
            .unwrap_or_else(|error| Verdict::Fail(format!("{error:#}")));
        let left_behind = Model::settle();
        kernel::mark("end");
        match (verdict, left_behind) {
            (verdict, Ok(())) => verdict,
            (Verdict::Fail(why), Err(error)) => Verdict::Fail(format!("{why}\n{error:#}")),
            (_, Err(error)) => Verdict::Fail(format!("{error:#}")),
        }
    }

    fn run_in_child(&self) -> Result<Verdict> {
        let mut message = memory::memfd(0)?;
        // SAFETY: The runner has one thread, so the child inherits no held lock.
        let child = unsafe { libc::fork() };
        ensure!(child >= 0, std::io::Error::last_os_error());
        if child == 0 {
            self.be_the_child(message);
        }

        let status = wait(child, self.timeout);
        // SAFETY: `kill` takes no pointer. The group is the one that the child made.
        unsafe { libc::kill(-child, libc::SIGKILL) };
        let Some(status) = status else {
            wait(child, KILL_GRACE);
            return Ok(Verdict::Fail(format!("timed out after {:?}", self.timeout)));
        };

        let mut text = String::new();
        message.rewind()?;
        message.read_to_string(&mut text)?;
        if libc::WIFSIGNALED(status) {
            let signal = libc::WTERMSIG(status);
            return Ok(Verdict::Fail(format!("{text}\nkilled by signal {signal}")));
        }
        Ok(match libc::WEXITSTATUS(status) as u8 {
            0 => Verdict::Pass,
            KSFT_SKIP => Verdict::Skip(text),
            _ => Verdict::Fail(text),
        })
    }

    fn be_the_child(&self, mut message: File) -> ! {
        // SAFETY: Neither call takes a pointer.
        unsafe {
            libc::setpgid(0, 0);
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        }
        panic::set_hook(Box::new(|panic| diagnostic(&panic.to_string())));
        let (status, text) = match panic::catch_unwind(AssertUnwindSafe(&self.body)) {
            Ok(Ok(())) => (0, String::new()),
            Ok(Err(error)) => match error.downcast_ref::<Skip>() {
                Some(skip) => (KSFT_SKIP, skip.to_string()),
                None => (KSFT_FAIL, format!("{error:#}")),
            },
            Err(_) => (KSFT_FAIL, String::new()),
        };
        let written = message.write_all(text.as_bytes());
        std::process::exit(written.map_or(KSFT_FAIL, |()| status).into())
    }
}

/// Reaps `child` and returns its wait status, or `None` if it outlives `timeout`.
fn wait(child: libc::pid_t, timeout: Duration) -> Option<libc::c_int> {
    let deadline = Instant::now() + timeout;
    // SAFETY: `pidfd_open` takes no pointer.
    let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, child, 0) };
    assert!(fd >= 0, "pidfd_open: {}", std::io::Error::last_os_error());
    // SAFETY: The descriptor is new, so nothing else owns it.
    let process = unsafe { File::from_raw_fd(fd as i32) };
    while !system::readable(&process, deadline.checked_duration_since(Instant::now())?) {}
    let mut status = 0;
    // SAFETY: `status` is valid for the write.
    unsafe { libc::waitpid(child, &mut status, 0) };
    Some(status)
}

#[derive(Default)]
struct Selection {
    list: bool,
    rows: bool,
    wanted: Vec<String>,
    unwanted: Vec<String>,
}

impl Selection {
    fn parse(mut args: impl Iterator<Item = String>) -> Option<Self> {
        let mut selection = Self::default();
        while let Some(arg) = args.next() {
            match arg.as_str() {
                "--list" => selection.list = true,
                "--rows" => selection.rows = true,
                "--skip" => selection.unwanted.push(args.next()?),
                _ if arg.starts_with('-') => return None,
                _ => selection.wanted.push(arg),
            }
        }
        Some(selection)
    }

    fn keeps(&self, test: &Test) -> bool {
        let matches = |texts: &[String]| texts.iter().any(|text| test.name.contains(text));
        (self.wanted.is_empty() || matches(&self.wanted))
            && !matches(&self.unwanted)
            && (!self.rows || test.is_row())
    }
}

/// Runs the tests that the command line selects, and returns kselftest's exit code.
pub fn run(mut tests: Vec<Test>) -> ExitCode {
    let Some(selection) = Selection::parse(std::env::args().skip(1)) else {
        eprintln!("{USAGE}");
        return ExitCode::from(KSFT_FAIL);
    };
    let matches_nothing = |text: &&String| !tests.iter().any(|test| test.name.contains(*text));
    if let Some(text) = selection.wanted.iter().find(matches_nothing) {
        eprintln!("no test's name contains \"{text}\"; --list shows the names");
        return ExitCode::from(KSFT_FAIL);
    }
    tests.retain(|test| selection.keeps(test));
    if selection.list {
        tests.iter().for_each(|test| println!("{}", test.name));
        return ExitCode::SUCCESS;
    }

    println!("KTAP version 1\n1..{}", tests.len());
    let has_device = !system::mana_devices().is_empty();
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    for (number, test) in (1..).zip(&tests) {
        let name = &test.name;
        let verdict = match has_device {
            true => test.run(),
            false => Verdict::Skip("no MANA RDMA device".into()),
        };
        match verdict {
            Verdict::Pass => {
                passed += 1;
                println!("ok {number} {name}");
            }
            Verdict::Skip(reason) => {
                skipped += 1;
                println!("ok {number} {name} # SKIP {reason}");
            }
            Verdict::Fail(why) => {
                failed += 1;
                diagnostic(why.trim());
                println!("not ok {number} {name}");
            }
        }
    }
    println!("# Totals: pass:{passed} fail:{failed} xfail:0 xpass:0 skip:{skipped} error:0");
    match (passed, failed, skipped) {
        (_, 1.., _) => ExitCode::from(KSFT_FAIL),
        (0, 0, 1..) => ExitCode::from(KSFT_SKIP),
        _ => ExitCode::SUCCESS,
    }
}
