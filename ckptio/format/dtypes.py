"""The element types of stored tensors, by torch's names."""

_BY_SIZE = {
    1: "bool uint8 int8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu "
    "float4_e2m1fn_x2 bits1x8 bits2x4 bits4x2 bits8 "
    + " ".join(f"int{bits} uint{bits}" for bits in range(1, 8)),
    2: "uint16 int16 float16 bfloat16 bits16",
    4: "uint32 int32 float32 complex32 bcomplex32",
    8: "uint64 int64 float64 complex64",
    16: "complex128",
}

ITEM_SIZE = {name: size for size, names in _BY_SIZE.items() for name in names.split()}
