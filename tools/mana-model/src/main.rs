// SPDX-License-Identifier: MIT OR Apache-2.0

//! The command line of `mana-model`.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use mana_model::{AdapterSpec, Model, Server};

const MAX_ADAPTERS: usize = 256;

const NOTES: &str = "\
Prints \"ready\" when listening, and exits when QEMU has gone: with status 1 if the driver did
something wrong and no test took the finding, 2 for a bad command line or an I/O error.
Settings, faults and control requests are in Documentation/infiniband/mana_rs/model.rst.";

/// Plays Microsoft Azure Network Adapters on one virtual wire, for QEMU's vfio-user-pci device.
#[derive(Parser)]
#[command(version, after_help = NOTES)]
struct Options {
    /// Add an adapter: socket=PATH and any settings, such as ports=2, separated by commas
    #[arg(long, value_name = "SPEC", required = true)]
    adapter: Vec<AdapterSpec>,
    /// Listen for control requests on this socket
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,
    /// Write every command to this file, as JSON lines
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Write every frame to this file
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
    /// Arm a fault from the start, such as 'command=create_cq nth=2 action=fail'
    #[arg(long, value_name = "SPEC")]
    fault: Vec<String>,
}

fn create(path: &Path) -> Result<File, String> {
    File::create(path).map_err(|error| format!("cannot create {}: {error}", path.display()))
}

/// Returns the findings that are left.
fn run(options: &Options) -> Result<Vec<String>, Box<dyn std::error::Error>> {
    if options.adapter.len() > MAX_ADAPTERS {
        return Err(format!("a wire has at most {MAX_ADAPTERS} adapters").into());
    }
    let mut model = Model::new(&options.adapter);
    for spec in &options.fault {
        let armed = model.request("fault", spec.split_whitespace());
        armed.map_err(|error| format!("--fault '{spec}': {error}"))?;
    }
    let server = Server::bind(&options.adapter, options.control.as_deref())?;
    if let Some(path) = &options.trace {
        model.trace_to(create(path)?);
    }
    if let Some(path) = &options.pcap {
        model.capture_to(create(path)?)?;
    }
    println!("ready");
    Ok(server.run(model)?)
}

fn main() -> ExitCode {
    // A thread that died would leave the guest hanging instead of failing.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));

    match run(&Options::parse()) {
        Ok(findings) => {
            findings
                .iter()
                .for_each(|line| eprintln!("mana-model: {line}"));
            ExitCode::from(u8::from(!findings.is_empty()))
        }
        Err(error) => {
            eprintln!("mana-model: {error}");
            ExitCode::from(2)
        }
    }
}
