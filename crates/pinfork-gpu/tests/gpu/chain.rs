//! Each step of the chain, and each error that must not fall through.

use std::thread;

use libc::{EACCES, EAGAIN, EFAULT, EINVAL, ENOMEM, ENOTSUP, ENOTTY, EPERM};
use pinfork_gpu::{Buffer, Gpu, PinError, PinErrorKind, Property};

use crate::on;
use crate::sys::{gpu_copy, passes_in_child};

const NEWER: &str = "gdr_pin_buffer_v2";
const OLDER: &str = "gdr_pin_buffer";
const HOST: &str = "host_memory";

/// Libraries, settings, and the source that they lead to.
const STEPS: [(&str, &str, &str); 10] = [
    ("cuda gdrcopy", "GDR_DMA_BUF=1", NEWER),
    // Another of the machine's GPUs can export a dma-buf. This one cannot, in the library's word
    // and then in CUDA's, or the driver will not map it.
    (
        "cuda gdrcopy",
        "GDR_DMA_BUF=1 GDR_PIN_V2=95 GDR_PIN=95",
        HOST,
    ),
    (
        "cuda gdrcopy",
        "GDR_DMA_BUF=1 GDR_PIN_V2=801 GDR_PIN=801",
        HOST,
    ),
    ("cuda gdrcopy", "GDR_DMA_BUF=1 GDR_MAP=524", HOST),
    ("cuda gdrcopy", "GDR_FORCE_PCIE=1", NEWER),
    ("cuda old-gdrcopy", "", OLDER),
    ("cuda gdrcopy", "GDR_PIN_V2=22", OLDER),
    ("cuda gdrcopy", "GDR_PIN_V2=25", OLDER),
    ("cuda gdrcopy", "GDR_OPEN=2", HOST),
    ("cuda", "", HOST),
];

fn lenient() -> Gpu {
    Gpu::open(0).unwrap().or_host_memory()
}

#[test]
fn every_source_behaves_the_same_and_says_what_it_lacks() {
    for (libraries, settings, source) in STEPS {
        on(libraries, settings, || {
            let mut buffer = lenient().buffer(70_000).unwrap();
            let provenance = buffer.provenance();
            let (passed_over, lost) = match source {
                NEWER if settings == "GDR_FORCE_PCIE=1" => (&[][..], &[][..]),
                NEWER => (&[][..], &[Property::ForcePcie][..]),
                OLDER => (&[NEWER][..], &[Property::ForcePcie][..]),
                _ => (
                    &[NEWER, OLDER][..],
                    &[Property::DeviceMemory, Property::ForcePcie][..],
                ),
            };
            assert_eq!(
                (provenance.source(), provenance.lost()),
                (Some(source), lost)
            );
            assert!(
                provenance
                    .passed_over()
                    .iter()
                    .map(|p| p.source())
                    .eq(passed_over.to_vec())
            );
            assert_eq!(provenance.is_degraded(), source == HOST);
            assert_eq!(buffer.size(), 70_000);

            buffer.write(3, b"cpu").unwrap();
            let address = buffer.device_address().unwrap();
            gpu_copy(address + 69_997, address + 3, 3);
            let (mut found, mut expected) = (vec![1; 70_000], vec![0; 70_000]);
            buffer.read(0, &mut found).unwrap();
            expected[3..6].copy_from_slice(b"cpu");
            expected[69_997..].copy_from_slice(b"cpu");
            assert!(found == expected);
            for offset in [69_998, usize::MAX] {
                assert!(buffer.write(offset, b"cpu").is_err());
                assert!(buffer.read(offset, &mut [0; 3]).is_err());
            }
            for size in [0, 1 << 30, isize::MAX as usize, usize::MAX] {
                assert_eq!(
                    lenient().buffer(size).unwrap_err().kind(),
                    PinErrorKind::Failed
                );
            }
        });
    }
}

#[test]
fn the_manuals_example_works_without_gdrcopy() {
    fn example(launch_kernel: impl FnOnce(u64)) -> Result<Buffer, PinError> {
        let gpu = Gpu::open(0)?.or_host_memory();
        let mut buffer = gpu.buffer(4096)?;
        buffer.write(0, b"ready")?;
        launch_kernel(buffer.device_address()?);
        Ok(buffer)
    }
    on("cuda", "", || {
        let mut found = [0; 10];
        let buffer = example(|address| gpu_copy(address + 5, address, 5)).unwrap();
        buffer.read(0, &mut found).unwrap();
        assert_eq!(&found, b"readyready");
    });
}

#[test]
fn no_other_error_leads_to_the_older_call_or_to_host_memory() {
    let newer = [ENOMEM, EFAULT, EACCES, EPERM, EAGAIN, ENOTSUP];
    let newer = newer.map(|errno| (format!("GDR_PIN_V2={errno}"), errno, 1));
    let mapping = [EINVAL, ENOTTY].map(|errno| (format!("GDR_MAP={errno}"), errno, 1));
    let older = [EINVAL, ENOMEM].map(|e| (format!("GDR_PIN_V2={ENOTTY} GDR_PIN={e}"), e, 2));
    for (settings, errno, pins) in [&newer[..], &mapping, &older].concat() {
        let log = on("cuda gdrcopy", &settings, || {
            let error = lenient().buffer(1).unwrap_err();
            assert_eq!(
                (error.kind(), error.raw_os_error()),
                (PinErrorKind::Failed, Some(errno))
            );
        });
        assert!(
            log.is_none_or(|log| log.lines().count() == pins),
            "{settings}"
        );
    }
}

