//! The nodes under `/dev/infiniband`.

use alloc::string::String;

/// A character device under `/dev/infiniband`.
///
/// libibverbs lists a device only if a file with the name of its `uverbs` node exists there.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CharDevice {
    pub(crate) name: String,
    pub(crate) major: u32,
    pub(crate) minor: u32,
    pub(crate) abi: u64,
    pub(crate) driver_id: Option<u32>,
}

impl CharDevice {
    /// The node `name`, such as `uverbs0`, with its device number and the version of its ABI.
    pub fn new(name: impl Into<String>, major: u32, minor: u32, abi: u64) -> Self {
        Self {
            name: name.into(),
            major,
            minor,
            abi,
            driver_id: None,
        }
    }

    /// For a `uverbs` node, with the id by which libibverbs picks its provider.
    #[doc(alias = "rdma_driver_id")]
    #[must_use]
    pub fn with_driver_id(self, driver_id: u32) -> Self {
        Self {
            driver_id: Some(driver_id),
            ..self
        }
    }

    /// Its name under `/dev/infiniband`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its major number.
    pub fn major(&self) -> u32 {
        self.major
    }

    /// Its minor number.
    pub fn minor(&self) -> u32 {
        self.minor
    }

    /// The version of its ABI.
    pub fn abi(&self) -> u64 {
        self.abi
    }

    /// The id of its driver, if it is a `uverbs` node and that is known.
    pub fn driver_id(&self) -> Option<u32> {
        self.driver_id
    }

    /// As `huge_encode_dev`.
    pub(crate) fn encode_number(&self) -> u64 {
        let (major, minor) = (u64::from(self.major), u64::from(self.minor));
        minor & 0xff | major << 8 | (minor & !0xff) << 12
    }

    /// The major and the minor in what [`encode_number`](Self::encode_number) gives.
    pub(crate) fn decode_number(number: u64) -> (u32, u32) {
        let low = (number & 0xffff_ffff) as u32;
        (low >> 8 & 0xfff, low & 0xff | low >> 12 & 0xf_ff00)
    }
}
