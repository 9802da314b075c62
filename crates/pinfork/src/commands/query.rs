//! `pinfork query`.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use pinfork_devices::{Detail, Devices, Netlink, QueryError, query};
use pinfork_provider::{Device, Inventory, Port, PortState, Protocol};

use crate::text::{Escaped, escape_in_json};

const COLUMNS: [&str; 9] = [
    "DEVICE",
    "PORT",
    "STATE",
    "PHYSICAL",
    "PROTOCOL",
    "NETDEV",
    "LID",
    "UVERBS",
    "NODE GUID",
];

/// Show what NETLINK_RDMA answers here: copy-on-fork, and the devices
///
/// This is a plain client. It hears the kernel, or pinfork when it runs under `pinfork run`.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  pinfork query
  pinfork run -- pinfork query
  pinfork query --json > node.json")]
pub(crate) struct Args {
    /// Print an inventory file for --devices. It never holds copy-on-fork
    #[arg(long)]
    json: bool,
}

impl Args {
    pub(crate) fn execute(self) -> Result<ExitCode> {
        let mut socket = Netlink::open().context(
            "nothing answers NETLINK_RDMA here (load the ib_core module, \
             or try `pinfork run -- pinfork query`)",
        )?;
        let text = if self.json {
            escape_in_json(&inventory(&mut socket, Detail::Resources)?.to_json())
        } else {
            let copy_on_fork = socket
                .copy_on_fork()
                .context("cannot talk to NETLINK_RDMA")?;
            report(copy_on_fork, &inventory(&mut socket, Detail::Devices)?)
        };
        io::stdout().write_all(text.as_bytes())?;
        Ok(ExitCode::SUCCESS)
    }
}

/// As libibverbs finds the devices: over netlink, or in sysfs if that refuses to list them.
fn inventory(socket: &mut Netlink, detail: Detail) -> Result<Inventory> {
    match query(socket, detail) {
        Err(QueryError::Refused(_)) => Ok(Devices::host()?.read()?),
        listed => Ok(listed?),
    }
}

fn report(copy_on_fork: Option<bool>, inventory: &Inventory) -> String {
    let copy_on_fork = match copy_on_fork {
        Some(true) => "on (COPY_ON_FORK=1)",
        Some(false) => "off (COPY_ON_FORK=0); `pinfork doctor` says why",
        None => "off (no COPY_ON_FORK in the answer); `pinfork doctor` says what to do",
    };
    let netns = if inventory.has_shared_netns() {
        "shared"
    } else {
        "exclusive"
    };
    let mut text = format!("copy-on-fork {copy_on_fork}\nnetns {netns}\n");
    if inventory.devices().is_empty() {
        return text + "no RDMA devices\n";
    }
    if !inventory.is_listed() {
        text += "netlink lists no devices, so these are from sysfs\n";
    }
    let mut rows = vec![COLUMNS.map(String::from)];
    for device in inventory.devices() {
        rows.extend(device.ports().iter().map(|port| row(device, port)));
    }
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; COLUMNS.len()] = std::array::from_fn(|column| width(column).unwrap_or(0));
    for row in &rows {
        let cells = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| format!("{cell:width$}  "));
        text = text + "\n" + cells.collect::<String>().trim_end();
    }
    text + "\n"
}

fn row(device: &Device, port: &Port) -> [String; COLUMNS.len()] {
    let name = |name: Option<&str>| Escaped(name.unwrap_or("-")).to_string();
    let guid = [48, 32, 16, 0].map(|shift| format!("{:04x}", device.node_guid() >> shift & 0xffff));
    [
        name(Some(device.name())),
        port.number().to_string(),
        port.state().to_string(),
        port.phys_state().to_string(),
        name(protocol(device, port).map(Protocol::name)),
        name(port.netdev_name()),
        name(port.lid().map(|lid| lid.to_string()).as_deref()),
        name(device.uverbs().map(|node| node.name())),
        guid.join(":"),
    ]
}

/// Linux reports only the first port's protocol. One of the other kind shows by its LID.
fn protocol(device: &Device, port: &Port) -> Option<Protocol> {
    let was_queried = port.state() != PortState::NOP;
    match (device.protocol()?, port.lid()) {
        (Protocol::InfiniBand, None) if was_queried => Some(Protocol::Roce),
        (Protocol::Roce, Some(_)) => Some(Protocol::InfiniBand),
        (protocol, _) => Some(protocol),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_table_has_a_row_for_each_port_and_no_control_characters() {
        let json =
            br#"{"devices": [{"name": "a\u001b[2J", "ports": [{"lid": 7}, {"state": "down"}, {"netdev_name": "eth1"}]}]}"#;
        let expected = "\
copy-on-fork on (COPY_ON_FORK=1)
netns shared

DEVICE      PORT  STATE   PHYSICAL  PROTOCOL  NETDEV  LID  UVERBS   NODE GUID
a\\u{1b}[2J  1     ACTIVE  LINK_UP   ib        -       7    uverbs0  0200:00ff:0000:0001
a\\u{1b}[2J  2     DOWN    POLLING   ib        -       0    uverbs0  0200:00ff:0000:0001
a\\u{1b}[2J  3     ACTIVE  LINK_UP   roce      eth1    -    uverbs0  0200:00ff:0000:0001
";
        assert_eq!(
            report(Some(true), &Inventory::from_json(json).unwrap()),
            expected
        );
    }
}
