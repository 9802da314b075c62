//! What the recordings cannot show: other hardware, the embedder's side, and the inventory file.

mod answers;
mod embedding;
mod file;
mod fork;
#[path = "../common/guest.rs"]
mod guest;
#[path = "../common/loopback.rs"]
mod loopback;
mod mirror;
mod properties;
#[path = "../common/subject.rs"]
mod subject;
#[path = "../common/sys.rs"]
mod sys;

use std::sync::LazyLock;

use pinfork_mm::Identity;
use pinfork_nldev::{AttributeId, Command, Header, Message, Messages, Value, Writer};
use pinfork_provider::Sender;
use pinfork_provider::{Inventory, Provider, Socket};

const PID: u32 = 100;

/// What forks the guests of these tests.
static KERNEL: LazyLock<Identity> = LazyLock::new(Identity::unique);

fn sender() -> Sender<'static> {
    Sender::new(PID, &KERNEL)
}

/// InfiniBand with two ports, EFA, a switch and a sub-device.
fn cluster() -> Inventory {
    Inventory::from_json(include_bytes!("../common/devices.json")).unwrap()
}

fn open(inventory: Inventory) -> Socket {
    Provider::new(&KERNEL, inventory)
        .socket(libc::SOCK_RAW)
        .unwrap()
}

fn request(command: Command, numbers: &[(AttributeId, u32)]) -> Message {
    let with = |message: Message, &(id, number)| message.with(id, Value::U32(number));
    numbers.iter().fold(Message::new(command), with)
}

fn encode(request: &Message, flags: u16) -> Vec<u8> {
    let mut bytes = Vec::new();
    let header = Header::request(request.command(), flags, 1);
    Writer::message(&mut bytes, header, |writer| request.encode(writer)).unwrap();
    bytes
}

/// The replies that are queued or to come, or the errno that ends them.
fn drain(socket: &mut Socket) -> Result<Vec<Message>, i32> {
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

fn ask(socket: &mut Socket, request: &Message) -> Result<Message, i32> {
    socket.send(sender(), &encode(request, 0), None, 0).unwrap();
    drain(socket)
        .map(|replies| <[Message; 1]>::try_from(replies).unwrap())
        .map(|[reply]| reply)
}

fn start_dump(socket: &mut Socket, request: &Message) {
    socket
        .send(sender(), &encode(request, Header::NLM_F_DUMP), None, 0)
        .unwrap();
}

fn dump(socket: &mut Socket, request: &Message) -> Result<Vec<Message>, i32> {
    start_dump(socket, request);
    drain(socket)
}

fn number(message: &Message, id: AttributeId) -> u64 {
    message.get(id).and_then(Value::as_u64).unwrap()
}

fn system(socket: &mut Socket, id: AttributeId) -> u64 {
    number(&ask(socket, &Message::new(Command::SYS_GET)).unwrap(), id)
}
