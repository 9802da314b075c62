//! A reference sandbox kernel that embeds pinfork's memory manager and provider.

fn main() {}
