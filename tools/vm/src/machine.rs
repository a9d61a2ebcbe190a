// SPDX-License-Identifier: MIT OR Apache-2.0

//! The processes behind a guest: the model, the file servers and QEMU.
//!
//! They talk over Unix sockets alone, so a guest has no route to the host's network.

use crate::guest::{Echo, Guest, STATUS_MARK};
use crate::kernel::Image;
use crate::process::{self, Daemon, POLL};
use crate::root::{self, Root, Sandbox};
use crate::workspace::Workspace;
use crate::{console, files};
use anyhow::{Context, Result, bail, ensure};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

/// How long a helper may take to start or to stop on a busy host.
const PATIENCE: Duration = Duration::from_secs(120);
/// How long a guest may go on after an unexpected oops, which usually leaves it hung.
const AFTER_OOPS: Duration = Duration::from_secs(30);
/// The PCI slot of adapter 0.
const FIRST_SLOT: usize = 0x10;

/// The log is enlarged because a test reads it when it ends, and the longest logs nearly 1 MiB.
const KERNEL_ARGUMENTS: &str = "console=ttyS0 loglevel=5 printk.devkmsg=on panic=-1 \
    log_buf_len=4M root=root rootfstype=virtiofs init=/opt/mana/bin/mana-init no_timer_check \
    tsc=reliable mitigations=off nosoftlockup kasan_multi_shot rcupdate.rcu_cpu_stall_timeout=300";

pub struct Machine<'a> {
    pub guest: &'a Guest,
    /// Where the logs go.
    pub directory: &'a Path,
    pub payload: &'a Path,
    pub image: &'a Image,
    pub model: &'a Path,
}

/// What the host saw of a guest's end.
#[derive(Default)]
pub struct Ending {
    /// Why the guest did not end by itself, to follow "the guest".
    pub cut_short: Option<String>,
    pub model_failure: Option<String>,
}

