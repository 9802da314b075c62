//! What a guest finds beside uverbs when its devices are only described.

use std::error::Error;
use std::fs;

use pinfork_sandbox::{Addresses, Devices, Errno, Host, Inventory, Options, Sandbox, SysfsOptions};
use pinfork_testkit::scratch;

const DEVICES: &str = r#"{
    "devices": [{"name": "mlx5_0", "node_guid": "0002:c903:0000:0001"}],
    "rdma_cm": {"name": "rdma_cm", "major": 10, "minor": 260, "abi": 4}
}"#;

fn sandbox(options: Options) -> Result<Sandbox<Host>, Box<dyn Error>> {
    let devices = Devices::fixed(Inventory::from_json(DEVICES.as_bytes())?);
    Ok(Sandbox::with_options(Host::new(), devices, options.lazy())?)
}

#[test]
fn allowed_addresses_give_no_way_to_the_hosts_rdma_cm() -> Result<(), Box<dyn Error>> {
    let addresses = Addresses::none()
        .with_local("10.1.0.7/32".parse()?, 7000..=7999)
        .with_peers("10.1.0.0/16".parse()?, 7000..=7999);
    let options = Options::default().addresses(addresses);

    let sandbox = sandbox(options)?;
    assert!(sandbox.inventory().rdma_cm().is_some());
    assert_eq!(sandbox.nodes(), []);
    Ok(())
}

#[test]
fn sysfs_has_the_hosts_device_of_that_name_and_guid_and_no_other() -> Result<(), Box<dyn Error>> {
    let root = scratch();
    for name in ["mlx5_0", "mlx5_1"] {
        let device = root.path().join("class/infiniband").join(name);
        fs::create_dir_all(device.join("ports/1/pkeys"))?;
        fs::write(device.join("ports/1/pkeys/0"), "0xffff\n")?;
        fs::write(device.join("node_guid"), "0002:c903:0000:0001\n")?;
    }
    let sysfs = SysfsOptions::default().with_root(root.path());
    let sandbox = sandbox(Options::default().sysfs(sysfs))?;

    let tree = sandbox.sysfs();
    let pkey = tree.read("class/infiniband/mlx5_0/ports/1/pkeys/0")?;

    assert_eq!(pkey, b"0xffff\n");
    assert_eq!(tree.lookup("class/infiniband/mlx5_1"), Err(Errno::ENOENT));
    Ok(())
}
