"""The card's numbers, from Linux's mlx5_ifc.h, device.h and qp.h."""

from enum import IntEnum


class Command(IntEnum):
    QUERY_HCA_CAP = 0x100
    QUERY_ADAPTER = 0x101
    INIT_HCA = 0x102
    TEARDOWN_HCA = 0x103
    ENABLE_HCA = 0x104
    DISABLE_HCA = 0x105
    QUERY_PAGES = 0x107
    MANAGE_PAGES = 0x108
    SET_HCA_CAP = 0x109
    QUERY_ISSI = 0x10A
    SET_ISSI = 0x10B
    CREATE_MKEY = 0x200
    DESTROY_MKEY = 0x202
    CREATE_EQ = 0x301
    DESTROY_EQ = 0x302
    CREATE_CQ = 0x400
    DESTROY_CQ = 0x401
    MODIFY_CQ = 0x403
    CREATE_QP = 0x500
    DESTROY_QP = 0x501
    RST2INIT_QP = 0x502
    INIT2RTR_QP = 0x503
    RTR2RTS_QP = 0x504
    RTS2RTS_QP = 0x505
    TO_ERROR_QP = 0x507
    TO_RESET_QP = 0x50A
    QUERY_QP = 0x50B
    MAD_IFC = 0x50D
    INIT2INIT_QP = 0x50E
    CREATE_XRC_SRQ = 0x705
    DESTROY_XRC_SRQ = 0x706
    CREATE_DCT = 0x710
    DESTROY_DCT = 0x711
    DRAIN_DCT = 0x712
    QUERY_DCT = 0x713
    QUERY_VPORT_STATE = 0x750
    MODIFY_VPORT_STATE = 0x751
    QUERY_NIC_VPORT_CONTEXT = 0x754
    MODIFY_NIC_VPORT_CONTEXT = 0x755
    SET_ROCE_ADDRESS = 0x761
    QUERY_HCA_VPORT_CONTEXT = 0x762
    MODIFY_HCA_VPORT_CONTEXT = 0x763
    QUERY_HCA_VPORT_GID = 0x764
    QUERY_HCA_VPORT_PKEY = 0x765
    QUERY_VPORT_COUNTER = 0x770
    ALLOC_Q_COUNTER = 0x771
    DEALLOC_Q_COUNTER = 0x772
    QUERY_Q_COUNTER = 0x773
    ALLOC_PD = 0x800
    DEALLOC_PD = 0x801
    ALLOC_UAR = 0x802
    DEALLOC_UAR = 0x803
    ACCESS_REG = 0x805
    ATTACH_TO_MCG = 0x806
    DETACH_FROM_MCG = 0x807
    NOP = 0x80D
    ALLOC_XRCD = 0x80E
    DEALLOC_XRCD = 0x80F
    ALLOC_TRANSPORT_DOMAIN = 0x816
    DEALLOC_TRANSPORT_DOMAIN = 0x817
    CREATE_TIR = 0x900
    MODIFY_TIR = 0x901
    DESTROY_TIR = 0x902
    CREATE_SQ = 0x904
    MODIFY_SQ = 0x905
    DESTROY_SQ = 0x906
    CREATE_RQ = 0x908
    MODIFY_RQ = 0x909
    DESTROY_RQ = 0x90A
    CREATE_RMP = 0x90C
    DESTROY_RMP = 0x90E
    QUERY_RMP = 0x90F
    CREATE_TIS = 0x912
    DESTROY_TIS = 0x914
    CREATE_RQT = 0x916
    MODIFY_RQT = 0x917
    DESTROY_RQT = 0x918
    SET_FLOW_TABLE_ROOT = 0x92F
    CREATE_FLOW_TABLE = 0x930
    DESTROY_FLOW_TABLE = 0x931
    CREATE_FLOW_GROUP = 0x933
    DESTROY_FLOW_GROUP = 0x934
    SET_FLOW_TABLE_ENTRY = 0x936
    DELETE_FLOW_TABLE_ENTRY = 0x938
    MODIFY_FLOW_TABLE = 0x93C
    CREATE_UCTX = 0xA04
    DESTROY_UCTX = 0xA06
    CREATE_UMEM = 0xA08
    DESTROY_UMEM = 0xA0A


class Status(IntEnum):
    """How a command fails."""

    BAD_OPCODE = 2
    BAD_PARAMETER = 3
    BAD_OBJECT = 5
    NO_ROOM = 8


class Service(IntEnum):
    """What kind of queue pair it is."""

    RC = 0
    UC = 1
    UD = 2
    DCI = 5


class State(IntEnum):
    RESET = 0
    INIT = 1
    RTR = 2
    RTS = 3
    ERROR = 6


class Operation(IntEnum):
    """What a work request asks for. UMR changes a memory key."""

    NOP = 0
    WRITE = 8
    WRITE_IMM = 9
    SEND = 10
    SEND_IMM = 11
    READ = 16
    SWAP = 17
    ADD = 18
    UMR = 37


class Completion(IntEnum):
    SENT = 0
    RECEIVED_WRITE_IMM = 1
    RECEIVED = 2
    RECEIVED_IMM = 3
    RESIZED = 5
    SEND_FAILED = 13
    RECEIVE_FAILED = 14


class Syndrome(IntEnum):
    """How a work request fails."""

    BAD_LENGTH = 1
    BAD_REQUEST = 2
    BAD_KEY = 4
    FLUSHED = 5
    REMOTE_LENGTH = 0x12
    REMOTE_KEY = 0x13
    REMOTE_FAILURE = 0x14
    NO_PEER = 0x15
    NO_RECEIVE = 0x16


class Event(IntEnum):
    COMPLETION = 0
    COMMAND = 0x0A
    LAST_RECEIVE = 0x13
    DCT_DRAINED = 0x1C


class Failure(Exception):
    """Ends a command with a status, or a work request with a syndrome."""

    def __init__(self, code: Status | Syndrome) -> None:
        self.code = code