impl Machine<'_> {
    pub fn run(&self, workspace: &Workspace) -> Result<Ending> {
        // Not beside the logs, because a socket's path is limited to 108 bytes.
        let sockets = tempfile::Builder::new()
            .prefix("mana-vm")
            .tempdir_in("/tmp")?;
        let sockets = sockets.path();
        let host = Sandbox::new(Root::Forky.directory(workspace)?).mount(sockets, "/run/sockets");

        let mut servers = vec![self.serve_root(workspace, &host, sockets)?];
        if let Some(share) = &self.guest.share {
            let sandbox = host.clone().mount(share, "/guest");
            servers.push(self.serve(&sandbox, sockets, "share", &["--cache=auto"])?);
        }
        let model = self.start_model(sockets)?;

        for log in ["console.log", "output.log"] {
            File::create(self.directory.join(log))?;
        }
        let kernel_directory = self.image.kernel.parent().context("no kernel image")?;
        let host = host
            .mount(self.directory, "/run/logs")
            .mount(kernel_directory, "/run/kernel");
        let cut_short = self.watch(&mut self.qemu(&host))?;
        Ok(Ending {
            cut_short,
            model_failure: model.map_or(Ok(None), |model| self.model_failure(model))?,
        })
    }

    fn writable_root(&self) -> Option<&Path> {
        self.guest.system.as_ref()?.writable_root.as_deref()
    }

    fn serve_root(&self, workspace: &Workspace, host: &Sandbox, sockets: &Path) -> Result<Daemon> {
        let (sandbox, options): (_, &[_]) = match self.writable_root() {
            Some(root) => (host.clone().mount(root, "/guest"), &["--cache=auto"]),
            None => (
                host.clone()
                    .mount(self.guest.root.directory(workspace)?, "/guest")
                    .mount(&self.image.modules, "/guest/usr/lib/modules"),
                &["--cache=always", "--readonly"],
            ),
        };
        let sandbox = sandbox.mount(self.payload, "/guest/opt/mana");
        self.serve(&sandbox, sockets, "root", options)
    }

    /// Serves the sandbox's `/guest` as the file system `tag`.
    fn serve(&self, host: &Sandbox, sockets: &Path, tag: &str, options: &[&str]) -> Result<Daemon> {
        let (user, group) = root::sandbox_ids();
        let mut command = host.command("/usr/libexec/virtiofsd");
        command
            .args(["--shared-dir=/guest", "--sandbox=none", "--seccomp=none"])
            .arg(format!("--socket-path=/run/sockets/{tag}"))
            .arg(format!("--translate-uid=squash-guest:0:{user}:65536"))
            .arg(format!("--translate-gid=squash-guest:0:{group}:65536"))
            .args(options);
        let log = self.directory.join(format!("virtiofsd-{tag}.log"));
        start("virtiofsd", &mut command, &log, || {
            sockets.join(tag).exists()
        })
    }

    fn start_model(&self, sockets: &Path) -> Result<Option<Daemon>> {
        if self.guest.adapters.is_empty() {
            return Ok(None);
        }
        let mut command = Command::new("setpriv");
        command.arg("--pdeathsig=TERM");
        command.arg(self.model);
        for (index, settings) in self.guest.adapters.iter().enumerate() {
            let socket = sockets.join(format!("adapter{index}"));
            let adapter = format!("socket={},{settings}", socket.display());
            command.args(["--adapter", adapter.trim_end_matches(',')]);
        }
        command.arg("--control").arg(sockets.join("control"));
        if self.guest.trace {
            command.arg("--trace");
            command.arg(self.directory.join("trace.jsonl"));
        }
        command.args(&self.guest.model_arguments);
        let log = self.directory.join("model.log");
        let is_ready = || files::read(&log).is_ok_and(|log| log.lines().any(|l| l == "ready"));
        start("mana-model", &mut command, &log, is_ready).map(Some)
    }

    fn model_failure(&self, mut model: Daemon) -> Result<Option<String>> {
        let cause = match model.wait(PATIENCE)? {
            Some(status) if status.success() => return Ok(None),
            Some(status) => format!("failed ({status})"),
            None => "did not exit".into(),
        };
        let log = files::read(&self.directory.join("model.log"))?.replacen("ready\n", "", 1);
        let log = process::tail(&log, 40);
        Ok(Some(format!("the model {cause}:\n{log}")))
    }

    fn qemu(&self, host: &Sandbox) -> Command {
        let guest = self.guest;
        let mut qemu = host.command("qemu-system-x86_64");
        let mut add = |options: &str| {
            qemu.args(options.split_whitespace());
        };
        add("-nodefaults -no-user-config -display none -no-reboot -smp 2");
        add(if kvm_works() {
            "-accel kvm -cpu host"
        } else {
            "-accel tcg,thread=multi -cpu max,la57=off"
        });
        add("-machine q35,memory-backend=ram,sata=off,smbus=off,i8042=off");
        let memory = guest.memory_mib;
        add(&format!(
            "-m {memory} -object memory-backend-memfd,id=ram,size={memory}M,share=on"
        ));
        add("-serial file:/run/logs/console.log -device virtio-serial");
        add(if guest.commands.is_empty() {
            "-chardev stdio,id=output,signal=off"
        } else {
            "-chardev file,id=output,path=/run/logs/output.log"
        });
        add("-device virtconsole,chardev=output");
        let share = guest.share.as_ref().map(|_| "share");
        for tag in std::iter::once("root").chain(share) {
            add(&format!("-chardev socket,id={tag},path=/run/sockets/{tag}"));
            add(&format!(
                "-device vhost-user-fs-pci,chardev={tag},tag={tag}"
            ));
        }
        if !guest.adapters.is_empty() {
            add("-chardev socket,id=control,path=/run/sockets/control");
            add("-device virtserialport,chardev=control,name=mana-model");
        }
        for index in 0..guest.adapters.len() {
            let device = serde_json::json!({
                "driver": "vfio-user-pci",
                "addr": format!("{:x}", FIRST_SLOT + index),
                "socket": {"type": "unix", "path": format!("/run/sockets/adapter{index}")},
                // In milliseconds. QEMU gives up on a device after 5 s, too soon on a busy host.
                "x-msg-timeout": PATIENCE.as_millis(),
                // Each adapter has its own socket, so a posted doorbell could be overtaken.
                "x-no-posted-writes": true,
            });
            add(&format!("-device {device}"));
        }
        let image = files::name(&self.image.kernel);
        add(&format!("-kernel /run/kernel/{image}"));
        let access = self.writable_root().map_or("ro", |_| "rw");
        let extra = guest.kernel_arguments.join(" ");
        let clock = format!("tsc_early_khz={}", host_tsc_khz());
        let arguments = format!("{KERNEL_ARGUMENTS} {clock} {access} {extra}");
        qemu.args(["-append", &arguments]);
        qemu
    }

    /// Runs QEMU until it ends or must be ended, and says why if it did not end well.
    fn watch(&self, qemu: &mut Command) -> Result<Option<String>> {
        let log = self.directory.join("qemu.log");
        let is_shell = self.guest.commands.is_empty();
        let mut qemu = if is_shell {
            Daemon::spawn_attached(qemu.stderr(File::create(&log)?))?
        } else {
            Daemon::spawn(qemu, &log)?
        };
        let mut output = Follower::open(&self.directory.join("output.log"), self.guest.echo)?;
        let mut console = ConsoleWatch::open(&self.directory.join("console.log"))?;
        let start = Instant::now();
        loop {
            let status = qemu.wait(5 * POLL)?;
            let progress = console.progress()?;
            output.echo(status.is_some() || progress != Progress::Running)?;
            match status {
                _ if progress == Progress::Finished => return Ok(None),
                Some(status) if status.success() => return Ok(Some("stopped".into())),
                Some(status) => {
                    let log = files::read(&log)?;
                    return Ok(Some(format!("lost QEMU ({status}): {}", log.trim())));
                }
                None if is_shell => {}
                None if start.elapsed() > self.guest.timeout => {
                    let seconds = self.guest.timeout.as_secs();
                    return Ok(Some(format!("timed out after {seconds} s")));
                }
                None if progress == Progress::Crashed => {
                    return Ok(Some("was ended after an oops".into()));
                }
                None => {}
            }
        }
    }
}

