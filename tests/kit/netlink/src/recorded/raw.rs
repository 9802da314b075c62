//! Makes each step as a raw system call, with its arguments in a guest's memory.

use libc::c_long;
use pinfork_provider::Errno;
use serde_json::{Value, json};

use super::process::Embedding;
use super::step::{
    ADDRESS_ROOM, Outcome, control_messages, datagram, hex, int, masked_hex, pack, size, unhex,
    unpack, word,
};
use crate::arena::Arena;

/// Something that takes a guest's registers.
pub trait SystemCalls {
    type Socket;

    /// It also says whether to close the socket on exec.
    fn open(&self, number: u64, arguments: [u64; 6]) -> Result<(Self::Socket, bool), Errno>;

    fn poll(socket: &Self::Socket) -> i16;

    /// A call that waits does so until its timeout.
    fn call(
        socket: &mut Self::Socket,
        pid: u32,
        number: u64,
        arguments: [u64; 6],
        memory: &Arena,
    ) -> Result<u64, Errno>;
}

impl<S: SystemCalls> Embedding for S {
    type Socket = S::Socket;

    fn open(&self, op: &str, socket_type: i32) -> Result<(S::Socket, bool), Errno> {
        let number = match op {
            "socket" => libc::SYS_socket,
            _ => libc::SYS_socketpair,
        };
        let arguments = [libc::AF_NETLINK, socket_type, libc::NETLINK_RDMA, 0, 0, 0];
        SystemCalls::open(self, number.cast_unsigned(), arguments.map(register))
    }

    fn poll(socket: &S::Socket) -> i16 {
        <S as SystemCalls>::poll(socket)
    }

    fn call(socket: &mut S::Socket, pid: u32, op: &str, step: &Value) -> Outcome {
        let data_len =
            size(&step["size"], 32768) + step.get("data").map_or(0, |_| datagram(step).len());
        let memory = &Arena::new(data_len as u64 + 4096);
        let call = |number: c_long, given: &[u64]| {
            let mut arguments = [3, 0, 0, 0, 0, 0];
            arguments[1..=given.len()].copy_from_slice(given);
            <S as SystemCalls>::call(socket, pid, number.cast_unsigned(), arguments, memory)
        };
        let call = Box::new(call);
        Guest {
            call,
            memory,
            pid,
            step,
        }
        .run(op)
    }
}

fn register(value: i32) -> u64 {
    i64::from(value).cast_unsigned()
}

type MakeCall<'a> = Box<dyn FnMut(c_long, &[u64]) -> Result<u64, Errno> + 'a>;

struct Guest<'a> {
    call: MakeCall<'a>,
    memory: &'a Arena,
    pid: u32,
    step: &'a Value,
}

