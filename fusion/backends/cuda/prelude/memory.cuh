// Arrays in registers, and vector moves between them and global or shared memory.
#pragma once
#include <hardware.cuh>

#include "numbers.cuh"

// N values, packed into 32-bit words. They stay in registers only if every index is a constant after unrolling.
template <class T, int N> struct Registers {
  static constexpr int SIZE = sizeof(T), WORDS = (N * SIZE + 3) / 4;
  u32 words[WORDS] = {};

  INLINE T get(int i) const {
    check_registers(i, 1, N);
    if constexpr (SIZE == 8) return bit_cast<T>(words[2 * i] | u64(words[2 * i + 1]) << 32);
    else if constexpr (is_same<T, bool>) return u8(bits_from(i)) != 0;
    else return bit_cast<T>(Bits<T>(bits_from(i)));
  }

  INLINE void set(int i, T value) {
    check_registers(i, 1, N);
    const Bits<T> bits = bit_cast<Bits<T>>(value);
    if constexpr (SIZE == 8) words[2 * i] = u32(bits), words[2 * i + 1] = u32(bits >> 32);
    else if constexpr (SIZE == 4) words[i] = bits;
    else insert<SIZE>(i, bits);
  }

  // The word that holds element i, shifted so that the element comes first.
  INLINE u32 bits_from(int i) const { return words[i * SIZE / 4] >> (i * SIZE % 4 * 8); }

  // Replaces part of a word, starting at element i.
  template <int BYTES> INLINE void insert(int i, u32 bits) {
    constexpr u32 MASK = (1u << BYTES * 8) - 1;
    const int shift = i * SIZE % 4 * 8;
    u32& word = words[i * SIZE / 4];
    word = (word & ~(MASK << shift)) | bits << shift;
  }
};

// Makes later uses unpack the words again. Left alone, the compiler holds on to unpacked copies, in more registers.
template <class T, int N> INLINE void keep_packed(Registers<T, N>& registers) {
#pragma unroll
  for (int w = 0; w < Registers<T, N>::WORDS; ++w) make_opaque(registers.words[w]);
}

template <int W> constexpr bool is_vector_width = W >= 2 && W <= 32 && (W & (W - 1)) == 0;

// Moves W elements. `at` is a multiple of W, and the address is aligned to the vector's size or to 16 bytes.
template <int W, class T, int N, class Memory, class Index>
INLINE void load_vector(Registers<T, N>& registers, int at, Memory source, Index offset) {
  static_assert(is_vector_width<W>, "a vector has 2, 4, 8, 16 or 32 elements");
  static_assert(is_same<T, typename ElementType<Memory>::type>, "load_vector does not convert");
  constexpr int SIZE = sizeof(T);
  check_registers(at, W, N);
  if constexpr (W * SIZE == 2) {
    u32 pair = 0;
    load_words<2>(&pair, source, offset);
    registers.template insert<2>(at, pair);
  } else {
    load_words<W * SIZE>(registers.words + at * SIZE / 4, source, offset);
  }
}

// Loads W elements one by one, and skips those outside a tensor of `span` elements.
template <int W, class T, int N, class Memory, class Index, class Span>
INLINE void load_lanes(Registers<T, N>& registers, int at, Memory source, Index offset, Span span) {
  if (offset + W <= 0 || offset >= span) return;
#pragma unroll
  for (int i = 0; i < W; ++i)
    if (offset + i >= 0 && offset + i < span) registers.set(at + i, source[offset + i]);
}

// Like load_vector, for a vector that may reach past either end of a tensor of `span` elements. Those lanes are skipped.
template <int W, class T, int N, class Memory, class Index, class Span>
INLINE void load_clipped(Registers<T, N>& registers, int at, Memory source, Index offset, Span span) {
  if (offset >= 0 && offset + W <= span) load_vector<W>(registers, at, source, offset);
  else load_lanes<W>(registers, at, source, offset, span);
}

// Like load_clipped, for 16 bytes at any address: they are cut from the three aligned 8-byte words around them. The
// tensor begins `misalignment` elements past a 16-byte boundary.
template <int W, class T, int N, class Memory, class Index, class Span>
INLINE void load_unaligned(Registers<T, N>& registers, int at, Memory source, Index offset, int misalignment, Span span) {
  static_assert(W * sizeof(T) == 16, "an unaligned vector has 16 bytes");
  constexpr int HALF = W / 2;
  const Index start = ((offset + misalignment) & ~Index(HALF - 1)) - misalignment;
  if (start >= 0 && start + 3 * HALF <= span) {
    const int bytes = (offset - start) * sizeof(T);
    u32 words[6];
#pragma unroll
    for (int part = 0; part < 3; ++part) load_words<8>(words + 2 * part, source, start + part * HALF);
#pragma unroll
    for (int w = 0; w < 5; ++w) words[w] = bytes & 4 ? words[w + 1] : words[w];
#pragma unroll
    for (int w = 0; w < 4; ++w)
      registers.words[at * sizeof(T) / 4 + w] = funnel_shift(words[w], words[w + 1], bytes % 4 * 8);
  } else {
    load_lanes<W>(registers, at, source, offset, span);
  }
}

// The reverse of load_vector. It also converts floats for a target of narrow floats, two to an instruction.
template <int W, class T, int N, class Memory, class Index>
INLINE void store_vector(Memory target, Index offset, const Registers<T, N>& registers, int at) {
  using Stored = typename ElementType<Memory>::type;
  static_assert(is_vector_width<W>, "a vector has 2, 4, 8, 16 or 32 elements");
  constexpr int SIZE = sizeof(Stored);
  check_registers(at, W, N);
  if constexpr (!is_same<T, Stored>) {
    static_assert(is_same<T, float> && is_narrow<Stored>, "store_vector converts only float to a narrow float");
    Registers<Stored, W> packed;
#pragma unroll
    for (int i = 0; i < W; i += 2) {
      const u32 pair = narrow_pair<Stored>(registers.get(at + i), registers.get(at + i + 1));
      packed.words[i * SIZE / 4] |= pair << (i * SIZE % 4 * 8);
    }
    store_words<W * SIZE>(target, offset, packed.words);
  } else if constexpr (W * SIZE == 2) {
    const u32 pair = registers.bits_from(at);
    store_words<2>(target, offset, &pair);
  } else {
    store_words<W * SIZE>(target, offset, registers.words + at * SIZE / 4);
  }
}

// Starts to bring `count` elements into L2, as far as they are whole vectors inside the tensor.
template <class Memory> INLINE void prefetch(Memory source, i64 offset, int count, int misalignment, i64 span) {
  constexpr int SIZE = sizeof(typename ElementType<Memory>::type), W = 16 / SIZE;
  const i64 start = offset - ((offset + misalignment) & (W - 1));
  const i64 end = start + count < span ? start + count : span;
  if (start >= 0 && end - start >= W) prefetch_vectors(source, start, int(end - start) / W * 16);
}