fn start(
    name: &str,
    command: &mut Command,
    log: &Path,
    ready: impl Fn() -> bool,
) -> Result<Daemon> {
    let mut daemon = Daemon::spawn(command, log)?;
    let start = Instant::now();
    while !ready() {
        if let Some(status) = daemon.wait(POLL)? {
            bail!("{name} failed ({status}):\n{}", files::read(log)?.trim());
        }
        ensure!(start.elapsed() < PATIENCE, "{name} did not start");
    }
    Ok(daemon)
}

/// The rate of the time-stamp counter, which guests share with the host.
///
/// A guest's own measurement can be several times off when the host is busy.
fn host_tsc_khz() -> u128 {
    // Of several readings, the quickest is the one that was not preempted.
    let read = || {
        let once = |_| {
            let before = Instant::now();
            let ticks = safe_arch::read_timestamp_counter();
            (before.elapsed(), before, ticks)
        };
        (0..10).map(once).min().expect("there are readings")
    };
    let (_, start, first) = read();
    std::thread::sleep(Duration::from_millis(20));
    let (_, end, last) = read();
    u128::from(last - first) * 1_000_000 / (end - start).as_nanos()
}

/// `/dev/kvm` alone is not enough: without hardware support it runs only paravirtual kernels.
pub fn kvm_works() -> bool {
    let cpu = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let device = File::options().read(true).write(true).open("/dev/kvm");
    let mut words = cpu.split_whitespace();
    device.is_ok() && words.any(|flag| flag == "vmx" || flag == "svm")
}

