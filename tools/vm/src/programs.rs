// SPDX-License-Identifier: MIT OR Apache-2.0

//! The workspace's own programs: the model for the host, and the tests for the guest.

use crate::files;
use crate::workspace::{SELFTESTS, Workspace};
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Mutex;

/// Programs by the name that they have on a guest's `PATH`.
pub type Programs = BTreeMap<String, PathBuf>;

/// Builds every program, once for each run of the harness.
pub fn build(workspace: &Workspace) -> Result<Programs> {
    static BUILT: Mutex<Option<Programs>> = Mutex::new(None);
    let mut built = BUILT.lock().unwrap_or_else(|error| error.into_inner());
    if let Some(programs) = &*built {
        return Ok(programs.clone());
    }
    let mut programs = compile(workspace)?;
    for script in files::with_suffix(&workspace.path(SELFTESTS), ".sh")? {
        programs.insert(files::name(&script), script);
    }
    Ok(built.insert(programs).clone())
}

fn compile(workspace: &Workspace) -> Result<Programs> {
    let output = Command::new("cargo")
        .args(["build", "--workspace", "--bins", "--examples"])
        .arg("--message-format=json-render-diagnostics")
        .current_dir(&workspace.checkout)
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run cargo")?;
    ensure!(output.status.success(), "cargo build failed");

    let mut programs = Programs::new();
    for message in serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>() {
        let message = message?;
        if let Some(path) = message["executable"].as_str().map(PathBuf::from) {
            let is_example = message["target"]["kind"][0] == "example";
            let name = files::name(&path);
            let needs_prefix = is_example && !name.starts_with("mana-");
            let prefix = if needs_prefix { "mana-" } else { "" };
            programs.insert(format!("{prefix}{name}"), path);
        }
    }
    programs.remove(env!("CARGO_PKG_NAME"));
    Ok(programs)
}
