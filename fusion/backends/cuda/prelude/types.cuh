// The element types, and the little type arithmetic that stands in for <type_traits>.
#pragma once

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

// Narrow floats only hold bits. To compute with one, convert it to float.
#ifndef NARROW_FLOAT
#define NARROW_FLOAT(name, Storage) struct name { Storage bits; };
#endif
NARROW_FLOAT(bf16, u16)
NARROW_FLOAT(f16, u16)
NARROW_FLOAT(e4m3, u8)
NARROW_FLOAT(e5m2, u8)
NARROW_FLOAT(e8m0, u8)

template <class A, class B> constexpr bool is_same = false;
template <class T> constexpr bool is_same<T, T> = true;
template <class T, class... Choices> constexpr bool is_one_of = (is_same<T, Choices> || ...);

template <class T> constexpr bool is_narrow = is_one_of<T, bf16, f16, e4m3, e5m2, e8m0>;
template <class T> constexpr bool is_integer = is_one_of<T, i8, u8, i16, i32, u32, i64, u64>;
template <class T> constexpr bool is_signed = is_one_of<T, i8, i16, i32, i64>;

// T without const. A parameter of this type also takes no part in deducing T.
template <class T> struct PlainType { using type = T; };
template <class T> struct PlainType<const T> { using type = T; };
template <class T> using Plain = typename PlainType<T>::type;

// The unsigned and the signed integer as wide as T.
template <int BYTES> struct Integers;
template <> struct Integers<1> { using Unsigned = u8; using Signed = i8; };
template <> struct Integers<2> { using Unsigned = u16; using Signed = i16; };
template <> struct Integers<4> { using Unsigned = u32; using Signed = i32; };
template <> struct Integers<8> { using Unsigned = u64; using Signed = i64; };
template <class T> using Bits = typename Integers<sizeof(T)>::Unsigned;
template <class T> using SignedBits = typename Integers<sizeof(T)>::Signed;

// An unsigned integer in which arithmetic on T wraps. C++ would promote a narrower one to int, which can overflow.
template <class T> using Wrapping = decltype(Bits<T>() + 0u);
