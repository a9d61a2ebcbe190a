// SPDX-License-Identifier: MIT OR Apache-2.0

//! What can be configured on an adapter.

use std::path::PathBuf;
use std::str::FromStr;

use serde_json::{Map, Value};

use crate::args::{Args, required};

pub const FEATURE_ERROR_CQE: u64 = 1 << 4;
pub const FEATURE_DEVICE_COUNTERS: u64 = 1 << 5;
pub const FEATURE_MULTI_PORT: u64 = 1 << 6;
pub const FEATURE_MSN_IN_WQE: u64 = 1 << 7;

macro_rules! settings {
    (
        numbers { $($number:ident = $default:expr, $range:expr;)* }
        switches { $($switch:ident = $initial:expr;)* }
    ) => {
        #[derive(Clone, Debug)]
        pub struct Settings {
            pub lowest_ids: bool,
            $(pub $number: u64,)*
            $(pub $switch: bool,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { lowest_ids: false, $($number: $default,)* $($switch: $initial,)* }
            }
        }

        impl Settings {
            /// These settings, changed as `args` says.
            pub fn with(&self, mut args: Args) -> Result<Self, String> {
                let ids = args.choice("ids", &[("rotate", false), ("lowest", true)])?;
                let new = Self {
                    lowest_ids: ids.unwrap_or(self.lowest_ids),
                    $($number: args.within(stringify!($number), $range)?.unwrap_or(self.$number),)*
                    $($switch: args.switch(stringify!($switch))?.unwrap_or(self.$switch),)*
                };
                args.finish().map(|()| new)
            }

            pub fn to_json(&self) -> Value {
                let mut all = Map::new();
                let ids = if self.lowest_ids { "lowest" } else { "rotate" };
                all.insert("ids".into(), ids.into());
                $(all.insert(stringify!($number).into(), self.$number.into());)*
                $(all.insert(stringify!($switch).into(), self.$switch.into());)*
                all.into()
            }
        }
    };
}

settings! {
    numbers {
        features = FEATURE_ERROR_CQE | FEATURE_DEVICE_COUNTERS, 0..=u64::MAX;
        timeout_ms = 30_000, 0..=0xff_ffff;
        max_qp = 8192, 0..=16_384;
        max_cq = 16_384, 0..=32_768;
        max_mr = 65_536, 0..=1 << 19;
        max_mw = 4096, 0..=1 << 16;
        max_pd = 16_384, 0..=32_768;
        max_doorbells = 2048, 0..=4000;
        max_dm_bytes = 4 << 20, 0..=1 << 30;
        max_qp_wr = 16_384, 1..=1 << 20;
        max_send_sge = 30, 1..=30;
        max_recv_sge = 15, 1..=15;
        rss_entries = 64, 0..=256;
        link_mbps = 100_000, 0..=u32::MAX.into();
        ack_floor_ms = 100, 1..=60_000;
    }
    switches {
        rdma = true;
        large_pages = true;
        strict_arming = false;
        strict_laps = false;
    }
}

/// One `--adapter` argument: `socket=PATH` and settings, separated by commas.
#[derive(Clone, Debug)]
pub struct AdapterSpec {
    pub(crate) socket: PathBuf,
    pub(crate) ports: u8,
    pub(crate) settings: Settings,
}

impl FromStr for AdapterSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut args = Args::parse(text.split(','))?;
        let socket = args.text("socket").filter(|path| !path.is_empty());
        let ports = args.within("ports", 1..=8)?.unwrap_or(1);
        let mut defaults = Settings::default();
        if ports > 1 {
            defaults.features |= FEATURE_MULTI_PORT;
        }
        Ok(Self {
            socket: required("socket", socket)?.into(),
            ports,
            settings: defaults.with(args)?,
        })
    }
}
