//! What an embedder adds to the provider: a process with descriptors. It runs `record.py`'s steps.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Write;
use std::rc::Rc;

use pinfork_provider::{Errno, Provider, Socket};
use serde_json::{Value, json};

const NETLINK_RDMA: i32 = 20;
/// Of `struct sockaddr_storage`.
const ADDRESS_ROOM: usize = 128;

struct File {
    socket: Socket,
    nonblocking: bool,
}

#[derive(Clone)]
struct Descriptor {
    file: Rc<RefCell<File>>,
    close_on_exec: bool,
}

#[derive(Clone)]
pub(crate) struct Process {
    provider: Provider,
    pid: u32,
    descriptors: HashMap<String, Descriptor>,
}

/// A step's result, or the name of its errno.
type Outcome = Result<Value, String>;

fn name(errno: Errno) -> String {
    format!("{errno:?}")
}

fn fail(errno: &str) -> Outcome {
    Err(errno.to_owned())
}

fn int(value: &Value, default: i32) -> i32 {
    let low_half = |number: i64| u32::try_from(number & 0xffff_ffff).unwrap().cast_signed();
    value.as_i64().map_or(default, low_half)
}

fn size(value: &Value, default: usize) -> usize {
    value
        .as_u64()
        .map_or(default, |size| size.try_into().unwrap())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold(String::new(), |mut text, byte| {
        write!(text, "{byte:02x}").unwrap();
        text
    })
}

fn unhex(value: &Value) -> Vec<u8> {
    let text = value.as_str().unwrap();
    let byte = |at| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
    (0..text.len()).step_by(2).map(byte).collect()
}

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_ne_bytes(*bytes[at..].first_chunk().unwrap())
}

/// A datagram in hexadecimal, with the socket's port in each header as `PPPPPPPP`.
fn masked_hex(socket: &Socket, data: &[u8]) -> String {
    let (mut text, mut at) = (hex(data), 0);
    let port = word(&socket.local_address(), 4);
    while at + 16 <= data.len() {
        if port != 0 && word(data, at + 12) == port {
            text.replace_range(2 * at + 24..2 * at + 32, "PPPPPPPP");
        }
        at += (word(data, at) as usize).next_multiple_of(4).max(16);
    }
    text
}

fn control_messages(mut control: &[u8]) -> Vec<Value> {
    let mut messages = Vec::new();
    while control.len() >= 16 {
        let len = word(control, 0) as usize;
        let (level, kind) = (word(control, 8), word(control, 12));
        messages.push(json!({"level": level, "type": kind, "data": hex(&control[16..len])}));
        control = control.get(len.next_multiple_of(8)..).unwrap_or_default();
    }
    messages
}

impl Process {
    pub(crate) fn new(provider: Provider) -> Self {
        Self {
            provider,
            pid: 0x3f_0001,
            descriptors: HashMap::new(),
        }
    }

    pub(crate) fn run(&mut self, step: &Value) -> Value {
        let op = step["op"].as_str().unwrap();
        match op {
            "fork" => {
                let mut child = Self {
                    pid: self.pid + 1,
                    ..self.clone()
                };
                let steps = step["steps"].as_array().unwrap();
                return steps.iter().map(|step| child.run(step)).collect();
            }
            "drain" => return self.drain(step),
            _ => {}
        }
        let mut result = self
            .call(op, step)
            .unwrap_or_else(|errno| json!({"errno": errno}));
        if op == "ioctl" {
            result["value"] = int(&step["value"], 0).into();
        }
        result
    }

    fn drain(&mut self, step: &Value) -> Value {
        let receive = json!({"op": "recv", "fd": step["fd"], "size": step["size"], "flags": libc::MSG_DONTWAIT});
        let mut results: Vec<Value> = Vec::new();
        let goes_on = |last: &Value| {
            last["errno"]
                .as_str()
                .is_none_or(|errno| errno == "ENOBUFS")
        };
        while results.len() < 500 && results.last().is_none_or(goes_on) {
            results.push(self.run(&receive));
        }
        results.into()
    }