/// Shows the commands' output as it arrives, without init's marks.
struct Follower {
    file: BufReader<File>,
    line: Vec<u8>,
    sink: Box<dyn Write>,
}

impl Follower {
    fn open(path: &Path, echo: Echo) -> Result<Self> {
        Ok(Self {
            file: BufReader::new(File::open(path)?),
            line: Vec::new(),
            sink: match echo {
                Echo::Nowhere => Box::new(io::sink()),
                Echo::Stdout => Box::new(io::stdout()),
                Echo::Stderr => Box::new(io::stderr()),
            },
        })
    }

    fn echo(&mut self, is_complete: bool) -> Result<()> {
        loop {
            self.file.read_until(b'\n', &mut self.line)?;
            if self.line.is_empty() || !(is_complete || self.line.ends_with(b"\n")) {
                return Ok(self.sink.flush()?);
            }
            let mut places = self.line.windows(STATUS_MARK.len());
            let mark = places.position(|place| place == STATUS_MARK.as_bytes());
            let shown = &self.line[..mark.unwrap_or(self.line.len())];
            self.sink.write_all(shown)?;
            self.line.clear();
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Progress {
    Running,
    /// Init has run every command.
    Finished,
    /// An oops that no test expected came more than [`AFTER_OOPS`] ago.
    Crashed,
}

/// Reads the console as it grows.
struct ConsoleWatch {
    file: File,
    text: Vec<u8>,
    /// How much of `text` has been searched. It ends with a line.
    searched: usize,
    /// When the first oops that is not yet judged appeared.
    oops: Option<Instant>,
}

impl ConsoleWatch {
    fn open(path: &Path) -> Result<Self> {
        Ok(Self {
            file: File::open(path)?,
            text: Vec::new(),
            searched: 0,
            oops: None,
        })
    }

    fn progress(&mut self) -> Result<Progress> {
        self.file.read_to_end(&mut self.text)?;
        let last_newline = self.text.iter().rposition(|&byte| byte == b'\n');
        let whole = last_newline.map_or(0, |index| index + 1);
        let news = String::from_utf8_lossy(&self.text[self.searched..whole]);
        self.searched = whole;
        if news.contains("mana-vm: finished") {
            return Ok(Progress::Finished);
        }
        if news.contains("Oops") {
            self.oops.get_or_insert_with(Instant::now);
        }
        // It is judged late, when all of its text is there to match an expectation.
        if self.oops.take_if(|at| at.elapsed() > AFTER_OOPS).is_some() {
            let reports = console::unexpected_reports(&String::from_utf8_lossy(&self.text));
            let is_oops = |report: &console::Report| report.headline.starts_with("Oops");
            if reports.iter().any(is_oops) {
                return Ok(Progress::Crashed);
            }
        }
        Ok(Progress::Running)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_console_shows_an_unexpected_oops_and_the_end() {
        let mut log = tempfile::NamedTempFile::new().unwrap();
        let mut watch = ConsoleWatch::open(log.path()).unwrap();
        let mut long_after = |text: &str| {
            log.write_all(text.as_bytes()).unwrap();
            let at_once = watch.progress().unwrap();
            watch.oops = watch.oops.map(|at| at - 2 * AFTER_OOPS);
            (at_once, watch.progress().unwrap())
        };
        let running = (Progress::Running, Progress::Running);
        assert_eq!(long_after("mana_test: expect Oops\nOops: 0\n"), running);
        assert_eq!(long_after("mana_test: end\nOops: 1\n").1, Progress::Crashed);
        assert_eq!(long_after("mana-vm: fini"), running);
        assert_eq!(long_after("shed\n").0, Progress::Finished);
    }
}
