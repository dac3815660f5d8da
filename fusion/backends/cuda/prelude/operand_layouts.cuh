// The layouts of a wgmma operand in shared memory. An operand lies in rows of 32, 64 or 128 bytes, swizzled in atoms of 8 rows.
#pragma once

// A row is ROW_BYTES along K, and there is one for each position along M or N.
template <int ROW_BYTES> struct KMajor {
  static constexpr bool TRANSPOSED = false;
  static constexpr int GROUP_ROWS = 0;
  template <class T> static constexpr int BYTES_PER_ROW = ROW_BYTES;
};

// A row is WIDTH 16-bit elements along M or N, and there is one for each position along K. The next WIDTH elements start
// DEPTH rows later.
template <int WIDTH, int DEPTH> struct MNMajor {
  static_assert(DEPTH >= 16 && DEPTH <= 256 && DEPTH % 16 == 0, "DEPTH is a multiple of 16, up to 256");
  static constexpr bool TRANSPOSED = true;
  static constexpr int GROUP_ROWS = DEPTH;
  template <class T> static constexpr int BYTES_PER_ROW = WIDTH * sizeof(T);
};

// A layout applied to elements of type T.
template <class Layout, class T> struct OperandRows {
  static constexpr int BYTES = Layout::template BYTES_PER_ROW<T>;
  static_assert(BYTES == 32 || BYTES == 64 || BYTES == 128, "a swizzled row has 32, 64 or 128 bytes");
  static_assert(sizeof(T) == 2 || !Layout::TRANSPOSED, "only 16-bit operands can be MN-major");
};