#[test]
fn a_dma_buf_pin_fails_with_cudas_code_or_the_librarys_errno() {
    for (code, errno, why) in [
        (2, None, "pinning: CUDA_ERROR_OUT_OF_MEMORY"),
        (999, None, "pinning: CUDA's error 999"),
        (ENOMEM, Some(ENOMEM), "pinning: Cannot allocate memory"),
    ] {
        let settings = format!("GDR_DMA_BUF=1 GDR_PIN_V2={code}");
        on("cuda gdrcopy", &settings, || {
            let error = lenient().buffer(1).unwrap_err();
            assert_eq!(
                (error.kind(), error.raw_os_error()),
                (PinErrorKind::Failed, errno)
            );
            assert!(error.to_string().contains(why), "{error}");
        });
    }
}

#[test]
fn a_required_flag_is_passed_on_or_refused() {
    let forcing = || lenient().require(Property::ForcePcie).buffer(1);
    for settings in ["GDR_FORCE_PCIE=1", "GDR_FORCE_PCIE=1 GDR_DMA_BUF=1"] {
        let log = on("cuda gdrcopy", settings, || {
            assert_eq!(forcing().unwrap().provenance().lost(), []);
        });
        assert!(log.is_none_or(|log| log == "GDR_PIN_V2 flags=1\n"));
    }
    for (libraries, settings) in [
        ("cuda gdrcopy", "GDR_DMA_BUF=1"),
        ("cuda gdrcopy", "GDR_FORCE_PCIE=0"),
        ("cuda gdrcopy", "GDR_FORCE_PCIE=1 GDR_PIN_V2=22"),
        ("cuda gdrcopy", "GDR_OPEN=2"),
        ("cuda old-gdrcopy", ""),
    ] {
        let log = on(libraries, settings, || {
            assert_eq!(forcing().unwrap_err().kind(), PinErrorKind::Refused);
        });
        assert!(log.is_none_or(|log| !log.contains("flags=0")), "{settings}");
    }
}

#[test]
fn host_memory_needs_an_opt_in_and_warns_once() {
    let log = on("cuda gdrcopy", "GDR_OPEN=2", || {
        tracing_subscriber::fmt()
            .with_writer(std::io::stderr)
            .init();
        let error = Gpu::open(0).unwrap().buffer(1).unwrap_err();
        assert_eq!(error.kind(), PinErrorKind::Unavailable);
        assert!(error.to_string().contains("gdrdrv module"), "{error}");
        let strict = lenient().require(Property::DeviceMemory);
        assert_eq!(strict.buffer(1).unwrap_err().kind(), PinErrorKind::Refused);
        let gpu = lenient();
        assert!(gpu.buffer(1).is_ok() && gpu.buffer(1).is_ok());
    });
    assert!(log.is_none_or(|log| log.matches("GDRCopy is unavailable").count() == 1));
}

#[test]
fn a_forked_child_is_told_and_releases_nothing() {
    for (libraries, settings, _) in STEPS {
        on(libraries, settings, || {
            let gpu = lenient();
            let mut held = Some((gpu.buffer(8).unwrap(), gpu));
            assert!(passes_in_child(|| {
                let (mut buffer, gpu) = held.take().unwrap();
                for error in [
                    buffer.write(0, b"child").err(),
                    buffer.read(0, &mut [0]).err(),
                    buffer.device_address().err(),
                    gpu.buffer(1).err(),
                    gpu.examine_fork(pinfork_gpu::MemoryKind::Gdrcopy).err(),
                ] {
                    assert_eq!(error.unwrap().kind(), PinErrorKind::Inherited);
                }
            }));
            let (mut buffer, mut found) = (held.unwrap().0, [0; 8]);
            buffer.write(0, b"mine").unwrap();
            let address = buffer.device_address().unwrap();
            gpu_copy(address + 4, address, 4);
            buffer.read(0, &mut found).unwrap();
            assert_eq!(&found, b"minemine");
        });
    }
}

#[test]
fn a_gpu_and_its_buffers_can_be_shared_between_threads() {
    on("cuda gdrcopy", "GDR_DMA_BUF=1", || {
        let gpu = lenient();
        let mut buffer =
            thread::scope(|scope| scope.spawn(|| gpu.buffer(5).unwrap()).join().unwrap());
        buffer.write(0, b"ready").unwrap();
        let mut found = [0; 5];
        thread::scope(|scope| {
            scope
                .spawn(|| buffer.read(0, &mut found).unwrap())
                .join()
                .unwrap()
        });
        assert_eq!(&found, b"ready");
    });
}

#[test]
fn without_a_gpu_it_says_why() {
    for (libraries, settings, ordinal, why) in [
        ("stub", "", 0, "no GPU: cuInit: this libcuda is the stub"),
        (
            "cuda",
            "CUDA_VISIBLE_DEVICES=",
            0,
            "no GPU: cuInit: the driver sees none",
        ),
        (
            "cuda",
            "",
            u32::MAX,
            "no GPU: cuDeviceGet: none has that ordinal",
        ),
    ] {
        on(libraries, settings, || {
            let error = Gpu::open(ordinal).unwrap_err();
            assert_eq!(error.kind(), PinErrorKind::Unavailable);
            assert!(error.to_string().starts_with(why), "{error}");
        });
    }
}
