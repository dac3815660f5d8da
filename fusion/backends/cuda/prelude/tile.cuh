// The tile layer's device functions that take more than one instruction. A fragment is one thread's part of a warp's 16
// rows, in the accumulator's layout, which `FragmentLayout` in scheduler/atoms.py describes.
#pragma once
#include <ampere.cuh>
#include <hopper.cuh>

#include "indices.cuh"
#include "memory.cuh"
#include "warp_mma.cuh"

// Advances a pipeline state by one stage, or by `count`. The phase flips each time that the index wraps.
template <int STAGES, class Index> INLINE void advance_stage(Index& index, Index& phase) {
  if (++index == STAGES) index = 0, phase ^= 1;
}

template <int STAGES, class Index> INLINE void advance_stage(Index& index) {
  if (++index == STAGES) index = 0;
}

template <int STAGES, class Index> INLINE void advance_stage(Index& index, Index& phase, Plain<Index> count) {
  phase ^= udiv(index + count, STAGES) & 1;
  index = umod(index + count, STAGES);
}

// Rounds two floats, and packs them into the register that holds elements `at` and `at + 1`.
template <class T, int N> INLINE void set_pair(Registers<T, N>& registers, int at, const Registers<float, 2>& pair) {
  static_assert(sizeof(T) == 2, "a pair fills one word");
  check_registers(at, 2, N);
  registers.words[at / 2] = narrow_pair<T>(pair.get(0), pair.get(1));
}

// The offset of an element in a shared tile with rows of COLUMNS elements, under the swizzle that TMA applies to them.
template <class T, int COLUMNS> INLINE int swizzled(int row, int column) {
  constexpr u32 SIZE = sizeof(T), ROW_BYTES = COLUMNS * SIZE;
  return row * COLUMNS + (column * SIZE ^ (row * ROW_BYTES >> 3 & (ROW_BYTES - 16))) / SIZE;
}

// The offset of a fragment's element `at` in a shared tile. The rows of a transposed tile are the fragment's columns.
template <bool TRANSPOSED, class T, int N> INLINE int element_offset(int at, int lane) {
  const int row = lane / 4 + at / 2 % 2 * 8, column = at / 4 * 8 + lane % 4 * 2 + at % 2;
  return TRANSPOSED ? swizzled<T, 16>(column, row) : swizzled<T, 2 * N>(row, column);
}

// The offset of the 16-byte row that a lane gives to `ldmatrix` or `stmatrix`, to move the 8 elements from `at`.
template <bool TRANSPOSED, class T, int N> INLINE int matrix_row_offset(int at, int lane) {
  const int column = 2 * at + lane / 16 * 8;
  return TRANSPOSED ? swizzled<T, 16>(column + lane % 8, lane & 8) : swizzled<T, 2 * N>(lane % 16, column);
}

// Writes a warp's fragment to a shared tile: by `stmatrix` for 16-bit types, and otherwise by plain stores. Floats are
// rounded to the tile's type on the way, two at a time.
template <bool TRANSPOSED, class T, class From, int N>
INLINE void store_fragment(Shared<T> tile, int offset, const Registers<From, N>& fragment, int lane) {
#pragma unroll
  for (int at = 0; at < N; at += sizeof(T) == 2 ? 8 : TRANSPOSED ? 1 : 2) {
    if constexpr (sizeof(T) == 2) {
      u32 words[4];
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        if constexpr (is_same<T, From>) words[w] = fragment.words[at / 2 + w];
        else words[w] = narrow_pair<T>(fragment.get(at + 2 * w), fragment.get(at + 2 * w + 1));
      }
      stmatrix<TRANSPOSED>(tile, offset + matrix_row_offset<TRANSPOSED, T, N>(at, lane), words);
    } else if constexpr (TRANSPOSED) {
      tile[offset + element_offset<TRANSPOSED, T, N>(at, lane)] = convert<T>(fragment.get(at));
    } else {
      store_vector<2>(tile, offset + element_offset<TRANSPOSED, T, N>(at, lane), fragment, at);
    }
  }
}

// Like `store_fragment`, without `stmatrix`: each lane stores its own pairs, or in a transposed tile its own elements.
template <bool TRANSPOSED, class T, class From, int N>
INLINE void store_fragment_by_lanes(Shared<T> tile, int offset, const Registers<From, N>& fragment, int lane) {
#pragma unroll
  for (int at = 0; at < N; at += TRANSPOSED ? 1 : 2) {
    const int place = offset + element_offset<TRANSPOSED, T, N>(at, lane);
    if constexpr (TRANSPOSED) tile[place] = convert<T>(fragment.get(at));
    else store_vector<2>(tile, place, fragment, at);
  }
}