    /// The calls that are about descriptors.
    fn call(&mut self, op: &str, step: &Value) -> Outcome {
        let fd = step["fd"].as_str().unwrap_or("a");
        let descriptor = self.descriptors.get(fd).cloned();
        let args = &step["args"];
        match (op, descriptor) {
            ("socket", _) => {
                assert_eq!(int(&step["protocol"], NETLINK_RDMA), NETLINK_RDMA);
                let socket_type = int(&step["type"], libc::SOCK_RAW);
                let opened = self.provider.socket(socket_type).map_err(name);
                let nonblocking = socket_type & libc::SOCK_NONBLOCK != 0;
                let file = opened.map(|socket| {
                    Rc::new(RefCell::new(File {
                        socket,
                        nonblocking,
                    }))
                });
                self.install(step, file, socket_type & libc::SOCK_CLOEXEC != 0)
            }
            ("dup", old) => {
                self.install(step, old.map(|old| old.file).ok_or("EBADF".into()), false)
            }
            ("socketpair", _) => fail("EOPNOTSUPP"),
            ("fstat", open) => Ok(json!({"is_socket": open.is_some()})),
            ("poll", None) => Ok(json!({"ret": 1, "revents": libc::POLLNVAL})),
            (_, None) => fail("EBADF"),
            ("close", _) => {
                self.descriptors.remove(fd);
                Ok(json!({"ret": 0}))
            }
            ("listen" | "accept" | "shutdown", _) => fail("EOPNOTSUPP"),
            ("lseek", _) => fail("ESPIPE"),
            ("ioctl", Some(open)) if step["request"] == libc::FIONBIO => {
                open.file.borrow_mut().nonblocking = int(&step["value"], 0) != 0;
                Ok(json!({"ret": 0}))
            }
            ("ioctl", _) => fail("ENOTTY"),
            ("fcntl", Some(_)) => self.fcntl(fd, int(&args[0], 0), int(&args[1], 0)),
            (_, Some(open)) => self.socket_call(op, step, &mut open.file.borrow_mut().socket),
        }
    }

    fn install(
        &mut self,
        step: &Value,
        file: Result<Rc<RefCell<File>>, String>,
        close_on_exec: bool,
    ) -> Outcome {
        let fd = step["as"].as_str().unwrap_or("a");
        // The recorder forgets the descriptor that had this name, and leaves it open.
        if let Some(old) = self.descriptors.remove(fd) {
            self.descriptors.insert(format!("{:p}", old.file), old);
        }
        self.descriptors.insert(
            fd.to_owned(),
            Descriptor {
                file: file?,
                close_on_exec,
            },
        );
        Ok(json!({"ret": "fd"}))
    }

    fn fcntl(&mut self, fd: &str, command: i32, argument: i32) -> Outcome {
        let descriptor = self.descriptors.get_mut(fd).unwrap();
        let mut file = descriptor.file.borrow_mut();
        let mut ret = 0;
        match command {
            libc::F_GETFD => ret = descriptor.close_on_exec.into(),
            libc::F_SETFD => descriptor.close_on_exec = argument & libc::FD_CLOEXEC != 0,
            libc::F_GETFL => ret = libc::O_RDWR | (i32::from(file.nonblocking) * libc::O_NONBLOCK),
            libc::F_SETFL => file.nonblocking = argument & libc::O_NONBLOCK != 0,
            _ => return fail("EINVAL"),
        }
        Ok(json!({"ret": ret}))
    }

