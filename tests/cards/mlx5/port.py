"""What the card says of itself and of its one port, which is up."""

import struct

from .codes import Command, Failure, Status
from .events import LID
from .fields import Struct, number

# QUERY_HCA_CAP's groups of capabilities, and the structure of each. The others are zeros.
GENERAL, ETHERNET, ATOMIC, ROCE, FLOW_TABLES = 0, 1, 3, 4, 7
LAYOUTS = {
    GENERAL: "cmd_hca_cap",
    ETHERNET: "per_protocol_networking_offload_caps",
    ATOMIC: "atomic_caps",
    ROCE: "roce_cap",
    FLOW_TABLES: "flow_table_nic_cap",
}

COMMON = dict(
    num_ports=1, rc=1, uc=1, ud=1, dct=1, cqe_version=1, cq_resize=1, ece_support=1, local_ca_ack_delay=16,
    log_max_qp=14, log_max_cq=14, log_max_srq=14, log_max_pd=14, log_max_mkey=20, log_max_eq=4, log_pg_sz=12,
    log_max_qp_sz=15, log_max_cq_sz=22, log_max_srq_sz=15, log_max_eq_sz=22, log_max_msg=30,
    max_wqe_sz_sq=1024, max_wqe_sz_sq_dc=1024, max_wqe_sz_rq=512,
    log_max_ra_req_qp=4, log_max_ra_res_qp=4, log_max_ra_req_dc=4, log_max_ra_res_dc=4,
    log_max_klm_list_size=16, umr_extended_translation_offset=1, log_max_mcg=8, max_qp_mcg=8,
    imaicl=1,  # Memory windows.
    bf=1, log_bf_reg_size=9, log_max_sq=7,  # The driver offers BlueFlame only after a trial on an SQ.
    atomic=1,  # UCX asks for that right on each RC queue pair, and the driver refuses it without this.
    xrc=1,  # Linux 6.1 and 7.2 do not start without it. Its objects can be made, but carry nothing.
    device_frequency_khz=1_000_000,  # Without a clock there is no clock page to map.
    log_max_uctx=8,  # DEVX contexts and memory, so that the proxy has something to refuse.
)  # fmt: skip
ATOMICS = dict(atomic_operations=3, atomic_size_qp=8, atomic_size_dc=8, atomic_req_8B_endianness_mode=1)

# Registers: the MTU, the speed, the virtual lanes and the node's description.
PMTU, PTYS, PVLC, NODE_DESCRIPTION = 0x5003, 0x5004, 0x500F, 0x6001
ACTIVE, LINK_UP = 4, 5
LINK_LOCAL_PREFIX, DEFAULT_PKEY = 0xFE80 << 48, 0xFFFF
ANSWER = 16  # Where an answer's body starts.


class InfiniBand:
    """A virtual function's port, which has no subnet manager to talk to and so needs no MADs."""

    CLASS_CODE = 0x020700
    CAPABILITIES = {GENERAL: COMMON | dict(ib_virt=1), ATOMIC: ATOMICS}

    def __init__(self, serial: int) -> None:
        self.guid = 0x0200_0000_0000_0001 + serial

    def describe(self, opcode: int, request: bytes, reply: memoryview) -> None:
        body = reply[ANSWER:]
        if opcode == Command.QUERY_HCA_CAP:
            group = number(request, 6, 2) >> 1
            if group in self.CAPABILITIES:
                Struct(LAYOUTS[group], body).set(**self.CAPABILITIES[group])
        elif opcode == Command.QUERY_ADAPTER:
            Struct("query_adapter_out", reply).ieee_vendor_id = 0x2C9
        elif opcode == Command.QUERY_ISSI:
            Struct("query_issi_out", reply).supported_issi_dw0 = 2
        elif opcode == Command.ACCESS_REG:
            self.read_register(Struct("access_register_in", request).register_id, body)
        else:
            self.describe_port(opcode, request, reply)

    def describe_port(self, opcode: int, request: bytes, reply: memoryview) -> None:
        body = reply[ANSWER:]
        if opcode == Command.QUERY_HCA_VPORT_CONTEXT:
            port = Struct("hca_vport_context", body)
            port.set(vport_state=ACTIVE, port_physical_state=LINK_UP, lid=LID, sm_lid=LID)
            port.set(system_image_guid=self.guid, port_guid=self.guid, node_guid=self.guid)
            port.cap_mask1_field_select = 0xFFFFFFFF
        elif opcode == Command.QUERY_HCA_VPORT_GID:
            is_first = Struct("query_hca_vport_gid_in", request).gid_index == 0
            struct.pack_into(">QQ", body, 0, LINK_LOCAL_PREFIX, self.guid if is_first else 0)
        elif opcode == Command.QUERY_HCA_VPORT_PKEY:
            is_first = Struct("query_hca_vport_pkey_in", request).pkey_index == 0
            struct.pack_into(">I", body, 0, DEFAULT_PKEY if is_first else 0)
        else:
            raise Failure(Status.BAD_OPCODE)

    def read_register(self, register: int, body: memoryview) -> None:
        if register == PMTU:
            Struct("pmtu_reg", body).set(max_mtu=4096, oper_mtu=4096)
        elif register == PTYS:
            Struct("ptys_reg", body).set(ib_link_width_oper=4, ib_proto_oper=32)
        elif register == PVLC:
            Struct("pvlc_reg", body).vl_hw_cap = 1
        elif register == NODE_DESCRIPTION:
            body[:10] = b"mlx5 model"
        else:
            raise Failure(Status.BAD_PARAMETER)


class Roce(InfiniBand):
    """Its GIDs are the addresses of an Ethernet interface, so it offers the least on which the driver makes one."""

    CLASS_CODE = 0x020000
    CAPABILITIES = {
        GENERAL: COMMON | dict(
            port_type=1, roce=1, eth_net_offloads=1, nic_flow_table=1, cq_moderation=1,
            log_max_transport_domain=14, log_max_rqt_size=8, log_max_rq=7, log_max_wq_sz=15,
            log_max_current_uc_list=4, log_max_current_mc_list=4, log_max_vlan_list=4,
        ),
        ETHERNET: dict(csum_cap=1, vlan_cap=1, max_lso_cap=16, rss_ind_tbl_cap=8, self_lb_en_modifiable=1),
        ATOMIC: ATOMICS,
        ROCE: dict(l3_type=6, roce_version=4, roce_address_table_size=8, r_roce_min_src_udp_port=0xC000),
        FLOW_TABLES: dict(
            ft_support=1, modify_root=1, identified_miss_table_mode=1, flow_table_modify=1,
            max_ft_level=255, log_max_ft_size=16,
        ),
    }  # fmt: skip

    def describe_port(self, opcode: int, request: bytes, reply: memoryview) -> None:
        if opcode == Command.QUERY_NIC_VPORT_CONTEXT:
            port = Struct("nic_vport_context", reply[ANSWER:])
            port.set(system_image_guid=self.guid, node_guid=self.guid, mtu=1522)
            port.set(mac_addr_47_32=0x0200, mac_addr_31_0=0x0100_0000 | self.guid & 0xFF)
        elif opcode == Command.QUERY_VPORT_STATE:
            Struct("query_vport_state_out", reply).state = 1
        else:
            super().describe_port(opcode, request, reply)

    def read_register(self, register: int, body: memoryview) -> None:
        """The interface reads many for its statistics, and zeros do for them."""
        if register in (PMTU, NODE_DESCRIPTION):
            super().read_register(register, body)
