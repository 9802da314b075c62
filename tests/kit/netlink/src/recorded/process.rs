//! What an embedder adds to the provider: a process with descriptors. It runs `record.py`'s steps.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use pinfork_provider::Errno;
use serde_json::{Value, json};

use super::step::{Outcome, int};

/// One way in to a provider.
pub trait Embedding {
    type Socket;

    /// `op` is `socket` or `socketpair`. It also says whether to close the socket on exec.
    fn open(&self, op: &str, socket_type: i32) -> Result<(Self::Socket, bool), Errno>;

    fn poll(socket: &Self::Socket) -> i16;

    /// A step that is not about descriptors.
    fn call(socket: &mut Self::Socket, pid: u32, op: &str, step: &Value) -> Outcome;
}

/// A socket, and whether to close it on exec.
type Descriptor<S> = (Rc<RefCell<S>>, bool);

pub struct Process<'a, E: Embedding> {
    embedding: &'a E,
    pid: u32,
    descriptors: HashMap<String, Descriptor<E::Socket>>,
}

impl<'a, E: Embedding> Process<'a, E> {
    pub fn new(embedding: &'a E) -> Self {
        Self {
            embedding,
            pid: 0x3f_0001,
            descriptors: HashMap::new(),
        }
    }

    pub fn run(&mut self, step: &Value) -> Value {
        let op = step["op"].as_str().unwrap();
        match op {
            "fork" => {
                let mut child = Self {
                    pid: self.pid + 1,
                    descriptors: self.descriptors.clone(),
                    ..*self
                };
                let steps = step["steps"].as_array().unwrap();
                return steps.iter().map(|step| child.run(step)).collect();
            }
            "drain" => return self.drain(step),
            _ => {}
        }
        let mut result = self
            .call(op, step)
            .unwrap_or_else(|errno| json!({"errno": format!("{errno:?}")}));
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

    fn call(&mut self, op: &str, step: &Value) -> Outcome {
        let fd = step["fd"].as_str().unwrap_or("a");
        let [command, argument] = [0, 1].map(|index| int(&step["args"][index], 0));
        match (op, self.descriptors.get_mut(fd)) {
            ("socket" | "socketpair", _) => {
                assert_eq!(int(&step["protocol"], 20), libc::NETLINK_RDMA);
                let opened = self.embedding.open(op, int(&step["type"], libc::SOCK_RAW));
                let share =
                    |(socket, close_on_exec)| (Rc::new(RefCell::new(socket)), close_on_exec);
                match op {
                    "socket" => self.install(step, opened.map(share)),
                    _ => opened.map(|_| json!({"ret": 0})),
                }
            }
            ("dup", old) => {
                let copy = old.map(|old| (old.0.clone(), false));
                self.install(step, copy.ok_or(Errno::EBADF))
            }
            ("fstat", open) => Ok(json!({"is_socket": open.is_some()})),
            ("poll", None) => Ok(json!({"ret": 1, "revents": libc::POLLNVAL})),
            (_, None) => Err(Errno::EBADF),
            ("close", _) => {
                self.descriptors.remove(fd);
                Ok(json!({"ret": 0}))
            }
            ("poll", Some((socket, _))) => {
                let wanted = int(&step["events"], 0) | i32::from(libc::POLLERR | libc::POLLHUP);
                let revents = i32::from(E::poll(&socket.borrow())) & wanted;
                Ok(json!({"ret": i32::from(revents != 0), "revents": revents}))
            }
            ("fcntl", Some((_, close_on_exec))) if command == libc::F_GETFD => {
                Ok(json!({"ret": i32::from(*close_on_exec)}))
            }
            ("fcntl", Some((_, close_on_exec))) if command == libc::F_SETFD => {
                *close_on_exec = argument & libc::FD_CLOEXEC != 0;
                Ok(json!({"ret": 0}))
            }
            (_, Some((socket, _))) => E::call(&mut socket.borrow_mut(), self.pid, op, step),
        }
    }

    fn install(&mut self, step: &Value, new: Result<Descriptor<E::Socket>, Errno>) -> Outcome {
        let fd = step["as"].as_str().unwrap_or("a");
        // The recorder forgets the descriptor that had this name, and leaves it open.
        if let Some(old) = self.descriptors.remove(fd) {
            self.descriptors.insert(format!("{:p}", old.0), old);
        }
        self.descriptors.insert(fd.to_owned(), new?);
        Ok(json!({"ret": "fd"}))
    }
}
