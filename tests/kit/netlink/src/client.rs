//! Asks a provider as a client does.

use std::sync::LazyLock;

use pinfork_mm::Identity;
use pinfork_nldev::{AttributeId, Command, Header, Message, Messages, Value, Writer};
use pinfork_provider::Sender;
use pinfork_provider::{Inventory, Provider, Socket};

pub const PID: u32 = 100;

/// What forks the guests of these tests.
pub static KERNEL: LazyLock<Identity> = LazyLock::new(Identity::unique);

pub fn sender() -> Sender<'static> {
    Sender::new(PID, &KERNEL)
}

/// InfiniBand with two ports, EFA, a switch and a sub-device.
pub fn cluster() -> Inventory {
    Inventory::from_json(include_bytes!("../cluster.json")).unwrap()
}

pub fn open(inventory: Inventory) -> Socket {
    Provider::new(&KERNEL, inventory)
        .socket(libc::SOCK_RAW)
        .unwrap()
}

pub fn request(command: Command, numbers: &[(AttributeId, u32)]) -> Message {
    let with = |message: Message, &(id, number)| message.with(id, Value::U32(number));
    numbers.iter().fold(Message::new(command), with)
}

pub fn encode(request: &Message, flags: u16) -> Vec<u8> {
    let mut bytes = Vec::new();
    let header = Header::request(request.command(), flags, 1);
    Writer::message(&mut bytes, header, |writer| request.encode(writer)).unwrap();
    bytes
}

/// The replies that are queued or to come, or the errno that ends them.
pub fn drain(socket: &mut Socket) -> Result<Vec<Message>, i32> {
    let (mut replies, mut buffer) = (Vec::new(), [0; 4096]);
    while let Ok(received) = socket.receive(&mut buffer, 0) {
        assert_eq!(received.copied(), received.full_len());
        for message in Messages::new(&buffer[..received.copied()]) {
            match message.status() {
                None | Some(0) => replies.extend(Message::decode(message)),
                Some(errno) => return Err(errno),
            }
        }
    }
    Ok(replies)
}

pub fn ask(socket: &mut Socket, request: &Message) -> Result<Message, i32> {
    socket.send(sender(), &encode(request, 0), None, 0).unwrap();
    drain(socket)
        .map(|replies| <[Message; 1]>::try_from(replies).unwrap())
        .map(|[reply]| reply)
}

pub fn start_dump(socket: &mut Socket, request: &Message) {
    socket
        .send(sender(), &encode(request, Header::NLM_F_DUMP), None, 0)
        .unwrap();
}

pub fn dump(socket: &mut Socket, request: &Message) -> Result<Vec<Message>, i32> {
    start_dump(socket, request);
    drain(socket)
}

pub fn number(message: &Message, id: AttributeId) -> u64 {
    message.get(id).and_then(Value::as_u64).unwrap()
}

pub fn system(socket: &mut Socket, id: AttributeId) -> u64 {
    number(&ask(socket, &Message::new(Command::SYS_GET)).unwrap(), id)
}
