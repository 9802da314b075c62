//! Taking an inventory from a real kernel, by asking it over netlink.

mod client;
mod exchange;

use pinfork_provider::{Device, Inventory, reported};

use self::client::Client;
pub use self::client::Detail;
pub(crate) use self::exchange::Connection;
pub use self::exchange::{QueryError, Transport};

/// The inventory of the kernel behind `transport`, as an unprivileged process sees it.
///
/// What an older kernel cannot tell is left out. Its `COPY_ON_FORK` is ignored.
pub fn query(transport: &mut impl Transport, detail: Detail) -> Result<Inventory, QueryError> {
    query_some(transport, detail, |_| true, |_| true)
}

/// Takes only the devices that both filters accept.
///
/// `by_name` sees each device as the kernel's list has it, with no node and no ports, and nothing
/// is asked about one that it rejects. `by_node` also sees the `uverbs` node. Ports come after
/// that, since a query of one can be a firmware command.
pub(crate) fn query_some(
    transport: &mut impl Transport,
    detail: Detail,
    by_name: impl FnMut(&Device) -> bool,
    by_node: impl FnMut(&Device) -> bool,
) -> Result<Inventory, QueryError> {
    let mut client = Client::new(transport, detail);
    let settings = client.settings()?;
    if detail < Detail::Devices {
        return Ok(settings);
    }
    let devices = client.devices(by_name, by_node)?;
    let rdma_cm = client.char_device("rdma_cm", &[])?;
    Ok(reported::inventory(settings, devices, rdma_cm))
}

#[cfg(test)]
mod tests {
    use std::io;

    use bytes::BytesMut;
    use pinfork_nldev::{AttributeId as Id, Command, Messages};
    use pinfork_provider::Socket;
    use pinfork_testkit_netlink::client::{open, sender};

    use super::*;

    /// A provider, with the command and the device of each request that names one.
    struct Watched {
        socket: Socket,
        asked: Vec<(Command, u32)>,
    }

    impl Transport for Watched {
        fn send(&mut self, datagram: &[u8]) -> io::Result<()> {
            let message = Messages::new(datagram).next().unwrap();
            if let Some(index) = message.attributes().get(Id::DEV_INDEX) {
                let command = message.header().command().unwrap();
                self.asked.push((command, index.as_u32().unwrap()));
            }
            self.socket.send(sender(), datagram, None, 0)?;
            Ok(())
        }

        fn receive(&mut self, datagram: &mut BytesMut) -> io::Result<()> {
            let mut buffer = [0; 4096];
            let len = self.socket.receive(&mut buffer, 0)?.copied();
            datagram.extend_from_slice(&buffer[..len]);
            Ok(())
        }
    }

    #[test]
    fn nothing_is_asked_about_a_device_once_it_is_rejected() {
        let functions = (0..512).map(|index| Device::new(index, format!("mlx5_{index}")));
        let all = Inventory::new(functions).unwrap();
        let mut kernel = Watched {
            socket: open(all.clone()),
            asked: Vec::new(),
        };
        let by_name = |device: &Device| ["mlx5_7", "mlx5_8"].contains(&device.name());
        let by_node = |device: &Device| device.uverbs().unwrap().name() == "uverbs7";
        let some = query_some(&mut kernel, Detail::Owners, by_name, by_node).unwrap();
        assert_eq!(some, all.filter(|device| device.index() == 7));
        kernel.asked.retain(|(_, index)| *index != 7);
        assert_eq!(kernel.asked, [(Command::GET_CHARDEV, 8)]);
    }
}
