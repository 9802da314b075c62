//! Makes each step with the socket's own methods, as an embedder that copies in arguments does.

use pinfork_provider::{Errno, Provider, Socket};
use serde_json::{Value, json};

use crate::process::Embedding;
use crate::step::{
    ADDRESS_ROOM, Outcome, control_messages, datagram, hex, int, masked_hex, pack, size, unhex,
    unpack, word,
};

pub(crate) struct Methods(pub(crate) Provider);

impl Embedding for Methods {
    type Socket = Socket;

    fn open(&self, op: &str, socket_type: i32) -> Result<(Socket, bool), Errno> {
        let socket = self.0.socket(socket_type)?;
        match op {
            "socket" => Ok((socket, socket_type & libc::SOCK_CLOEXEC != 0)),
            _ => Err(Errno::EOPNOTSUPP),
        }
    }

    fn poll(socket: &Socket) -> i16 {
        socket.poll()
    }

    fn call(socket: &mut Socket, pid: u32, op: &str, step: &Value) -> Outcome {
        let (level, option) = (int(&step["level"], 0), int(&step["option"], 0));
        let named = |address| json!({"ret": 0, "address": unpack(pid, address, size(&step["size"], ADDRESS_ROOM))});
        match op {
            "bind" => socket.bind(pid, &pack(pid, &step["address"]))?,
            "connect" => socket.connect(pid, &pack(pid, &step["address"]))?,
            "setsockopt" => socket.set_option(level, option, &unhex(&step["value"]))?,
            "getsockname" => return Ok(named(socket.local_address())),
            "getpeername" => return Ok(named(socket.peer_address())),
            "getsockopt" => {
                let mut value = vec![0xee; size(&step["size"], 4)];
                let len = socket.get_option(level, option, &mut value)?;
                return Ok(json!({"ret": 0, "len": len, "value": hex(&value)}));
            }
            "send" => return send(socket, pid, step),
            "recv" => return receive(socket, pid, step),
            "listen" | "accept" | "shutdown" => return Err(Errno::EOPNOTSUPP),
            "lseek" => return Err(Errno::ESPIPE),
            "ioctl" if step["request"] != libc::FIONBIO => return Err(Errno::ENOTTY),
            "ioctl" => socket.set_nonblocking(int(&step["value"], 0) != 0),
            "fcntl" if step["args"][0] == libc::F_GETFL => {
                let nonblocking = i32::from(socket.is_nonblocking()) * libc::O_NONBLOCK;
                return Ok(json!({"ret": libc::O_RDWR | nonblocking}));
            }
            "fcntl" => socket.set_nonblocking(int(&step["args"][1], 0) & libc::O_NONBLOCK != 0),
            _ => panic!("unknown op {op}"),
        }
        Ok(json!({"ret": 0}))
    }
}

fn send(socket: &mut Socket, pid: u32, step: &Value) -> Outcome {
    let data = datagram(step);
    let mut to = step.get("to").map(|address| pack(pid, address));
    let mut flags = int(&step["flags"], 0);
    match step["call"].as_str() {
        Some("writev") if data.is_empty() => return Ok(json!({"ret": 0})),
        Some("write" | "writev") => (to, flags) = (None, 0),
        Some("sendmsg") => to.iter_mut().for_each(|to| to.truncate(ADDRESS_ROOM)),
        _ => {}
    }
    let foreseen = socket.check_send(data.len(), to.as_deref(), flags);
    let sent = socket.send(pid, &data, to.as_deref(), flags);
    assert_eq!(foreseen.err(), sent.err());
    sent.map(|len| json!({"ret": len}))
}

fn receive(socket: &mut Socket, pid: u32, step: &Value) -> Outcome {
    let call = step["call"].as_str().unwrap_or("recvmsg");
    let mut buffer = vec![0; size(&step["size"], 32768)];
    let is_read = call.starts_with("read");
    if is_read && buffer.is_empty() {
        return Ok(json!({"ret": 0, "data": ""}));
    }
    let flags = if is_read { 0 } else { int(&step["flags"], 0) };
    let mut received = socket.receive(&mut buffer, flags)?;
    let data = masked_hex(
        word(&socket.local_address(), 4),
        &buffer[..received.copied()],
    );
    let mut result = json!({"ret": received.return_value(), "data": data});
    if !is_read {
        result["from"] = unpack(
            pid,
            received.source(),
            size(&step["name_size"], ADDRESS_ROOM),
        );
    }
    if call == "recvmsg" {
        let mut control = vec![0; size(&step["control_size"], 256)];
        let len = received.write_control(&mut control);
        result["cmsgs"] = control_messages(&control[..len]).into();
        result["msg_flags"] = received.flags().into();
    }
    Ok(result)
}