    /// The calls that the provider answers.
    fn socket_call(&self, op: &str, step: &Value, socket: &mut Socket) -> Outcome {
        let (level, option) = (int(&step["level"], 0), int(&step["option"], 0));
        let named = |address| json!({"ret": 0, "address": self.unpack(address, size(&step["size"], ADDRESS_ROOM))});
        let done = match op {
            "bind" => socket.bind(self.pid, &self.pack(&step["address"])),
            "connect" => socket.connect(self.pid, &self.pack(&step["address"])),
            "setsockopt" => socket.set_option(level, option, &unhex(&step["value"])),
            "getsockname" => return Ok(named(socket.local_address())),
            "getpeername" => return Ok(named(socket.peer_address())),
            "getsockopt" => {
                let mut value = vec![0xee; size(&step["size"], 4)];
                let len = socket.get_option(level, option, &mut value).map_err(name)?;
                return Ok(json!({"ret": 0, "len": len, "value": hex(&value)}));
            }
            "poll" => {
                let wanted = int(&step["events"], 0) | i32::from(libc::POLLERR | libc::POLLHUP);
                let revents = i32::from(socket.poll()) & wanted;
                return Ok(json!({"ret": i32::from(revents != 0), "revents": revents}));
            }
            "send" => return self.send(step, socket),
            "recv" => return self.receive(step, socket),
            _ => panic!("unknown op {op}"),
        };
        done.map(|()| json!({"ret": 0})).map_err(name)
    }

    fn send(&self, step: &Value, socket: &mut Socket) -> Outcome {
        let mut data = unhex(&step["data"]);
        data.resize(data.len().max(size(&step["pad_to"], 0)), 0);
        let mut to = step.get("to").map(|address| self.pack(address));
        let mut flags = int(&step["flags"], 0);
        match step["call"].as_str() {
            Some("writev") if data.is_empty() => return Ok(json!({"ret": 0})),
            Some("write" | "writev") => (to, flags) = (None, 0),
            Some("sendmsg") => to.iter_mut().for_each(|to| to.truncate(ADDRESS_ROOM)),
            _ => {}
        }
        let foreseen = socket.check_send(data.len(), to.as_deref(), flags);
        let sent = socket.send(self.pid, &data, to.as_deref(), flags);
        assert_eq!(foreseen.err(), sent.err());
        sent.map(|len| json!({"ret": len})).map_err(name)
    }

    fn receive(&self, step: &Value, socket: &mut Socket) -> Outcome {
        let call = step["call"].as_str().unwrap_or("recvmsg");
        let mut buffer = vec![0; size(&step["size"], 32768)];
        let is_read = call.starts_with("read");
        if is_read && buffer.is_empty() {
            return Ok(json!({"ret": 0, "data": ""}));
        }
        let flags = if is_read { 0 } else { int(&step["flags"], 0) };
        let mut received = socket.receive(&mut buffer, flags).map_err(name)?;
        let data = masked_hex(socket, &buffer[..received.copied()]);
        let mut result = json!({"ret": received.return_value(), "data": data});
        if !is_read {
            result["from"] = self.unpack(received.source(), size(&step["name_size"], ADDRESS_ROOM));
        }
        if call == "recvmsg" {
            let mut control = vec![0; size(&step["control_size"], 256)];
            let len = received.write_control(&mut control);
            result["cmsgs"] = control_messages(&control[..len]).into();
            result["msg_flags"] = received.flags().into();
        }
        Ok(result)
    }

    fn pack(&self, address: &Value) -> Vec<u8> {
        let half = |key, default| {
            u16::try_from(int(&address[key], default))
                .unwrap()
                .to_ne_bytes()
        };
        let port = match address["port"].as_str() {
            Some(_) => self.pid.cast_signed(),
            None => int(&address["port"], 0),
        };
        let mut bytes = [half("family", libc::AF_NETLINK), half("pad", 0)].concat();
        bytes.extend(
            [port, int(&address["groups"], 0)]
                .map(i32::to_ne_bytes)
                .as_flattened(),
        );
        bytes.resize(size(&address["len"], 12), 0);
        bytes
    }

    /// An address as it reads from a zeroed buffer of which `room` bytes could be written.
    fn unpack(&self, mut address: [u8; 12], room: usize) -> Value {
        address[room.min(12)..].fill(0);
        let port = match word(&address, 4) {
            port if port == self.pid => json!("pid"),
            port if port == self.pid - 1 => json!("parent"),
            port if port.cast_signed() <= -4097 => json!("negative"),
            port => json!(port),
        };
        let half = |at| u16::from_ne_bytes([address[at], address[at + 1]]);
        json!({"len": 12, "family": half(0), "pad": half(2), "port": port, "groups": word(&address, 8)})
    }
}
