// The values that the tensor cores read from the bits of their operands.
#pragma once
#include "machine.h"

namespace emulator {

inline int bytes_of(OperandType type) { return type == OperandType::tf32 ? 4 : type == OperandType::bf16 || type == OperandType::f16 ? 2 : 1; }

inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }

inline float decode(const u8* element, OperandType type) {
  if (type == OperandType::s8) return static_cast<signed char>(*element);
  if (type == OperandType::tf32) return as_float(*reinterpret_cast<const u32*>(element) & ~0x1fffu);
  if (type == OperandType::e4m3) {
    const u32 magnitude = *element & 0x7f;
    return magnitude == 0x7f ? as_float(0x7fc00000) : as_float(u32(*element >> 7) << 31 | magnitude << 20) * 0x1p120f;
  }
  const u32 bits = type == OperandType::e5m2 ? *element << 8 : *reinterpret_cast<const u16*>(element);
  if (type == OperandType::bf16) return as_float(bits << 16);
  const u32 fields = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
  return (bits & 0x7c00) == 0x7c00 ? as_float(fields | 0x7f800000) : as_float(fields) * 0x1p112f;
}

}  // namespace emulator