impl Guest<'_> {
    fn run(mut self, op: &str) -> Outcome {
        let option = [self.int("level"), self.int("option")];
        let given = || {
            [0, 1]
                .map(|index| register(int(&self.step["args"][index], 0)))
                .to_vec()
        };
        let (number, arguments) = match op {
            "bind" => (libc::SYS_bind, self.address("address").to_vec()),
            "connect" => (libc::SYS_connect, self.address("address").to_vec()),
            "setsockopt" => {
                let value = self.put(&unhex(&self.step["value"]));
                (libc::SYS_setsockopt, [option, value].concat())
            }
            "getsockopt" => {
                let room = self.size("size", 4);
                let (value, len) = (self.memory.reserve(room), self.memory.put_words(&[room]));
                let ret = (self.call)(libc::SYS_getsockopt, &[option, [value, len]].concat())?;
                let value = hex(&self.memory.get(value, room));
                return Ok(json!({"ret": ret, "len": self.word(len), "value": value}));
            }
            "getsockname" | "getpeername" => {
                let number = if op == "getsockname" {
                    libc::SYS_getsockname
                } else {
                    libc::SYS_getpeername
                };
                let name = self.name_buffer("size");
                let ret = (self.call)(number, &name)?;
                return Ok(json!({"ret": ret, "address": self.name(name)}));
            }
            "send" => self.send(),
            "recv" => return self.receive(),
            "ioctl" => {
                let value = self.memory.put_words(&[self.int("value")]);
                (libc::SYS_ioctl, vec![self.int("request"), value])
            }
            "listen" => (libc::SYS_listen, given()),
            "accept" => (libc::SYS_accept, given()),
            "shutdown" => (libc::SYS_shutdown, given()),
            "lseek" => (libc::SYS_lseek, given()),
            "fcntl" => (libc::SYS_fcntl, given()),
            _ => panic!("unknown op {op}"),
        };
        Ok(json!({"ret": (self.call)(number, &arguments)?}))
    }

    fn send(&self) -> (c_long, Vec<u64>) {
        let (data, flags) = (self.put(&datagram(self.step)), self.int("flags"));
        let to = self.step.get("to").map_or([0, 0], |_| self.address("to"));
        let vector = self.vector(data);
        match self.step["call"].as_str() {
            Some("write") => (libc::SYS_write, data.to_vec()),
            Some("writev") => (libc::SYS_writev, vector.to_vec()),
            Some("sendmsg") => {
                let header = self
                    .memory
                    .put_words(&[to, vector, [0; 2], [0; 2]].concat());
                (libc::SYS_sendmsg, vec![header, flags])
            }
            _ => (libc::SYS_sendto, [&data[..], &[flags], &to].concat()),
        }
    }

    fn receive(&mut self) -> Outcome {
        let (room, flags) = (self.size("size", 32768), self.int("flags"));
        let (buffer, mut name) = (
            [self.memory.reserve(room), room],
            self.name_buffer("name_size"),
        );
        let (vector, control) = (self.vector(buffer), self.memory.reserve(256));
        let header = [
            [name[0], self.word(name[1]).into()],
            vector,
            [control, self.size("control_size", 256)],
            [0; 2],
        ];
        let header = self.memory.put_words(header.as_flattened());
        let call = self.step["call"].as_str().unwrap_or("recvmsg");
        let ret = match call {
            "read" => (self.call)(libc::SYS_read, &buffer),
            "readv" => (self.call)(libc::SYS_readv, &vector),
            "recvfrom" => (self.call)(libc::SYS_recvfrom, &[&buffer[..], &[flags], &name].concat()),
            _ => (self.call)(libc::SYS_recvmsg, &[header, flags]),
        }?;
        let own = [self.memory.reserve(12), self.memory.put_words(&[12])];
        (self.call)(libc::SYS_getsockname, &own)?;
        let data = masked_hex(
            self.word(own[0] + 4),
            &self.memory.get(buffer[0], ret.min(room)),
        );
        let mut result = json!({"ret": ret, "data": data});
        if call == "recvmsg" {
            name[1] = header + 8;
            let control = self.memory.get(control, self.word(header + 40).into());
            result["cmsgs"] = control_messages(&control).into();
            result["msg_flags"] = self.word(header + 48).into();
        }
        if call.starts_with("recv") {
            result["from"] = self.name(name);
        }
        Ok(result)
    }

    fn int(&self, key: &str) -> u64 {
        register(int(&self.step[key], 0))
    }

    fn size(&self, key: &str, default: usize) -> u64 {
        size(&self.step[key], default) as u64
    }

    fn word(&self, address: u64) -> u32 {
        word(&self.memory.get(address, 4), 0)
    }

    fn put(&self, bytes: &[u8]) -> [u64; 2] {
        [self.memory.put(bytes), bytes.len() as u64]
    }

    fn address(&self, key: &str) -> [u64; 2] {
        self.put(&pack(self.pid, &self.step[key]))
    }

    /// The buffer, cut where the step says.
    fn vector(&self, [address, len]: [u64; 2]) -> [u64; 2] {
        let cuts = self.step["cuts"].as_array().into_iter().flatten();
        let edges: Vec<_> = [0]
            .into_iter()
            .chain(cuts.flat_map(Value::as_u64))
            .chain([len])
            .collect();
        let pieces: Vec<_> = edges
            .windows(2)
            .map(|edge| [address + edge[0], edge[1] - edge[0]])
            .collect();
        [
            self.memory.put_words(pieces.as_flattened()),
            pieces.len() as u64,
        ]
    }

    /// Zeros for an address, and its `socklen_t`.
    fn name_buffer(&self, key: &str) -> [u64; 2] {
        let len = self.memory.put_words(&[self.size(key, ADDRESS_ROOM)]);
        [self.memory.put(&[0; ADDRESS_ROOM]), len]
    }

    fn name(&self, [address, len]: [u64; 2]) -> Value {
        let mut name = unpack(
            self.pid,
            self.memory.get(address, 12).try_into().unwrap(),
            12,
        );
        name["len"] = self.word(len).into();
        name
    }
}
