// SPDX-License-Identifier: MIT OR Apache-2.0

//! Finds MANA's uverbs files.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::{Result, errno_of};

const MICROSOFT: &str = "0x1414";
const MANA_FUNCTIONS: [&str; 3] = ["0x00b9", "0x00ba", "0x00c1"];

/// A verbs device of a MANA adapter.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node {
    /// The device's name: `mana_N` for RDMA and `manae_N` for raw Ethernet, unless renamed.
    pub name: String,
    /// Its character device.
    pub path: PathBuf,
}

/// Lists the verbs devices of all MANA adapters, by name.
pub fn nodes() -> Result<Vec<Node>> {
    let entries = match fs::read_dir("/sys/class/infiniband_verbs") {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(errno_of)?,
    };
    // An entry that cannot be read is no device, or one that is going away.
    let mut nodes: Vec<_> = entries
        .filter_map(|entry| node(&entry.ok()?.path()))
        .collect();
    nodes.sort();
    Ok(nodes)
}

fn node(directory: &Path) -> Option<Node> {
    let read = |file| {
        Some(
            fs::read_to_string(directory.join(file))
                .ok()?
                .trim_end()
                .to_owned(),
        )
    };
    if read("device/vendor")? != MICROSOFT || !MANA_FUNCTIONS.contains(&&*read("device/device")?) {
        return None;
    }
    Some(Node {
        name: read("ibdev")?,
        path: Path::new("/dev/infiniband").join(directory.file_name()?),
    })
}
