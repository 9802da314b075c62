//! librdmacm through the proxy.

use crate::{boot, output, require_vm};

#[test]
fn librdmacm_sees_what_it_sees_natively_and_leaves_no_id_behind() {
    require_vm!();
    for tour in ["tour", "tour-six"] {
        let native = output(&format!("{tour}-native"));
        assert!(native.contains("saying \"welcome\""), "{native}");
        assert_eq!(output(tour), native);
    }
    assert_eq!(output("left-behind"), "");
}

#[test]
fn ucmatose_rping_and_perftest_connect_two_sentries() {
    require_vm!();
    assert_eq!(output("ucmatose").matches("return status 0").count(), 2);
    assert_eq!(output("rping").matches("ping data: rdma-ping").count(), 5);
    assert_eq!(output("perftest").matches(" 65536 ").count(), 2);
}

#[test]
fn without_share_host_every_address_is_denied() {
    require_vm!();
    let denied = |ip| format!("{ip}\nbind: Permission denied\nresolve: Permission denied\n");
    let expected = ["203.0.113.1", "0.0.0.0", "::1"].map(denied);
    assert_eq!(output("denied"), expected.concat());
}

#[test]
fn the_addresses_of_a_hidden_device_act_as_they_do_once_it_is_deleted() {
    require_vm!();
    let deleted = output("reach-deleted");
    assert!(deleted.contains("bind: No such device"), "{deleted}");
    assert!(deleted.contains("on rxe1 at 203.0.113.1"), "{deleted}");
    assert_eq!(output("reach-hidden"), deleted);
}

#[test]
fn the_loopback_address_gives_no_hidden_device() {
    require_vm!();
    let expected = "127.0.0.1\nbind: ok\nresolve: ok\nRDMA_CM_EVENT_ADDR_ERROR, status -19\n";
    assert_eq!(output("reach-loopback"), expected);
}

#[test]
fn no_arp_is_sent_through_a_hidden_device() {
    require_vm!();
    assert!(output("arp-visible").starts_with("198.51.100.9 dev dummy0"));
    assert_eq!(output("arp-hidden"), "");
}

#[test]
fn a_wildcard_listener_is_not_woken_by_a_request_on_a_hidden_device() {
    require_vm!();
    assert!(output("call-hidden").ends_with("on rxe0 at 198.51.100.1, saying \"\"\n"));
    assert!(output("call-visible").ends_with("on rxe1 at 203.0.113.1, saying \"heard\"\n"));
    assert_eq!(
        output("serve"),
        "RDMA_CM_EVENT_CONNECT_REQUEST, status 0, on rxe1 at 203.0.113.1, saying \"hello\"\n\
         another event: Resource temporarily unavailable\n"
    );
}

#[test]
#[ignore = "needs Debian sid"]
fn the_newest_kernel_connects_and_hides_as_the_tested_one_does() {
    require_vm!();
    let results = boot(&["-k", "sid"], &["tour", "hidden"]);
    let output = |name: &str| results[name].clone().success();
    assert_eq!(output("tour"), output("tour-native"));
    assert_eq!(output("tour-six"), output("tour-six-native"));
    assert_eq!(output("reach-hidden"), output("reach-deleted"));
    assert_eq!(output("serve").matches("CONNECT_REQUEST").count(), 1);
    assert_eq!(output("arp-hidden"), "");
}
