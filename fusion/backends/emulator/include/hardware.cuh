// The host twin of the prelude's hardware.cuh: the same names and results, with every access checked.
#pragma once
#include "libm.h"
#include "machine.h"
#include "types.cuh"

namespace emulator {
static const Machine* machine;
}

// compiler.py defines LAUNCH_THREADS and LAUNCH_CLUSTER.
#define INLINE inline
#define NOINLINE static
#define KERNEL(threads, min_blocks_per_sm) \
  static_assert(LAUNCH_THREADS <= (threads), "the block has more threads than KERNEL allows");
#define CLUSTER(blocks) static_assert(LAUNCH_CLUSTER == (blocks), "the launch and CLUSTER differ in cluster size");
#define ASSUME(condition) ((condition) ? void() : emulator::machine->trap("false assumption: %s", #condition))
#define HARDWARE_FP8 0

#define threadIdx (emulator::machine->thread_index)
#define blockIdx (emulator::machine->block_index)
#define blockDim (emulator::machine->block_size)
#define gridDim (emulator::machine->grid_size)

// Registers

template <class To, class From> inline To bit_cast(From x) { return __builtin_bit_cast(To, x); }

inline float flush_subnormal(float x) { return fabs(x) < 0x1p-126f ? copysign(0.0f, x) : x; }
inline float add_flushing(float a, float b) { return flush_subnormal(flush_subnormal(a) + flush_subnormal(b)); }
inline u32 hidden_zero() { return 0; }
inline void make_opaque(u32&) {}

inline void check_registers(int at, int count, int size) {
  if (at < 0 || at > size - count)
    emulator::machine->trap("register index %d (%d wide) is out of range for %d registers", at, count, size);
  if (at & (count - 1)) emulator::machine->trap("register index %d is misaligned for a vector of %d", at, count);
}

// Memory

template <class T> struct Global {
  const emulator::Argument* tensor;

  Global(const emulator::Argument& argument) : tensor(&argument) {}
  void* address(i64 offset, int count, emulator::Access) const {
    return emulator::machine->global_address(*tensor, sizeof(T), offset, count);
  }
  T& operator[](i64 offset) const {
    return *static_cast<T*>(emulator::machine->global_address(*tensor, sizeof(T), offset, 1));
  }
};

// Stands in for a reference, because finding races takes knowing reads from writes.
template <class T> struct SharedElement {
  emulator::SharedArray array;
  i64 offset;

  T* address(emulator::Access access) const {
    return static_cast<T*>(emulator::machine->shared_address(array, offset, 1, access));
  }
  operator T() const { return *address(emulator::Access::read); }
  void operator=(T value) const { *address(emulator::Access::write) = value; }
  void operator=(const SharedElement& other) const { *this = other.operator T(); }
};

template <class T> struct Shared {
  emulator::SharedArray array;

  void* address(i64 offset, int count, emulator::Access access) const {
    return emulator::machine->shared_address(array, offset, count, access);
  }
  SharedElement<T> operator[](i64 offset) const { return {array, offset}; }
};

template <class Memory> struct ElementType;
template <class T> struct ElementType<Global<T>> { using type = Plain<T>; };
template <class T> struct ElementType<Shared<T>> { using type = Plain<T>; };

template <class T> inline Shared<T> shared(int byte_offset, int count) { return {{byte_offset, count, sizeof(T)}}; }

template <int BYTES, class T, template <class> class Memory>
inline void load_words(u32* words, Memory<T> source, i64 offset) {
  __builtin_memcpy(words, source.address(offset, BYTES / sizeof(T), emulator::Access::read), BYTES);
}

template <int BYTES, class T, template <class> class Memory>
inline void store_words(Memory<T> target, i64 offset, const u32* words) {
  static_assert(is_same<T, Plain<T>>, "the target of a store is const");
  __builtin_memcpy(target.address(offset, BYTES / sizeof(T), emulator::Access::write), words, BYTES);
}

// One thread runs at a time.
template <class T> inline void atomic_add(Global<T> target, i64 offset, Plain<T> value) {
  T& total = target[offset];
  if constexpr (is_same<T, float>) total = add_flushing(total, value);
  else if constexpr (is_same<T, double>) total += value;
  else total = T(Bits<T>(total) + Bits<T>(value));
}

inline void atomic_add_four(Global<float> target, i64 offset, float a, float b, float c, float d) {
  float* totals = static_cast<float*>(target.address(offset, 4, emulator::Access::write));
  const float terms[] = {a, b, c, d};
  for (int i = 0; i < 4; ++i) totals[i] = add_flushing(totals[i], terms[i]);
}

template <class T, class Word> inline void atomic_max_bits(Global<T> target, i64 offset, Word value) {
  if (value > bit_cast<Word>(target[offset])) target[offset] = bit_cast<T>(value);
}

template <class T, class Word> inline void atomic_min_bits(Global<T> target, i64 offset, Word value) {
  if (value < bit_cast<Word>(target[offset])) target[offset] = bit_cast<T>(value);
}

template <class T, class Word> inline Word compare_and_swap(Global<T> target, i64 offset, Word old, Word value) {
  const Word found = bit_cast<Word>(target[offset]);
  if (found == old) target[offset] = bit_cast<T>(value);
  return found;
}

template <class T> inline T load_relaxed(Global<T> target, i64 offset) { return target[offset]; }

inline void assertion_failed(const char* message) { emulator::machine->trap("%s", message); }

