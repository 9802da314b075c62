//! The guest for x86-64.

pub(in crate::probe) const ELF_MACHINE: u16 = 62;

/// Linux's system calls.
pub(in crate::probe) mod number {
    pub(in crate::probe) const READ: i64 = 0;
    pub(in crate::probe) const WRITE: i64 = 1;
    pub(in crate::probe) const CLOSE: i64 = 3;
    pub(in crate::probe) const MMAP: i64 = 9;
    pub(in crate::probe) const MPROTECT: i64 = 10;
    pub(in crate::probe) const MUNMAP: i64 = 11;
    pub(in crate::probe) const BRK: i64 = 12;
    pub(in crate::probe) const MREMAP: i64 = 25;
    pub(in crate::probe) const MADVISE: i64 = 28;
    pub(in crate::probe) const GETPID: i64 = 39;
    pub(in crate::probe) const CLONE: i64 = 56;
    pub(in crate::probe) const EXIT: i64 = 60;
    pub(in crate::probe) const WAIT4: i64 = 61;
    pub(in crate::probe) const EXIT_GROUP: i64 = 231;
    pub(in crate::probe) const PIPE2: i64 = 293;
    pub(in crate::probe) const MEMFD_CREATE: i64 = 319;
}

// rbx holds the buffer, and rbp how much has been read or written. Across a system call, r12 to
// r15 and rbp hold what a helper needs.
super::assemble!(
    "
    mov ebx, {buffer}
2:  xor ebp, ebp
3:  mov eax, {read}
    xor edi, edi
    lea rsi, [rbx + rbp]
    mov edx, {buffer_len}
    sub rdx, rbp
    syscall
    test rax, rax
    jle 9f
    add rbp, rax
    cmp rbp, 8
    jb 3b
    cmp rbp, [rbx]
    jb 3b

    mov rdi, [rbx + {wake}]
    test rdi, rdi
    jz 4f
    mov eax, {write}
    mov rsi, rbx
    mov edx, 1
    syscall
    test rax, rax
    jle 9f

4:  mov rax, [rbx + {number}]
    test rax, rax
    js 5f
    mov r12, [rbx + {helper}]
    mov r13, [rbx + {sleep}]
    mov r14, [rbx + {to}]
    mov r15, [rbx + {from}]
    mov rbp, [rbx + {count}]
    mov rdi, [rbx + {arguments}]
    mov rsi, [rbx + {arguments} + 8]
    mov rdx, [rbx + {arguments} + 16]
    mov r10, [rbx + {arguments} + 24]
    mov r8, [rbx + {arguments} + 32]
    mov r9, [rbx + {arguments} + 40]
    syscall
    test r12, r12
    jz 23f
    test rax, rax
    jz 24f
    mov [rbx + {result}], rax
    jmp 8f
23: mov [rbx + {result}], rax
    test rax, rax
    jnz 6f

5:  mov rdi, [rbx + {sleep}]
    test rdi, rdi
    jz 6f
    mov eax, {read}
    mov rsi, rbx
    mov edx, 1
    syscall
    test rax, rax
    jle 9f

6:  mov rdi, [rbx + {to}]
    mov rsi, [rbx + {from}]
    mov rcx, [rbx + {count}]
    rep movsb

8:  xor ebp, ebp
7:  mov eax, {write}
    mov edi, 1
    lea rsi, [rbx + rbp + {result}]
    mov rdx, [rbx + {reply_len}]
    sub rdx, rbp
    jz 2b
    syscall
    add rbp, rax
    test rax, rax
    jg 7b

9:  mov eax, {exit_group}
    mov edi, 1
    syscall

24: mov rdi, r14
    mov rsi, r15
    mov rcx, rbp
    rep movsb
    test r13, r13
    jz 25f
    mov eax, {clone}
    mov edi, {sigchld}
    xor esi, esi
    syscall
    test rax, rax
    jnz 25f
    mov [rbx + {sleep}], r13
    mov [rbx + {count}], rax
    mov qword ptr [rbx + {reply_len}], 8
    jmp 5b

25: lea rsi, [rbx + {helper_result}]
    mov [rsi], rax
    mov eax, {write}
    mov rdi, r12
    mov edx, 8
    syscall
    test rax, rax
    jle 9b
    mov eax, {exit}
    xor edi, edi
    syscall
    jmp 9b
    "
);
