// SPDX-License-Identifier: MIT OR Apache-2.0

//! The command line, which is that of `ibv_rc_pingpong`.

use clap::Parser;
use mana_verbs::Mtu;

/// Bounces messages between two MANA RC queue pairs. The other end may be ibv_rc_pingpong.
#[derive(Parser)]
#[command(name = "mana-pingpong", version, args_override_self = true)]
pub struct Options {
    /// Connect to the server on this host, instead of being the server
    pub host: Option<String>,
    /// TCP port for the address exchange
    #[arg(short, long, default_value = "18515", value_parser = number::<u16>)]
    pub port: u16,
    /// RDMA device [default: the first that does RDMA]
    #[arg(short = 'd', long)]
    pub ib_dev: Option<String>,
    /// Port of the device
    #[arg(short, long, default_value = "1", value_parser = number::<u8>)]
    pub ib_port: u8,
    /// Bytes in a message
    #[arg(short, long, default_value = "4096", value_parser = number::<u32>)]
    pub size: u32,
    /// Path MTU
    #[arg(short, long, default_value = "1024", value_parser = mtu)]
    pub mtu: Mtu,
    /// Receives to keep posted, as far as they fit in 4 MiB
    #[arg(short, long, default_value = "500", value_parser = positive)]
    pub rx_depth: u32,
    /// Number of exchanges
    #[arg(short = 'n', long, default_value = "1000", value_parser = positive)]
    pub iters: u32,
    /// Service level
    #[arg(short = 'l', long, default_value = "0", value_parser = number::<u8>)]
    pub sl: u8,
    /// Sleep until completions come, instead of polling
    #[arg(short, long)]
    pub events: bool,
    /// Index of the local GID [default: that of the TCP connection's address]
    #[arg(short, long, value_parser = number::<u8>)]
    pub gid_idx: Option<u8>,
    /// Check the data: a client every byte that comes back, a server one byte in each page
    #[arg(short, long)]
    pub chk: bool,
    /// Use fixed-size send WQEs
    #[arg(long)]
    pub fixed_wqe: bool,
    /// The options of ibv_rc_pingpong for features that MANA lacks.
    #[arg(
        hide = true,
        short = 'o',
        short_aliases = ['O', 'P', 't', 'j', 'N', 'U'],
        long = "odp",
        aliases = ["iodp", "prefetch", "ts", "dm", "new_send", "allow-cc-unprotected"],
    )]
    pub unsupported: bool,
}

/// Parses a decimal number, or a hexadecimal one after `0x`.
fn number<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    let value = match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16),
        None => text.parse(),
    };
    let value = value.map_err(|error| error.to_string())?;
    value.try_into().map_err(|_| "it is too large".to_owned())
}

fn positive(text: &str) -> Result<u32, String> {
    match number(text)? {
        0 => Err("it must be at least 1".to_owned()),
        value => Ok(value),
    }
}

fn mtu(text: &str) -> Result<Mtu, String> {
    let bytes: u32 = number(text)?;
    let mtu = Mtu::ALL.into_iter().find(|mtu| mtu.bytes() == bytes);
    mtu.ok_or_else(|| "it must be 256, 512, 1024, 2048 or 4096".to_owned())
}
