// Stacks, and switching between them. swapcontext makes a system call for each switch, so it is the last resort.
#pragma once
#include <sys/mman.h>

#include <cstddef>
#include <vector>

namespace emulator {

constexpr size_t STACK_BYTES = 256 << 10;

// Hands out stacks by their highest address. The one freed last is reused first, while it is still in cache.
class StackPool {
 public:
  // Null if the address space is exhausted.
  char* take() {
    if (free_.empty()) return allocate();
    char* top = free_.back();
    free_.pop_back();
    return top;
  }

  void give_back(char* top) { free_.push_back(top); }

 private:
  static constexpr size_t GUARD_BYTES = 64 << 10, STAGGER_STEP = 320, STAGGER_BYTES = 64 * STAGGER_STEP;

  char* allocate() {
    constexpr size_t BYTES = GUARD_BYTES + STACK_BYTES + STAGGER_BYTES;
    void* base = mmap(nullptr, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED || mprotect(base, GUARD_BYTES, PROT_NONE) != 0) return nullptr;
    // Tops at one offset in their pages would all fall into the same cache sets.
    return static_cast<char*>(base) + BYTES - allocated_++ * STAGGER_STEP % STAGGER_BYTES;
  }

  std::vector<char*> free_;
  size_t allocated_ = 0;
};

}  // namespace emulator

#if (defined(__x86_64__) || defined(__aarch64__)) && !defined(USE_UCONTEXT)

// Pushes the callee-saved registers, exchanges the stack pointer, and pops those of the other side.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** save, void* load) asm("switch_stack");

#ifdef __x86_64__
// Six registers, the return address, and a word that aligns the stack as a call would.
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(R"(
  .text
  .globl switch_stack
  .p2align 4
switch_stack:
  pushq %rbp
  pushq %rbx
  pushq %r12
  pushq %r13
  pushq %r14
  pushq %r15
  movq %rsp, (%rdi)
  movq %rsi, %rsp
  popq %r15
  popq %r14
  popq %r13
  popq %r12
  popq %rbx
  popq %rbp
  ret
)");
#else
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
asm(R"(
  .text
  .globl switch_stack
  .p2align 4
switch_stack:
  stp x19, x20, [sp, #-160]!
  stp x21, x22, [sp, #16]
  stp x23, x24, [sp, #32]
  stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]
  stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96]
  stp d10, d11, [sp, #112]
  stp d12, d13, [sp, #128]
  stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x21, x22, [sp, #16]
  ldp x23, x24, [sp, #32]
  ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]
  ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96]
  ldp d10, d11, [sp, #112]
  ldp d12, d13, [sp, #128]
  ldp d14, d15, [sp, #144]
  ldp x19, x20, [sp], #160
  ret
)");
#endif

namespace emulator {

class Context {
 public:
  // The first switch to this context calls `function`, which must never return.
  void prepare(char* stack_top, void (*function)()) {
    void** frame = reinterpret_cast<void**>(stack_top) - FRAME_WORDS;
    for (int word = 0; word < FRAME_WORDS; ++word) frame[word] = nullptr;
    frame[RETURN_WORD] = reinterpret_cast<void*>(function);
    stack_pointer_ = frame;
  }

  void switch_to(Context& next) { switch_stack(&stack_pointer_, next.stack_pointer_); }

 private:
  void* stack_pointer_;
};

}  // namespace emulator

#else
#include <ucontext.h>

namespace emulator {

class Context {
 public:
  void prepare(char* stack_top, void (*function)()) {
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack_top - STACK_BYTES;
    context_.uc_stack.ss_size = STACK_BYTES;
    context_.uc_link = nullptr;
    makecontext(&context_, function, 0);
  }

  void switch_to(Context& next) { swapcontext(&context_, &next.context_); }

 private:
  ucontext_t context_;
};

}  // namespace emulator
#endif
