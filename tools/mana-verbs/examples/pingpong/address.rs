// SPDX-License-Identifier: MIT OR Apache-2.0

//! The address exchange of `ibv_rc_pingpong`, over TCP.
//!
//! The client sends its address, the server connects its QP and answers with its own, and the
//! client says `done`. An address is `LID:QPN:PSN:GID` in fixed-width hexadecimal, and a NUL.

use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};

use anyhow::{Context, Result};
use mana_verbs::Endpoint;

const ADDRESS_LEN: usize = 52;
const DONE: &[u8; 5] = b"done\0";

/// The TCP connection to the other program.
pub struct Channel(TcpStream);

impl Channel {
    pub fn connect(host: &str, port: u16) -> Result<Self> {
        let stream = TcpStream::connect((host, port));
        stream
            .map(Self)
            .with_context(|| format!("cannot connect to {host} port {port}"))
    }

    pub fn accept(port: u16) -> Result<Self> {
        let anywhere = [
            IpAddr::from(Ipv6Addr::UNSPECIFIED),
            Ipv4Addr::UNSPECIFIED.into(),
        ];
        let listener = TcpListener::bind(&anywhere.map(|ip| SocketAddr::new(ip, port))[..]);
        let accepted = listener.and_then(|listener| listener.accept());
        Ok(Self(
            accepted
                .with_context(|| format!("cannot listen on port {port}"))?
                .0,
        ))
    }

    /// Our end's IP address, as a GID.
    pub fn local_gid(&self) -> Result<Ipv6Addr> {
        Ok(match self.0.local_addr()?.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        })
    }

    pub fn send_address(&mut self, endpoint: &Endpoint) -> Result<()> {
        self.0
            .write_all(encode(endpoint).as_bytes())
            .context("cannot send our address")
    }

    pub fn receive_address(&mut self) -> Result<Endpoint> {
        let mut message = [0; ADDRESS_LEN];
        self.0
            .read_exact(&mut message)
            .context("the peer sent no address")?;
        decode(&message).context("the peer is not ibv_rc_pingpong or mana-pingpong")
    }

    pub fn send_done(&mut self) -> Result<()> {
        self.0
            .write_all(DONE)
            .context("cannot acknowledge the peer's address")
    }

    pub fn receive_done(&mut self) -> Result<()> {
        self.0
            .read_exact(&mut DONE.clone())
            .context("the peer did not take our address")
    }
}

fn encode(endpoint: &Endpoint) -> String {
    let Endpoint {
        gid,
        qp_number,
        psn,
    } = endpoint;
    format!("0000:{qp_number:06x}:{psn:06x}:{:032x}\0", gid.to_bits())
}

fn decode(message: &[u8]) -> Option<Endpoint> {
    let mut fields = str::from_utf8(message)
        .ok()?
        .strip_suffix('\0')?
        .split(':')
        .skip(1);
    Some(Endpoint {
        qp_number: u32::from_str_radix(fields.next()?, 16).ok()?,
        psn: u32::from_str_radix(fields.next()?, 16).ok()?,
        gid: u128::from_str_radix(fields.next()?, 16).ok()?.into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_has_the_stock_format() {
        let text = "0000:000104:00abcd:00000000000000000000ffffc0000201\0";
        let gid = "::ffff:192.0.2.1".parse().unwrap();
        let endpoint = Endpoint {
            gid,
            qp_number: 0x104,
            psn: 0xabcd,
        };
        assert_eq!(text.len(), ADDRESS_LEN);
        assert_eq!(encode(&endpoint), text);
        assert_eq!(decode(text.as_bytes()), Some(endpoint));
    }

    #[test]
    fn other_text_is_no_address() {
        assert_eq!(
            decode(b"GET / HTTP/1.1\r\nHost: 192.0.2.1:18515\r\n\0"),
            None
        );
        assert_eq!(decode(b"0000:000104:00abcd\0"), None);
    }
}
