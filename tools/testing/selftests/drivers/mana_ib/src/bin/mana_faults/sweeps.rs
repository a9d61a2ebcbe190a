// SPDX-License-Identifier: GPL-2.0

//! Fails each command, allocation and user copy of each verb and of probe, in turn.

mod gids;

use std::path::Path;
use std::time::Duration;

use mana_selftests::ktap::Test;
use mana_selftests::{bail, ensure, note, skip, system, Context, Result};
use mana_verbs::uverbs::{self, Errno};

use crate::inject::{FailNth, Reach};
use crate::rig::{undisturbed, Rig};
use crate::subjects::{Kind, Subject, Verb, VERBS};

const KMEMLEAK: &str = "/sys/kernel/debug/kmemleak";

pub fn tests() -> Vec<Test> {
    type Sweep = fn(&mut Rig, &Verb) -> Result<()>;
    let sweeps: [(&str, Sweep); 3] = [
        ("refusals", refusals),
        ("allocations", |rig, verb| {
            allocations(rig, verb, Reach::All)
        }),
        ("timeouts", time_outs),
    ];
    let mut tests = Vec::new();
    for (what, sweep) in sweeps {
        for verb in VERBS {
            let body = move || Rig::run(verb.network, |rig| sweep(rig, verb));
            tests.push(Test::new(format!("sweep_{what}_of_{}", verb.name), body).timeout(3600));
        }
    }
    tests.extend(gids::tests());
    tests.push(Test::new("sweep_ends_with_no_leak", no_leak).timeout(1200));
    tests
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Apply,
    Undo,
}

impl Step {
    fn of(verb: &Verb) -> &'static [Step] {
        match verb.kind {
            Kind::Close => &[Step::Undo],
            _ => &[Step::Apply, Step::Undo],
        }
    }

    /// Does all that comes before this step.
    fn approach(self, subject: &mut dyn Subject) -> Result<()> {
        subject.prepare()?;
        if self == Step::Undo {
            subject.apply(None).context("with no fault")?;
        }
        Ok(())
    }

    fn take(self, subject: &mut dyn Subject) -> uverbs::Result<()> {
        match self {
            Step::Apply => subject.apply(None),
            Step::Undo => subject.undo(),
        }
    }

    /// Does what is left to do after this step has had `result`.
    fn finish(self, subject: &mut dyn Subject, result: uverbs::Result<()>) -> Result<()> {
        match (self, result) {
            (Step::Apply, Err(_)) | (Step::Undo, Ok(())) => Ok(()),
            // The core copies its response out after the object has gone.
            (Step::Undo, Err(Errno::EFAULT)) => match subject.undo() {
                Ok(()) | Err(Errno::EINVAL | Errno::ENOENT) => Ok(()),
                Err(errno) => bail!("undoing it again: {errno}"),
            },
            _ => subject.undo().context("undoing it with no fault"),
        }
    }

    /// Checks the result of this step, one of whose commands ended in `errno`.
    fn judge(self, verb: &Verb, result: uverbs::Result<()>, errno: Errno) -> Result<()> {
        let is_right = match (self, verb.kind) {
            (Step::Apply, Kind::Probe) => result.is_ok() || result == Err(errno),
            (Step::Apply, _) | (Step::Undo, Kind::Refusable | Kind::Action) => result == Err(errno),
            (Step::Undo, _) => result.is_ok(),
        };
        ensure!(is_right, "gave {result:?}");
        Ok(())
    }
}

/// The `nth` command of a name within a step.
#[derive(Debug)]
struct Point {
    step: Step,
    command: String,
    nth: usize,
}

impl Point {
    /// Whether what a refusal here leaves behind goes only with the command channel.
    fn needs_new_channel(&self) -> bool {
        match self.command.as_str() {
            // `mana.ko` forgets the EQ or its region.
            "create_queue" | "disable_queue" => true,
            // Receive may still be on.
            "config_vport_rx" => self.step == Step::Undo,
            _ => false,
        }
    }
}

/// Takes both steps with no fault.
fn cycle(subject: &mut dyn Subject) -> Result<()> {
    Step::Undo.approach(subject)?;
    subject.undo().context("undoing it with no fault")
}

/// Lists the commands that the verb sends when nothing fails.
fn points(rig: &Rig, verb: &Verb) -> Result<Vec<Point>> {
    let mut points: Vec<Point> = Vec::new();
    for &step in Step::of(verb) {
        let mut subject = (verb.set_up)()?;
        step.approach(&mut *subject)?;
        let (result, trace) = rig.model.watch(|| step.take(&mut *subject))?;
        result.context("with no fault")?;
        for command in trace.names() {
            let is_alike = |point: &&Point| point.step == step && point.command == command;
            let nth = points.iter().filter(is_alike).count() + 1;
            let command = command.to_owned();
            points.push(Point { step, command, nth });
        }
    }
    note!("{} commands", points.len());
    Ok(points)
}

