// SPDX-License-Identifier: MIT OR Apache-2.0

//! The program, with a vfio-user client in place of QEMU.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

fn model(directory: &tempfile::TempDir, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_mana-model"));
    command.current_dir(directory).args(arguments);
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[test]
fn it_serves_until_the_client_leaves_and_fails_on_untaken_findings() {
    for (verb, status) in [("stats", 1), ("findings", 0)] {
        let directory = tempfile::tempdir().unwrap();
        let arguments = ["--adapter", "socket=a", "--control", "c"];
        let mut child = model(&directory, &arguments).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap()).lines();
        assert_eq!(output.next().unwrap().unwrap(), "ready");

        let mut client = vfio_user::Client::new(&directory.path().join("a")).unwrap();
        let mut identity = [0; 4];
        client.region_read(7, 0, &mut identity).unwrap();
        assert_eq!(identity, [0x14, 0x14, 0xba, 0]);
        client.region_write(0, 0x1_0000, &[0; 8]).unwrap();

        let mut control = UnixStream::connect(directory.path().join("c")).unwrap();
        write!(control, "\nlong {}\nlast {verb}\r\n", "x".repeat(9000)).unwrap();
        let mut replies = BufReader::new(control).lines().map(Result::unwrap);
        assert!(replies.next().unwrap().contains("too long"));
        assert!(replies.next().unwrap().ends_with(r#""tag":"last"}"#));

        drop(client);
        let result = child.wait_with_output().unwrap();
        assert_eq!(result.status.code(), Some(status));
        assert_eq!(
            String::from_utf8_lossy(&result.stderr).contains("bad_doorbell"),
            status == 1
        );
        assert_eq!(directory.path().read_dir().unwrap().count(), 0);
    }
}

#[test]
fn a_bad_command_line_names_its_cause_and_harms_no_file() {
    let directory = tempfile::tempdir().unwrap();
    let kept = directory.path().join("kept");
    std::fs::write(&kept, "data").unwrap();
    for (arguments, cause) in [
        (&["--adapter", "ports=2"][..], "socket= is required"),
        (&["--adapter", "socket=a,ports=9"], "between 1 and 8"),
        (
            &[
                "--adapter",
                "socket=a",
                "--fault",
                "command=any",
                "--trace",
                "kept",
            ],
            "action=",
        ),
        (
            &["--adapter", "socket=a", "--adapter", "socket=kept"],
            "cannot listen on kept",
        ),
    ] {
        let result = model(&directory, arguments).output().unwrap();
        let message = String::from_utf8_lossy(&result.stderr);
        assert!(message.contains(cause), "{message}");
        assert_eq!(result.status.code(), Some(2));
    }
    assert_eq!(std::fs::read(kept).unwrap(), b"data");
    assert_eq!(directory.path().read_dir().unwrap().count(), 1);
}
