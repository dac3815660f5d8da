// What a matmul kernel needs beside single instructions. A fragment is a thread's part of 16 rows, in the order that
// `multiply` leaves them.
#pragma once
#include <hopper.cuh>

#include "indices.cuh"
#include "memory.cuh"

// Moves on through a ring of stages. The phase flips with each lap.
template <int STAGES, class Index> INLINE void advance_stage(Index& slot, Index& phase) {
  if (++slot == STAGES) slot = 0, phase ^= 1;
}

template <int STAGES, class Index> INLINE void advance_stage(Index& slot) {
  if (++slot == STAGES) slot = 0;
}

template <int STAGES, class Index> INLINE void advance_stage(Index& slot, Index& phase, Plain<Index> count) {
  phase ^= udiv(slot + count, STAGES) & 1;
  slot = umod(slot + count, STAGES);
}

// The conversion of a pair runs four times as fast as that of one float, and its upper half is a float again.
INLINE float round_to_bf16(float x) { return bit_cast<float>(cvt_bf16x2(0.0f, x)); }

template <class T, int N> INLINE void set_pair(Registers<T, N>& registers, int at, const Registers<float, 2>& pair) {
  static_assert(sizeof(T) == 2, "a pair fills one word");
  check_registers(at, 2, N);
  registers.words[at / 2] = narrow_pair<T>(pair.get(0), pair.get(1));
}

template <class T, int COLUMNS> INLINE int swizzled(int row, int column) {
  constexpr u32 SIZE = sizeof(T), ROW_BYTES = COLUMNS * SIZE;
  return row * COLUMNS + (column * SIZE ^ (row * ROW_BYTES >> 3 & (ROW_BYTES - 16))) / SIZE;
}

// Where an element of a fragment lies in its box. The rows of a turned box are the fragment's columns.
template <bool TRANSPOSED, class T, int N> INLINE int element_place(int at, int lane) {
  const int row = lane / 4 + at / 2 % 2 * 8, column = at / 4 * 8 + lane % 4 * 2 + at % 2;
  return TRANSPOSED ? swizzled<T, 16>(column, row) : swizzled<T, 2 * N>(row, column);
}

// The 16 bytes that a lane names when a warp moves the 8 elements from `at` as matrices.
template <bool TRANSPOSED, class T, int N> INLINE int matrix_place(int at, int lane) {
  const int column = 2 * at + lane / 16 * 8;
  return TRANSPOSED ? swizzled<T, 16>(column + lane % 8, lane & 8) : swizzled<T, 2 * N>(lane % 16, column);
}

// It converts floats for a box of narrow floats, two to an instruction.
template <bool TRANSPOSED, class T, class From, int N>
INLINE void store_fragment(Shared<T> box, int offset, const Registers<From, N>& fragment, int lane) {
#pragma unroll
  for (int at = 0; at < N; at += sizeof(T) == 2 ? 8 : TRANSPOSED ? 1 : 2) {
    if constexpr (sizeof(T) == 2) {
      u32 words[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        if constexpr (is_same<T, From>) words[w] = fragment.words[at / 2 + w];
        else words[w] = narrow_pair<T>(fragment.get(at + 2 * w), fragment.get(at + 2 * w + 1));
      }
      stmatrix<TRANSPOSED>(box, offset + matrix_place<TRANSPOSED, T, N>(at, lane), words);
    } else if constexpr (TRANSPOSED) {
      box[offset + element_place<TRANSPOSED, T, N>(at, lane)] = convert<T>(fragment.get(at));
    } else {
      store_vector<2>(box, offset + element_place<TRANSPOSED, T, N>(at, lane), fragment, at);
    }
  }
}

template <bool TRANSPOSED, class T, int N> INLINE void load_fragment(Registers<T, N>& fragment, Shared<T> box, int offset, int lane) {
#pragma unroll
  for (int at = 0; at < N; at += sizeof(T) == 2 ? 8 : TRANSPOSED ? 1 : 2) {
    if constexpr (sizeof(T) == 2) ldmatrix<TRANSPOSED>(fragment.words + at / 2, box, offset + matrix_place<TRANSPOSED, T, N>(at, lane));
    else if constexpr (TRANSPOSED) fragment.set(at, T(box[offset + element_place<TRANSPOSED, T, N>(at, lane)]));
    else load_vector<2>(fragment, at, box, offset + element_place<TRANSPOSED, T, N>(at, lane));
  }
}

template <int N> INLINE void send_accumulators(Shared<float> target, int offset, int block_rank, const Registers<float, N>& sums, int at) {
  check_registers(at, 4, N);
  store_words_in_block(target, offset, block_rank, sums.words + at);
}

// Zero, which the compiler cannot prove equal to the zero of another `number`.
INLINE float distinct_zero(int number) { return bit_cast<float>(hidden_zero() * number); }
