# The guest. It exits with 1 if it sees its child's store, or if it hears no answer.

.globl GUEST
GUEST:
    mov eax, 9                  # mmap(0, 4096, ...), which this kernel makes private and writable
    mov esi, 4096
    syscall
    mov rbx, rax
    mov byte ptr [rbx], 1       # The first touch faults.

    mov eax, 57                 # fork
    syscall
    inc byte ptr [rbx]          # So does copy-on-write, in both.
    test eax, eax
    jz .Lsuccess
    cmp byte ptr [rbx], 2
    jne .Lfailure

    mov eax, 41                 # socket(AF_NETLINK, SOCK_RAW, NETLINK_RDMA)
    mov edi, 16
    mov esi, 3
    mov edx, 20
    syscall
    mov edi, eax
    mov eax, 1                  # write(socket, request, 16)
    lea rsi, [rip + .Lrequest]
    mov edx, 16
    syscall
    xor eax, eax                # read(socket, page, 256)
    mov rsi, rbx
    mov edx, 256
    syscall

    add rax, rbx
    add rsi, 16
.Lattribute:                    # Look for a byte of type SYS_ATTR_COPY_ON_FORK.
    cmp rsi, rax
    jae .Lfailure
    lea rsi, [rsi + 4]
    cmp dword ptr [rsi - 4], 93 << 16 | 5
    jne .Lattribute

    mov al, [rsi]
    lea rsi, [rip + .Lline]
    mov rdi, rbx
    mov ecx, 15
    rep movsb
    add [rbx + 13], al
    mov eax, 1                  # write(1, line, 15)
    mov edi, 1
    mov rsi, rbx
    mov edx, 15
    syscall

.Lsuccess:
    xor edi, edi
    jmp .Lexit
.Lfailure:
    mov edi, 1
.Lexit:
    mov eax, 60
    syscall

.Lrequest:                      # A header alone: RDMA_NLDEV_CMD_SYS_GET, with NLM_F_REQUEST.
    .long 16
    .short 5 << 10 | 6, 1
    .long 0, 0
.Lline:
    .ascii "COPY_ON_FORK=0\n"
    .org GUEST + 512
