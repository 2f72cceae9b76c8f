// The partial sums of int4_tile.h on x86 without VNNI.
struct Partial {
  static constexpr int16_t kCentre = 8;
  static constexpr uint32_t kOne = 0x00010001;

  [[gnu::always_inline]] static void Add(Ints codes, Ints nibbles, Ints& sums) {
    // As assembly, or GCC multiplies far ahead of its additions, and spills.
    Ints products;
    asm("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
        : "+v"(sums), "=&v"(products)
        : "v"(codes), "v"(nibbles));
  }
  static Bits Times(Ints sums, Bits step) {
    Ints scaled{};
    MulAddShorts(sums, (Ints)step, scaled);
    return (Bits)scaled;
  }
};