fn refusals(rig: &mut Rig, verb: &Verb) -> Result<()> {
    for point in points(rig, verb)? {
        refuse(rig, verb, &point).with_context(|| format!("refusing {point:?}"))?;
    }
    Ok(())
}

fn refuse(rig: &mut Rig, verb: &Verb, point: &Point) -> Result<()> {
    let Point { step, command, nth } = point;
    let mut subject = (verb.set_up)()?;
    step.approach(&mut *subject)?;
    let fault = format!("command={command} nth={nth} action=fail");
    rig.model.fault(&fault)?;
    let result = step.take(&mut *subject);
    rig.expect_struck(command)?;
    step.judge(verb, result, Errno::EPROTO)?;
    step.finish(&mut *subject, result)?;
    if point.needs_new_channel() {
        drop(subject);
        rig.reestablish()?;
        subject = (verb.set_up)()?;
    }
    rig.drain()?;
    cycle(&mut *subject)?;
    drop(subject);
    rig.expect_level(&rig.start)
}

fn time_outs(rig: &mut Rig, verb: &Verb) -> Result<()> {
    for point in points(rig, verb)? {
        let context = || format!("silent after {point:?}");
        undisturbed(|| time_out(rig, verb, &point)).with_context(context)?;
        rig.reset().with_context(context)?;
        rig.expect_level(&rig.start).with_context(context)?;
    }
    cycle(&mut *(verb.set_up)()?)
}

fn time_out(rig: &mut Rig, verb: &Verb, point: &Point) -> Result<()> {
    let Point { step, command, nth } = point;
    let mut subject = (verb.set_up)()?;
    step.approach(&mut *subject)?;
    let result = rig.with_silence((command, *nth), || step.take(&mut *subject))?;
    step.judge(verb, result, Errno::ETIMEDOUT)
}

/// Fails each allocation and user copy within `reach`.
pub fn allocations(rig: &mut Rig, verb: &Verb, reach: Reach) -> Result<()> {
    let mut subject = (verb.set_up)()?;
    let injector = FailNth::new(reach)?;
    // The first use fills caches that the later ones find full.
    cycle(&mut *subject)?;
    let (mut faults, mut failures) = (0, 0);
    for &step in Step::of(verb) {
        for nth in 1.. {
            let context = || format!("failing allocation or copy {nth} of {step:?}");
            step.approach(&mut *subject).with_context(context)?;
            let (result, fired) = injector.during(nth, || step.take(&mut *subject))?;
            let is_right = match result {
                Ok(()) => true,
                Err(Errno::ENOMEM) => fired,
                Err(errno) => fired && reach == Reach::All && is_of_the_core(verb, errno),
            };
            ensure!(is_right, "{}: {result:?}", context());
            step.finish(&mut *subject, result).with_context(context)?;
            if !fired {
                break;
            }
            faults += 1;
            failures += u32::from(result.is_err());
        }
    }
    note!("{faults} faults, of which {failures} failed the step");
    ensure!(failures > 0 || verb.kind == Kind::Close, "no fault struck");
    cycle(&mut *subject)?;
    drop(subject);
    // No command failed, so nothing has a reason to be held.
    rig.expect_empty_quarantine()
}

/// Whether the core answers a failed copy or allocation of `verb` with `errno`.
fn is_of_the_core(verb: &Verb, errno: Errno) -> bool {
    match errno {
        Errno::EFAULT => true,
        // Mapping the doorbells needs page tables.
        Errno::EAGAIN => verb.name == "context",
        // Looking up the route to the peer hides the cause.
        Errno::ENOBUFS | Errno::ENETUNREACH | Errno::ENODATA => verb.kind == Kind::Action,
        _ => false,
    }
}

fn no_leak() -> Result<()> {
    // Writing fails if the detector is built in and switched off.
    if !Path::new(KMEMLEAK).exists() || system::write(KMEMLEAK, "scan").is_err() {
        skip!("kmemleak is off");
    }
    // It reports an object once that is 5 s old and two scans have found it unchanged.
    std::thread::sleep(Duration::from_secs(5));
    system::write(KMEMLEAK, "scan")?;
    let leaks = system::read(KMEMLEAK)?;
    ensure!(leaks.is_empty(), "{leaks}");
    Ok(())
}