inline void index_out_of_range(i64 index, i64 extent) {
  emulator::machine->trap("index %lld is out of bounds for extent %lld", index, extent);
}

// Unlike a load, a prefetch may come before griddepcontrol_wait.
template <class T> inline void prefetch_vectors(Global<T> source, i64 offset, int bytes) {
  const emulator::Argument& tensor = *source.tensor;
  const i64 start = offset * i64(sizeof(T));
  if (start < 0 || start + bytes > tensor.span_bytes || (tensor.bits + start) % 16 || bytes % 16)
    emulator::machine->trap("out-of-bounds or misaligned prefetch of %s at offset %lld", tensor.name, offset);
}

// Warps, blocks, clusters and grids

template <class T> inline T shuffle(T value, int lane, int line = __builtin_LINE()) {
  return bit_cast<T>(Bits<T>(emulator::machine->shuffle(bit_cast<Bits<T>>(value), lane, false, line)));
}

template <class T> inline T shuffle_xor(T value, int lane_mask, int line = __builtin_LINE()) {
  return bit_cast<T>(Bits<T>(emulator::machine->shuffle(bit_cast<Bits<T>>(value), lane_mask, true, line)));
}

inline void barrier(int line = __builtin_LINE()) { emulator::machine->barrier(line); }
inline void cluster_arrive_relaxed(int line = __builtin_LINE()) { emulator::machine->cluster_arrive(false, line); }
inline void cluster_arrive(int line = __builtin_LINE()) { emulator::machine->cluster_arrive(true, line); }
inline void cluster_wait(int line = __builtin_LINE()) { emulator::machine->cluster_wait(line); }
inline void launch_dependents() {}
inline void griddepcontrol_wait() { emulator::machine->griddepcontrol_wait(); }

template <class T>
inline void store_remote(Shared<T> target, i64 offset, int block_rank, Plain<T> value, int line = __builtin_LINE()) {
  *static_cast<T*>(emulator::machine->remote_address(target.array, offset, 1, block_rank, line)) = value;
}

// Every thread of the cluster receives, so a cluster barrier orders the same accesses as a mailbox.
inline void open_mailbox(Shared<u64> boxes, int box) { boxes[box] = 0; }

template <class T>
inline void send(Shared<u64>, int, int block_rank, Shared<T> target, i64 offset, Plain<T> value, int line = __builtin_LINE()) {
  static_assert(sizeof(T) >= 4, "a message has 4 or 8 bytes");
  store_remote(target, offset, block_rank, value, line);
}

inline void receive(Shared<u64>, int, int, int, bool, int line = __builtin_LINE()) {
  cluster_arrive(line);
  cluster_wait(line);
}

// Conversions

inline u16 cvt_bf16(float x) {
  const u32 bits = bit_cast<u32>(x);
  return x != x ? 0x7fff : u16((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

inline u16 cvt_f16(float x) {
  if (x != x) return 0x7fff;
  const u32 sign = bit_cast<u32>(x) >> 31 << 15, magnitude = bit_cast<u32>(x) & 0x7fffffff;
  if (fabs(x) >= 65520.0f) return u16(sign | 0x7c00);
  if (fabs(x) < 0x1p-14f) return u16(sign | u32(rint(fabs(x) * 0x1p24f)));
  return u16(sign | (magnitude - ((127 - 15) << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

inline float cvt_from_f16(u16 x) {
  const u32 fields = u32(x & 0x8000) << 16 | u32(x & 0x7fff) << 13;
  return (x & 0x7c00) == 0x7c00 ? bit_cast<float>(fields | 0x7f800000) : bit_cast<float>(fields) * 0x1p112f;
}

inline u32 cvt_bf16x2(float low, float high) { return cvt_bf16(low) | u32(cvt_bf16(high)) << 16; }
inline u32 cvt_f16x2(float low, float high) { return cvt_f16(low) | u32(cvt_f16(high)) << 16; }

template <class To, class From> inline To cvt_integer(From x) {
  constexpr To TOP_BIT = To(Bits<To>(1) << (8 * sizeof(To) - 1)), LEAST = is_signed<To> ? TOP_BIT : 0, MOST = ~LEAST;
  // PTX turns NaN into zero only where both types have 32 bits.
  if (x != x) return sizeof(To) == 4 && sizeof(From) == 4 ? 0 : TOP_BIT;
  return x <= From(LEAST) ? LEAST : x >= From(MOST) ? MOST : To(x);
}

// Arithmetic

inline float minimum(float a, float b) { return a < b || a != a || (a == b && __builtin_signbit(a)) ? a : b; }
inline float maximum(float a, float b) { return a > b || a != a || (a == b && __builtin_signbit(b)) ? a : b; }

inline float exp2_approx(float x) { return flush_subnormal(exp2(x)); }
inline float rcp_approx(float x) { return flush_subnormal(1.0f / flush_subnormal(x)); }
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline u32 funnel_shift(u32 low, u32 high, int bits) { return u32((u64(high) << 32 | low) >> bits); }
inline u32 multiply_high(u32 a, u32 b) { return u32(u64(a) * b >> 32); }

// The host's division instruction faults on a zero divisor, and on the least integer over -1.
template <class T> inline T integer_divide(T a, T b) {
  return b == 0 ? T(-1) : is_signed<T> && b == T(-1) ? -a : a / b;
}

template <class T> inline T integer_remainder(T a, T b) { return a - integer_divide(a, b) * b; }