// Reads a warp's fragment from a shared tile: by `ldmatrix` for 16-bit types, and otherwise by plain loads.
template <bool TRANSPOSED, class T, int N>
INLINE void load_fragment(Registers<T, N>& fragment, Shared<T> tile, int offset, int lane) {
#pragma unroll
  for (int at = 0; at < N; at += sizeof(T) == 2 ? 8 : TRANSPOSED ? 1 : 2) {
    if constexpr (sizeof(T) == 2) ldmatrix<TRANSPOSED>(fragment.words + at / 2, tile, offset + matrix_row_offset<TRANSPOSED, T, N>(at, lane));
    else if constexpr (TRANSPOSED) fragment.set(at, T(tile[offset + element_offset<TRANSPOSED, T, N>(at, lane)]));
    else load_vector<2>(fragment, at, tile, offset + element_offset<TRANSPOSED, T, N>(at, lane));
  }
}

// Reads a warp's fragment from part of a shared tile that has ROWS rows, in swizzled panels of WIDTH columns. The part
// starts at the fragment's `first_row` and `first_column`. The rows of a transposed tile are the fragment's columns.
template <bool TRANSPOSED, int ROWS, int WIDTH, class T, int N>
INLINE void load_window(Registers<T, N>& fragment, Shared<T> tile, int offset, int first_row, int first_column, int lane) {
  const auto place = [&](int row, u32 column) -> int {
    return offset + column / WIDTH * ROWS * WIDTH + swizzled<T, WIDTH>(row, column % WIDTH);
  };
#pragma unroll
  for (int at = 0; at < N; at += sizeof(T) == 2 ? 8 : TRANSPOSED ? 1 : 2) {
    if constexpr (sizeof(T) == 2) {
      const int column = first_column + 2 * at + lane / 16 * 8;
      ldmatrix<TRANSPOSED>(fragment.words + at / 2, tile,
                           TRANSPOSED ? place(column + lane % 8, first_row + (lane & 8)) : place(first_row + lane % 16, column));
    } else {
      const int row = first_row + lane / 4 + at / 2 % 2 * 8, column = first_column + at / 4 * 8 + lane % 4 * 2 + at % 2;
      if constexpr (TRANSPOSED) fragment.set(at, T(tile[place(column, row)]));
      else load_vector<2>(fragment, at, tile, place(row, column));
    }
  }
}

// Reads the codes of a warp's 16 rows of a quantised weight, from `first_column` of a swizzled tile that is WIDTH wide.
// A lane gets a word for each block of eight codes in its first row, and then in its second. For 8-bit codes, the word
// has the lane's own pair. For 4-bit codes it has the whole block, so the lanes of a quad read the same 16-byte vectors.
// The swizzle puts the eight rows of one load in different banks.
template <int CODE_BITS, int WIDTH, class T, int N>
INLINE void load_codes(Registers<i32, N>& words, Shared<T> tile, int offset, int first_row, int first_column, int lane) {
  constexpr int SIZE = sizeof(T), BYTES = CODE_BITS == 8 ? 2 : 16;
  // The swizzle only permutes a row's vectors, and repeats after eight rows. So a vector's place takes one XOR.
  const int own = swizzled<T, WIDTH>(first_row + lane / 4, CODE_BITS == 8 ? lane % 4 * 2 : 0);
#pragma unroll
  for (int at = 0; at < N; at += CODE_BITS == 8 ? 1 : 4) {
    const int byte = first_column * SIZE + at % (N / 2) * CODE_BITS, below = at / (N / 2) * 8 * WIDTH;
    load_words<BYTES>(words.words + at, tile, offset + (own ^ byte / 16 * 16 / SIZE) + byte % 16 / SIZE + below);
  }
}

// The float whose bits are `(word & mask) ^ flipped`.
INLINE float masked_float(u32 word, u32 mask, u32 flipped) { return bit_cast<float>(and_xor(word, mask, flipped)); }

// Writes four accumulator registers to the shared memory of a CTA in the cluster, for split-K.
template <class T, int N>
INLINE void send_accumulators(Shared<T> target, int offset, int cta_rank, const Registers<T, N>& accumulator, int at) {
  check_registers(at, 4, N);
  store_words_in_block(target, offset, cta_rank, accumulator.words + at);
}

// Counts a warp in `counters[at]`, and gives all its lanes the number of warps that came before it. They then see all
// that those warps had written to `data`. Only lane 0's fences pair with its atomic, so the warp's barriers lie outside them.
template <class Counters, class Index, class Data>
INLINE void count_arrival(i32& earlier, Counters counters, Index at, Data data, int lane) {
  sync_warp();
  fence_device(data);
  if (lane == 0) earlier = atomic_increment(counters, at);
  earlier = shuffle(earlier, 0);
  fence_device(data);
  sync_warp();
}

// Zero, which the compiler cannot prove equal to the zero of another `number`.
INLINE float distinct_zero(int number) { return bit_cast<float>(hidden_zero() * number); }
